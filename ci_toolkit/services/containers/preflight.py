"""Makes the host ready for a container. It kills nothing that is not ours."""

import fcntl
import os
import subprocess
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path

from ci_toolkit.devices import vendor_of
from ci_toolkit.devices.holders import holders_of
from ci_toolkit.model.errors import HostError
from ci_toolkit.repo.writing import writing
from ci_toolkit.services.containers.spec import Spec
from ci_toolkit.shell import failing_before_tee

#: Control nodes, which every user of any of the host's devices has open.
_SHARED_NODES = {"vfio", "kfd", "davinci_manager", "devmm_svm", "hisi_hdc"}


def prepare(spec: Spec, leased_nodes: Sequence[str], show: Callable[[str], None]) -> None:
    container = spec.container
    sources = [device.partition(":")[0] for device in container.devices]
    for path in sources:
        if not os.path.exists(path):
            raise HostError(
                f"this host has no device node {path}. Use a host that has the accelerator, or "
                "try it on the CPU with --allow-cpu"
            )
    for command in spec.host_setup:
        show(f"$ {command}")
        if status := subprocess.run(["sh", "-c", failing_before_tee(command)]).returncode:
            raise HostError(f"host_setup `{command}` ended with exit status {status}")
    for cache in container.caches:
        _make_cache(Path(cache.partition(":")[0]))
    nodes = leased_nodes or [node for path in sources for node in _nodes_at(Path(path))]
    if not vendor_of(container.backend or "").opens_all_nodes:
        _wait_for(nodes, container.device_wait, show)
    if container.lock_file and _clear_if_stale(container.lock_file):
        show(f"removed the stale {container.lock_file}")


def _make_cache(folder: Path) -> None:
    """Only a new folder is opened to all, since the container may have any user."""
    with writing(folder), suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o777)


def _nodes_at(path: Path) -> list[str]:
    nodes = path.iterdir() if path.is_dir() else [path]
    return [str(node.resolve()) for node in nodes if node.name not in _SHARED_NODES]


def _wait_for(nodes: Collection[str], seconds: float, show: Callable[[str], None]) -> None:
    deadline, announced = time.monotonic() + seconds, False
    while nodes and (holders := holders_of(nodes)):
        if time.monotonic() >= deadline:
            raise HostError(f"{'; '.join(holders)}. End it yourself, or raise device_wait")
        if not announced:
            show(f"waiting up to {seconds:g} s: {'; '.join(holders)}")
            announced = True
        time.sleep(0.25)


def _clear_if_stale(path: str) -> bool:
    try:
        with open(path, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if holders_of([path]):
                return False
            os.unlink(path)
    except OSError:
        return False
    return True
