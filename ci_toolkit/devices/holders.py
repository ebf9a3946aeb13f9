"""Names the processes that have a device node open, as far as this user may see."""

import os
from collections.abc import Collection
from contextlib import suppress

import psutil


def holders_of(paths: Collection[str]) -> list[str]:
    wanted, found = set(paths), []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if process.pid != os.getpid() and (held := wanted & _open_paths(process.pid)):
                who = f"{process.name()} (pid {process.pid}, user {process.username()})"
                found.append(f"{', '.join(sorted(held))} is held by {who}")
    return found


def _open_paths(pid: int) -> set[str]:
    # psutil lists regular files only.
    paths = set()
    for descriptor in os.listdir(f"/proc/{pid}/fd"):
        with suppress(OSError):
            paths.add(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
    return paths
