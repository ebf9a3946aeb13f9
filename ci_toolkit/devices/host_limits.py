"""How many cores and how much memory this process may use, by the host and by its cgroups."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

#: For cgroup v2 and v1: the files of the limit and of the use, and the cache that can be dropped.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.high", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
_QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


@cache
def cpu_count(root: Path = Path("/")) -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    count = len(affinity(0)) if affinity else os.cpu_count() or 1
    for group in _cgroups(root, "cpu"):
        for names in _QUOTA_FILES:
            with suppress(OSError, ValueError):  # With no limit, the quota is "max" or -1.
                quota, period = map(int, " ".join((group / n).read_text() for n in names).split())
                count = min(count, math.ceil(quota / period)) if quota > 0 else count
    return count


def available_mb(root: Path = Path("/")) -> float:
    import psutil

    available: float = psutil.virtual_memory().available
    for group in _cgroups(root, "memory"):
        for *names, droppable in _MEMORY_FILES:
            with suppress(OSError, ValueError):  # With no limit, the file says "max".
                limit, used = (int((group / name).read_text()) for name in names)
                parts = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                available = min(available, limit - used + int(parts.get(droppable, 0)))
    return available / 2**20


@cache
def _cgroups(root: Path, controller: str) -> list[Path]:
    """This process's cgroups and all above them, since Slurm and systemd set limits on a parent."""
    try:
        return list(_mounted_cgroups(root, controller))
    except (OSError, ValueError):
        return []


def _mounted_cgroups(root: Path, controller: str) -> Iterator[Path]:
    lines = os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines()
    rows = (line.split(":", 2) for line in lines)
    # A cgroup of v2 is listed with no controller.
    own = {name: Path(path) for _, names, path in rows for name in names.split(",")}
    for line in os.fsdecode((root / "proc/self/mountinfo").read_bytes()).splitlines():
        if " - cgroup" in line:
            _, _, _, top, mount_point, *_, kind, _, options = line.split(" ")
            if kind == "cgroup2" or controller in options.split(","):
                path = own.get("" if kind == "cgroup2" else controller, Path(top))
                below = path.relative_to(top) if path.is_relative_to(top) else Path()
                yield from (root / mount_point[1:] / step for step in (below, *below.parents))
