"""Asks the host which devices it has. No runtime is loaded here, and no network is asked."""

import atexit
import math
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from ci_toolkit.model.job import Device

#: Vendor tools hang when their driver does.
DISCOVERY_LIMIT = 20.0
MEMORY_LIMIT = 10.0
SAMPLE_MS = 200
NVIDIA_SAMPLER = (
    *("nvidia-smi", "--query-gpu=uuid,memory.used"),
    *("--format=csv,noheader,nounits", f"--loop-ms={SAMPLE_MS}"),
)
AMD_SAMPLER = (sys.executable, "-P", "-m", "ci_toolkit.devices.amd_sampler")

_NVIDIA_LINE = re.compile(r"^(?:GPU (\d+):|\s+MIG ).*\(UUID: (\S+)\)", re.M)
_NVIDIA_MODEL = re.compile(r"(?m)^(?:GPU \d+: |\s+(?=MIG))(.*?)(?: +Device +\d+:)? \(UUID: (\S+)\)")
_NVIDIA_ROW = re.compile(r"(?m)^(GPU-\S+), *(.*?)\s*$")
_NVIDIA_LOST = re.compile(r"(?m)^Unable to determine the device handle.*")
#: The GPUs of Grace systems, such as GH200 and GB200, are NUMA nodes of the host.
_COHERENT_MODELS = re.compile(r"\bG[HB]\d+")
_GOOGLE, _TPU7X = "0x1ae0", "0x0076"
_TRIES, _PAUSE = 3, 0.2
_KFD_NODES = "sys/class/kfd/kfd/topology/nodes"
#: The models that the last listing named, by key. Asking the tool again would slow every run.
listed_models: dict[str, str] = {}


class ToolFailure(Exception):
    """A vendor's tool is installed, but it failed or hung."""

    def __init__(self, message: str, output: str = "", hung: bool = False) -> None:
        super().__init__(message)
        self.output, self.hung = output, hung
        #: The devices that it listed all the same.
        self.healthy: list[Device] = []


class Size(NamedTuple):
    model: str
    #: It is 0 if the device does not report it.
    memory_mb: float
    measurable: bool


def nvidia() -> list[Device]:
    """GPUs by index; of a GPU in MIG mode, its instances instead."""
    try:
        listing = _listing("nvidia-smi", "-L")
        if lost := _NVIDIA_LOST.search(listing):
            raise ToolFailure(f"`nvidia-smi -L` says: {lost[0]}", listing)
    except ToolFailure as failure:
        failure.healthy = _nvidia_devices(failure.output)
        raise
    return _nvidia_devices(listing)


def _nvidia_devices(listing: str) -> list[Device]:
    devices: list[Device] = []
    for index, uuid in _NVIDIA_LINE.findall(listing):
        if not index and devices and devices[-1].id.isdigit():
            devices.pop()
        devices.append(Device(index or uuid, uuid))
    listed_models.update((uuid, name) for name, uuid in _NVIDIA_MODEL.findall(listing))
    return devices


def nvidia_memory() -> dict[str, float]:
    """The megabytes in use on each GPU. It is NaN for one that does not report them."""
    rows = _nvidia_rows("--query-gpu=uuid,memory.used")
    return {uuid: float(used) if used.isdigit() else math.nan for uuid, used in rows}


def nvidia_sizes() -> dict[str, Size]:
    sizes = {}
    for uuid, rest in _nvidia_rows("--query-gpu=uuid,memory.total,memory.used,memory.free,name"):
        if facts := re.fullmatch(r"([^,]*), *([^,]*), *([^,]*), *(.*)", rest):
            total, used, free, name = facts.groups()
            size = float(total) if total.isdigit() else 0
            # The total includes what the driver reserves, which is neither used nor free.
            tells = used.isdigit() and free.isdigit()
            sizes[uuid] = Size(name, int(used) + int(free) if tells else size, tells)
    return sizes


def nvidia_versions() -> dict[str, str]:
    return dict(_nvidia_rows("--query-gpu=uuid,name,driver_version"))


def nvidia_can_share(devices: Sequence[Device]) -> bool:
    """A GPU in exclusive compute mode takes one process. By default, it takes many."""
    try:
        modes = dict(_nvidia_rows("--query-gpu=uuid,compute_mode"))
    except ToolFailure:
        return True
    return not any("exclusive" in modes.get(device.key, "").lower() for device in devices)


def nvidia_only_caching() -> set[str]:
    """The devices that have no process, and whose memory the host may be using as a cache.

    On any other model, memory with no process belongs to one that this container cannot see.
    """
    models = _nvidia_rows("--query-gpu=uuid,name")
    coherent = {uuid for uuid, name in models if _COHERENT_MODELS.search(name)}
    processes = _nvidia_rows("--query-compute-apps=gpu_uuid,pid") if coherent else []
    return coherent - {uuid for uuid, _ in processes}


def _nvidia_rows(query: str) -> list[tuple[str, str]]:
    try:
        text = _output(MEMORY_LIMIT, "nvidia-smi", query, "--format=csv,noheader,nounits")
    except ToolFailure as failure:
        # With a GPU lost, the tool fails and still lists the others.
        if not _NVIDIA_ROW.search(text := failure.output):
            raise
    return _NVIDIA_ROW.findall(text)


def amd(root: Path = Path("/")) -> list[Device]:
    """The kernel's GPU nodes whose render device is here; a container lists the others too."""
    nodes = (node for node in _kfd_nodes(root) if (root / "dev/dri" / node).exists())
    return [Device(str(index), node) for index, node in enumerate(nodes)]


