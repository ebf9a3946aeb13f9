"""Ends what a step has left running when its keeper and that keeper's parent were both killed.

Nobody has adopted those processes. They are known by the keeper's session, which they are in, or
by the step's mark in their environment. Their descendants belong to the step too.
"""

import os
import signal
import time
from contextlib import suppress

import psutil

from ci_toolkit.inside.keeping.tree import KILL_PATIENCE, send


def end_orphans(session: int, mark: tuple[str, str], grace: float) -> list[int]:
    """TERM, `grace` seconds, then KILL. Returns the processes that would not die."""
    members: set[psutil.Process] = set()
    asked: set[psutil.Process] = set()
    deadline = time.monotonic() + grace
    while (
        members := _members(session, mark, members)
    ) and time.monotonic() < deadline + KILL_PATIENCE:
        late = time.monotonic() > deadline
        for process in members if late else members - asked:
            send(process.pid, signal.SIGKILL if late else signal.SIGTERM)
        asked |= members
        time.sleep(0.05)
    return sorted(process.pid for process in members)


def _members(
    session: int, mark: tuple[str, str], known: set[psutil.Process]
) -> set[psutil.Process]:
    """Processes compare by their start time too, so a reused pid is not taken for a known one."""
    parents, found = {}, set()
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                parents[process] = process.ppid()
                # The keeper is dead, so a live process with its pid leads another session.
                in_session = (
                    session and os.getsid(process.pid) == session and not _is_alive(session)
                )
                if process in known or in_session or mark in process.environ().items():
                    found.add(process)
    while True:
        pids = {process.pid for process in found}
        if not (more := {p for p, parent in parents.items() if parent in pids} - found):
            return found
        found |= more


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
