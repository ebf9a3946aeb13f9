"""How much of the host's own memory is left."""

from contextlib import suppress
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def available_mb() -> float:
    """The host's available memory, or what a container's limit leaves if that is less."""
    import psutil

    available: float = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):  # There is no limit, and the file says "max".
        limit, used = (int((_CGROUP / f"memory.{name}").read_text()) for name in ("max", "current"))
        parts = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        available = min(available, limit - used + int(parts["inactive_file"]))
    return available / 2**20
