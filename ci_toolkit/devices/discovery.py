"""Asks the host which devices it has. No runtime is loaded here, and no network is asked."""

import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from ci_toolkit.model.job import Device

#: Vendor tools hang when their driver does.
DISCOVERY_LIMIT = 20.0
#: Short, since the dispatcher waits for it.
MEMORY_LIMIT = 4.0

_NVIDIA_LINE = re.compile(r"^(?:GPU (\d+):|\s+MIG ).*\(UUID: (\S+)\)", re.M)
_KFD_NODES = "sys/class/kfd/kfd/topology/nodes"


class ToolFailure(Exception):
    """A vendor's tool is installed, but it failed or hung."""


def nvidia() -> list[Device]:
    """GPUs by index; of a GPU in MIG mode, its instances instead."""
    devices: list[Device] = []
    for index, uuid in _NVIDIA_LINE.findall(_output(DISCOVERY_LIMIT, "nvidia-smi", "-L")):
        if not index and devices and devices[-1].id.isdigit():
            devices.pop()
        devices.append(Device(index or uuid, uuid))
    return devices


def nvidia_memory() -> dict[str, float]:
    query = ("--query-gpu=uuid,memory.used", "--format=csv,noheader,nounits")
    try:
        rows = re.findall(r"(?m)^(\S+), *(\d+)\s*$", _output(MEMORY_LIMIT, "nvidia-smi", *query))
    except ToolFailure:
        return {}
    return {uuid: float(used) for uuid, used in rows}


def amd(root: Path = Path("/")) -> list[Device]:
    """The kernel's GPU nodes whose render device is here; a container lists the others too."""
    nodes = []
    for number in _numbered(root / _KFD_NODES, ""):
        with suppress(OSError):
            text = (root / _KFD_NODES / str(number) / "properties").read_text()
            facts = dict(re.findall(r"(\w+) (\d+)", text))
            node = f"renderD{facts.get('drm_render_minor')}"
            if facts.get("simd_count", "0") != "0" and (root / "dev/dri" / node).exists():
                nodes.append(node)
    return [Device(str(index), node) for index, node in enumerate(nodes)]


def amd_memory(root: Path = Path("/")) -> dict[str, float]:
    used = {}
    for file in root.glob("sys/class/drm/renderD*/device/mem_info_vram_used"):
        with suppress(OSError, ValueError):
            used[file.parts[-3]] = int(file.read_text()) / 2**20
    return used


def ascend(root: Path = Path("/")) -> list[Device]:
    return _by_position("davinci", _numbered(root / "dev", "davinci"))


def tpu(root: Path = Path("/")) -> list[Device]:
    return _by_position("accel", _numbered(root / "dev", "accel")) or _by_position(
        "vfio/", _numbered(root / "dev/vfio", "")
    )


class _IntelDevice(msgspec.Struct):
    device_id: int
    uuid: str


class _IntelListing(msgspec.Struct):
    device_list: list[_IntelDevice]


def intel() -> list[Device]:
    try:
        text = _output(DISCOVERY_LIMIT, "xpu-smi", "discovery", "-j")
        listing = msgspec.json.decode(text, type=_IntelListing)
    except msgspec.DecodeError:
        return []
    return [Device(str(found.device_id), found.uuid) for found in listing.device_list]


def apple() -> list[Device]:
    return (
        [Device("0", "mlx-0")] if (sys.platform, platform.machine()) == ("darwin", "arm64") else []
    )


def _by_position(prefix: str, numbers: list[int]) -> list[Device]:
    return [Device(str(index), f"{prefix}{number}") for index, number in enumerate(numbers)]


def _numbered(folder: Path, prefix: str) -> list[int]:
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    return sorted(int(m[1]) for name in names if (m := re.fullmatch(rf"{prefix}([0-9]+)", name)))


def _output(limit: float, *command: str) -> str:
    """What a tool printed, or nothing if it is not installed."""
    line, pipe = " ".join(command), subprocess.PIPE
    try:
        tool = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, start_new_session=True
        )
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise ToolFailure(f"`{line}` could not start: {error.strerror}") from error
    try:
        output, errors = (data.decode(errors="replace") for data in tool.communicate(timeout=limit))
    except subprocess.TimeoutExpired:
        raise ToolFailure(f"`{line}` did not answer within {limit:g} s") from None
    finally:
        if tool.returncode is None:
            # Not waited for: a process stuck in a driver outlasts SIGKILL.
            with suppress(OSError):
                os.killpg(tool.pid, 9)
    if tool.returncode:
        words = " ".join(f"{errors} {output}".split())[:300] or "no message"
        raise ToolFailure(f"`{line}` ended with exit status {tool.returncode} ({words})")
    return output
