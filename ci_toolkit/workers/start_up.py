"""Decides when the first workers start, and for `-n auto` how many of them pay. Pure.

One worker goes first, so that the others are forked with the libraries that it has shown to be
needed. They wait only while it keeps importing such libraries.
"""

from collections.abc import Sequence

from ci_toolkit.workers.requirements import WorkerRequirements

#: The others wait no longer than this for the first worker to import another library.
_QUIET_SECONDS = 0.3
#: Another worker pays if each would still have tests for this many times the cost of a start.
_STARTS_OF_WORK = 2
_LEAST_COST = 0.25


class StartUp:
    def __init__(self, fewest: int, most: int) -> None:
        #: How many of the usual workers there may be. It grows up to `most`.
        self.allowed, self._most = fewest, most
        self._held: list[WorkerRequirements] = []
        #: When the first worker was last known to be at a library. None before its test files.
        self._active_at: float | None = None
        self._cost, self._grown_at = _LEAST_COST, -_LEAST_COST

    def first(self, kinds: Sequence[WorkerRequirements], holds: bool) -> list[WorkerRequirements]:
        """The workers to start now, of all that could be."""
        special = [kind for kind in kinds if kind != WorkerRequirements()]
        wanted = list(kinds[: len(special) + self.allowed])
        self._held = wanted[1:] if holds else []
        return wanted[:1] if holds else wanted

    def note_test_file(self, now: float) -> None:
        self._active_at = self._active_at or now

    def released(self, now: float, parent_is_busy: bool) -> list[WorkerRequirements]:
        if self._active_at and parent_is_busy:
            self._active_at = now
        is_quiet = self._active_at and now > self._active_at + _QUIET_SECONDS
        return self.release() if is_quiet else []

    def release(self) -> list[WorkerRequirements]:
        held, self._held = self._held, []
        return held

    def note_cost(self, seconds: float) -> None:
        """How long a worker has taken to start, less what later ones are spared."""
        self._cost = max(seconds, _LEAST_COST)

    def grow(self, seconds_left: float, is_known: bool, now: float) -> None:
        """A guess from the first tests may be far too high, so it only doubles the workers."""
        wanted = min(1 + int(seconds_left / (_STARTS_OF_WORK * self._cost)), self._most)
        if not is_known:
            wanted = min(wanted, 2 * self.allowed) if now > self._grown_at + _LEAST_COST else 0
        if wanted > self.allowed:
            self.allowed, self._grown_at = wanted, now

    @property
    def can_grow(self) -> bool:
        return self.allowed < self._most
