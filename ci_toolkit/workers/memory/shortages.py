"""Decides whether a failure came from sharing a device, so that its test must run again alone."""

from collections.abc import Mapping, Sequence

from ci_toolkit.inside.workers.messages import Usage
from ci_toolkit.rules.retry import AttemptEnd, Shortage, failed_for_lack_of_memory, shortage_of
from ci_toolkit.rules.verdict import NO_TEST
from ci_toolkit.runner.packing.sampler import STALE
from ci_toolkit.workers.memory.bookings import Bookings, Uses
from ci_toolkit.workers.memory.throttle import Throttle
from ci_toolkit.workers.placement import Placement
from ci_toolkit.workers.state import WorkerState

Failures = Sequence[list[str]]


class DeviceMemory(Bookings):
    def __init__(self, placement: Placement, peaks: Mapping[str, float], uses: Uses) -> None:
        super().__init__(placement.pool.devices if placement.pool else (), peaks, uses)
        self._placement, self.throttle = placement, Throttle(placement.sharers)

    def had_company(self, worker: WorkerState) -> bool:
        return self._may_share(worker) and self._tenants[worker].had_company

    def note_usage(self, worker: WorkerState, usage: Usage) -> None:
        worker.running.usage, tenant = usage, self._tenants[worker]
        if usage.free is not None:
            tenant.least_free = min(tenant.least_free, usage.free)

    def awaits_reading(self, worker: WorkerState, now: float) -> bool:
        """A test can fail on a full device before any reading shows that the device was full."""
        tenant, running = self._tenants[worker], worker.running
        if running.awaited:
            readings, deadline = running.awaited
            return tenant.readings < readings and now < deadline
        is_known = tenant.was_full or (running.usage and running.usage.free is not None)
        is_open = tenant.had_company and self.is_measurable and not is_known
        if is_open and running.failures and not _is_out_of_memory([running.raised]):
            # The next reading may have been taken before the failure, so two are needed.
            running.awaited = (tenant.readings + 2, now + STALE)
        return bool(running.awaited)

    def may_explain(self, worker: WorkerState, raised: list[str]) -> bool:
        """Whether a lack of memory may be behind these exceptions."""
        was_full = bool(raised) and self._tenants[worker].was_full
        return self._may_share(worker) and (was_full or _is_out_of_memory([raised]))

    def shortage(self, worker: WorkerState, end: AttemptEnd) -> Shortage | None:
        """Why the worker's failed test must run again alone, if it must."""
        # A traceback quotes the test's source, which may well speak of memory.
        captured = worker.running.failure_text.partition("- Captured ")[2]
        end, was_full = end._replace(log=worker.printed + captured), self._tenants[worker].was_full
        if worker.kind.is_usual:
            return shortage_of(end, self._may_share(worker), self.had_company(worker), was_full)
        return Shortage.MEMORY if failed_for_lack_of_memory(end) else None

    def note_test(self, worker: WorkerState, shortage: Shortage | None) -> None:
        if not (self._may_share(worker) or shortage):
            return
        worker.ran_short = bool(shortage)
        if shortage in (Shortage.MEMORY, Shortage.LITTLE_FREE):
            self._note_shortage(worker)
        if self._may_share(worker):
            self.throttle.note(bool(shortage))
        if (more := self.throttle.next_step) and self._has_room_for(more):
            self.throttle.recover(more)

    def explains_failed_start(self, worker: WorkerState, failures: Failures) -> bool:
        """Whether the worker failed in an import for lack of memory. Fewer workers then share."""
        is_short = self._tenants[worker].was_full or _is_out_of_memory(failures, worker.printed)
        if is_short and self.had_company(worker) and not worker.ran_short:
            worker.ran_short = True
            self.throttle.lower(self.throttle.sharers - 1)
        return worker.ran_short

    def _may_share(self, worker: WorkerState) -> bool:
        return self._placement.shares and worker.kind.is_usual


def _is_out_of_memory(failures: Failures, log: str = "") -> bool:
    return failed_for_lack_of_memory(AttemptEnd(NO_TEST, failures, log))