def _kfd_nodes(root: Path) -> dict[str, Path]:
    """The folder of each GPU's node, by its render device."""
    nodes = {}
    for folder in (root / _KFD_NODES / str(n) for n in _numbered(root / _KFD_NODES, "")):
        if (facts := _properties(folder)).get("simd_count"):
            nodes[f"renderD{facts.get('drm_render_minor')}"] = folder
    return nodes


def _properties(folder: Path) -> dict[str, int]:
    return {name: int(n) for name, n in re.findall(r"(\w+) (\d+)", _fact(folder, "properties"))}


def amd_memory(root: Path = Path("/")) -> dict[str, float]:
    """It is NaN for a partition, whose counter is either absent or that of the whole card."""
    used = {}
    for file in root.glob("sys/class/drm/renderD*/device/mem_info_vram_used"):
        with suppress(OSError, ValueError):
            used[file.parts[-3]] = int(file.read_text()) / 2**20
    return used | {key: math.nan for key, size in amd_sizes(root).items() if not size.measurable}


def amd_sizes(root: Path = Path("/")) -> dict[str, Size]:
    """Of a partitioned card such as the MI300, only KFD knows the size of each partition."""
    sizes, nodes = {}, _kfd_nodes(root)
    for folder in root.glob("sys/class/drm/renderD*/device"):
        key, total = folder.parent.name, _fact(folder, "mem_info_vram_total")
        model = _fact(folder, "product_name") or f"AMD {_fact(folder, 'device')}".strip()
        banks = nodes[key].glob("mem_banks/*") if key in nodes else ()
        own = sum(_properties(bank).get("size_in_bytes", 0) for bank in banks)
        is_divided = _fact(folder, "current_compute_partition") not in ("", "SPX", "UNKNOWN")
        if total.isdigit() and not is_divided and not 0 < own < 0.75 * int(total):
            sizes[key] = Size(model, int(total) // 2**20, True)
        elif own or is_divided:
            sizes[key] = Size(f"{model} partition", own // 2**20, False)
    return sizes


def amd_versions(root: Path = Path("/")) -> dict[str, str]:
    """A driver that came with the kernel has no version of its own."""
    driver = _fact(root / "sys/module/amdgpu", "version") or platform.release()
    return {key: f"{size.model}, {driver}" for key, size in amd_sizes(root).items()}


def ascend(root: Path = Path("/")) -> list[Device]:
    return _by_position("davinci", _numbered(root / "dev", "davinci"))


def tpu(root: Path = Path("/")) -> list[Device]:
    """Other devices have VFIO groups too, and a TPU7x chip has one for each of its two halves."""
    if numbers := _numbered(root / "dev", "accel"):
        return _by_position("accel", numbers)
    groups = {
        number: sorted(root.glob(f"sys/kernel/iommu_groups/{number}/devices/*"))
        for number in _numbered(root / "dev/vfio", "")
    }
    # Where sysfs says nothing about a group, it counts.
    ours = [
        n for n, own in groups.items() if not own or any(_fact(f, "vendor") == _GOOGLE for f in own)
    ]
    functions = (
        [*(f for own in groups.values() for f in own), *root.glob("sys/bus/pci/devices/*")]
        if ours
        else []
    )
    if any((_fact(f, "vendor"), _fact(f, "device")) == (_GOOGLE, _TPU7X) for f in functions):
        ours = sorted(ours, key=lambda n: [function.name for function in groups[n]])[::2]
    return _by_position("vfio/", ours)


def tpu_nodes(root: Path = Path("/")) -> list[str]:
    """The device nodes of a TPU host up to v4. Later hosts have theirs under /dev/vfio."""
    return [f"/dev/accel{number}" for number in _numbered(root / "dev", "accel")]


def _fact(function: Path, name: str) -> str:
    try:
        return (function / name).read_text().strip()
    except OSError:
        return ""


class _IntelDevice(msgspec.Struct):
    device_id: int
    uuid: str


class _IntelListing(msgspec.Struct):
    device_list: list[_IntelDevice]


def intel() -> list[Device]:
    try:
        text = _listing("xpu-smi", "discovery", "-j")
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


def _listing(*command: str) -> str:
    """A tool fails now and then on a busy host, so it gets a few tries, unless it hangs."""
    for _ in range(_TRIES - 1):
        try:
            return _output(DISCOVERY_LIMIT, *command)
        except ToolFailure as failure:
            if failure.hung:
                raise
            time.sleep(_PAUSE)
    return _output(DISCOVERY_LIMIT, *command)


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
    # A query's thread does not keep us alive, so its tool is ended when we exit.
    atexit.register(end := partial(_kill, tool))
    try:
        output, errors = (data.decode(errors="replace") for data in tool.communicate(timeout=limit))
    except subprocess.TimeoutExpired:
        raise ToolFailure(f"`{line}` did not answer within {limit:g} s", hung=True) from None
    finally:
        atexit.unregister(end)
        end()
    if tool.returncode:
        words = " ".join(f"{errors} {output}".split())[:300] or "no message"
        raise ToolFailure(f"`{line}` ended with exit status {tool.returncode} ({words})", output)
    return output


def _kill(tool: "subprocess.Popen[bytes]") -> None:
    """Kills a tool without waiting, since a process that is stuck in a driver outlasts SIGKILL."""
    if tool.returncode is None:
        with suppress(OSError):
            os.killpg(tool.pid, 9)
