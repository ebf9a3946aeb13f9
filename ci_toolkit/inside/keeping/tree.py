"""Finds and ends the processes below this one, and never any other."""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import suppress

from ci_toolkit.inside.keeping import pythons
from ci_toolkit.inside.keeping.wakeup import Wakeup

#: A process that outlasts SIGKILL for this long is stuck in a driver, or is not ours to signal.
KILL_PATIENCE = 30.0
#: A Python that does not catch TERM gets it only when this much of the grace has passed.
_TO_UNWIND = 0.8
_RSS_PER_MB = 2**20 if sys.platform == "darwin" else 2**10


class ProcessTree:
    """What one step started. Without `adopting`, its group and what can be traced to it."""

    def __init__(self, leader: int, wakeup: Wakeup, adopting: bool) -> None:
        self.leader = leader
        #: The leader's exit code, negative for a signal.
        self.exit_code: int | None = None
        #: The most memory that any one of its ended processes has had.
        self.peak_mb = 0.0
        self._wakeup = wakeup
        self._adopting = adopting
        self._traced: set[int] = set()

    def reap(self) -> bool:
        """Collect the children that have ended. True while any is left."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            self.peak_mb = max(self.peak_mb, usage.ru_maxrss / _RSS_PER_MB)
            if pid == self.leader:
                self.exit_code = os.waitstatus_to_exitcode(status)

    def alive(self) -> bool:
        return self.reap() or (not self._adopting and bool(self.members()))

    def members(self) -> dict[int, tuple[int, int]]:
        """Each member's parent and group."""
        if self._adopting:
            return dict(descendants())
        table = {pid: (parent, group) for pid, parent, group in _listed_by_ps()}
        known = {p for p, (_, group) in table.items() if group == self.leader or p in self._traced}
        while more := {p for p, (parent, _) in table.items() if parent in known} - known:
            known |= more
        self._traced = known
        return {pid: table[pid] for pid in known}

    def end(self, grace: float, unwind: bool = False) -> list[int]:
        """TERM, `grace` seconds, then KILL. Returns the processes that would not die."""
        deadline = time.monotonic() + grace
        asked: set[int] = set()
        unwinding = pythons.ask_to_unwind(self.members()) if unwind else set()
        while self.alive() and time.monotonic() < deadline:
            first_round = not asked
            may_wait = deadline - time.monotonic() > grace * (1 - _TO_UNWIND)
            waiting = pythons.unprepared(unwinding) if may_wait else set()
            # Pythons come first, or they would take the end of their children for a failure.
            members = self.members()
            due = sorted(members.keys() & (unwinding - waiting))
            for pid, (parent, _) in members.items():
                # Later rounds spare what a member starts in order to clean up.
                if pid not in asked and (first_round or parent == os.getpid()):
                    asked.add(pid)
                    due += [] if pid in unwinding else [pid]
            unwinding = waiting
            for pid in due:
                send(pid, signal.SIGTERM)
                send(pid, signal.SIGCONT)
            self._wakeup.wait(0.05)
        while self.alive():
            if time.monotonic() > deadline + KILL_PATIENCE:
                return sorted(self.members())
            kill_all(descendants() if self._adopting else iter(self.members().items()))
            self._wakeup.wait(0.02)
        return []


def kill_all(members: Iterator[tuple[int, tuple[int, int]]]) -> None:
    for pid, (_, group) in members:
        send(pid, signal.SIGKILL)
        # A whole group is killed at once, so it cannot escape by forking. All of it is ours:
        # groups do not cross sessions, and ours began with this process or below it.
        if group > 1 and group != os.getpgrp():
            send(-group, signal.SIGKILL)


def send(pid: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def descendants(spared: Collection[int] = ()) -> Iterator[tuple[int, tuple[int, int]]]:
    """(pid, (parent, group)) below this process, but for the `spared` and what is below them.

    Newest first and as soon as found, so that one that forks and exits in a loop is caught.
    """
    found = {os.getpid()}
    undecided: dict[int, tuple[int, int]] = {}
    for pid in sorted((int(n) for n in os.listdir("/proc") if n.isdigit()), reverse=True):
        if pid not in spared and (family := _parent_and_group(pid)):
            if family[0] in found:
                found.add(pid)
                yield pid, family
            else:
                undecided[pid] = family
    while more := [pid for pid, family in undecided.items() if family[0] in found]:
        found.update(more)
        yield from [(pid, undecided.pop(pid)) for pid in more]


def _parent_and_group(pid: int) -> tuple[int, int] | None:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as stat:
            fields = stat.read(1024).rpartition(b")")[2].split(None, 3)
        return int(fields[1]), int(fields[2])
    except (OSError, IndexError):
        return None


def _listed_by_ps() -> Iterator[tuple[int, int, int]]:
    import subprocess

    columns = ["-o", "pid=", "-o", "ppid=", "-o", "pgid=", "-o", "stat="]
    listing = subprocess.run(["ps", "-A", *columns], capture_output=True, text=True).stdout
    for pid, parent, group, state in (line.split() for line in listing.splitlines()):
        if not state.startswith("Z"):
            yield int(pid), int(parent), int(group)
