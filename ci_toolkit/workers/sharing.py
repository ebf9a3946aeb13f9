"""Judges a spread lane's tests by what they had of their device: who must run again alone."""

from collections.abc import Sequence

from ci_toolkit.rules.retry import AttemptEnd, Shortage, failed_for_lack_of_memory, shortage_of
from ci_toolkit.rules.verdict import NO_TEST
from ci_toolkit.workers.placement import Placement
from ci_toolkit.workers.room import Room
from ci_toolkit.workers.throttle import Throttle
from ci_toolkit.workers.worker import Worker

Failures = Sequence[list[str]]


class Sharing:
    def __init__(self, placement: Placement, room: Room) -> None:
        self._placement, self._room = placement, room
        self.throttle = Throttle(placement.sharers)

    def applies_to(self, worker: Worker) -> bool:
        return self._placement.shares and worker.requirements.is_usual

    def had_company(self, worker: Worker) -> bool:
        return self.applies_to(worker) and self._room.tenants[worker].had_company

    def awaits_reading(self, worker: Worker, raised: list[str]) -> bool:
        """A test can fail on a full device before any reading shows that it was full."""
        tenant = self._room.tenants[worker]
        is_open = tenant.had_company and not tenant.was_full and self._room.is_measurable
        is_failure = any(case.failing for case in worker.cases)
        return is_open and is_failure and not _is_out_of_memory([raised])

    def may_explain(self, worker: Worker, raised: list[str]) -> bool:
        """Whether a lack of memory may be behind these exceptions."""
        was_full = bool(raised) and self._room.tenants[worker].was_full
        return self.applies_to(worker) and (was_full or _is_out_of_memory([raised]))

    def shortage(self, worker: Worker, end: AttemptEnd, may_be_leak: bool) -> Shortage | None:
        """Why the worker's failed test must run again alone, if it must."""
        tenant, shares = self._room.tenants[worker], self.applies_to(worker)
        # A traceback quotes the test's source, which may well speak of memory.
        end = end._replace(log=worker.printed + worker.failure_text.partition("- Captured ")[2])
        if worker.requirements.is_usual:
            return shortage_of(end, shares, self.had_company(worker), tenant.was_full)
        return Shortage.MEMORY if may_be_leak and failed_for_lack_of_memory(end) else None

    def note_test(self, worker: Worker, shortage: Shortage | None) -> None:
        if not (self.applies_to(worker) or shortage):
            return
        worker.ran_short, throttle = bool(shortage), self.throttle
        if shortage in (Shortage.MEMORY, Shortage.LITTLE_FREE):
            self._room.note_shortage(worker)
        if self.applies_to(worker):
            throttle.note(bool(shortage))
        if (more := throttle.next_step) and self._room.has_room_for(more):
            throttle.recover(more)

    def could_not_start(self, worker: Worker, failures: Failures) -> bool:
        """Whether it failed in an import for lack of memory. Fewer workers are then used."""
        tenant = self._room.tenants[worker]
        is_short = tenant.was_full or _is_out_of_memory(failures, worker.printed)
        if is_short and self.had_company(worker) and not worker.ran_short:
            worker.ran_short = True
            self.throttle.lower(self.throttle.sharers - 1)
        return worker.ran_short


def _is_out_of_memory(failures: Failures, log: str = "") -> bool:
    return failed_for_lack_of_memory(AttemptEnd(NO_TEST, failures, log))
