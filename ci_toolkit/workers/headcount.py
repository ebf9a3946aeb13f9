"""Says how many workers of each kind a spread lane should have at the moment.

It reads the workers and the queues of tests, and changes neither.
"""

from collections import Counter

from ci_toolkit.workers.placement import Placement
from ci_toolkit.workers.throttle import Throttle
from ci_toolkit.workers.tracker import TestTracker
from ci_toolkit.workers.worker import (
    BEFORE_TESTS,
    WHOLE_POOL,
    Phase,
    WorkerRequirements,
    Workers,
)


class Headcount:
    def __init__(
        self, placement: Placement, throttle: Throttle, tests: TestTracker, workers: Workers
    ) -> None:
        self._placement, self._throttle = placement, throttle
        self._tests, self._workers = tests, workers
        #: These workers are not replaced, so that a crash at start-up cannot loop.
        self._failed_starts: Counter[WorkerRequirements] = Counter()
        #: Where workers of several widths compete, how many of each kind the devices allow.
        self._allotted: dict[WorkerRequirements, int] = {}

    @property
    def varies(self) -> bool:
        """Whether the number that a kind may have can fall during the run."""
        return self._placement.shares or bool(self._allotted)

    def note_failed_start(self, kind: WorkerRequirements) -> None:
        self._failed_starts[kind] += 1

    def allot(self, devices: int, now: float) -> None:
        """Shares the devices out, to the widest workers first, since narrow ones fill any gap.

        Workers that share give no device up, so wider ones then wait in the engine's queue.
        """
        queues, placement = self._tests.queues, self._placement
        if not any(kind.width for kind in queues):
            return
        self._allotted = {}
        for kind, queue in sorted(queues.items(), key=lambda pair: -pair[0].width):
            if not (kind.alone or kind.only or (placement.shares and kind.is_usual)):
                width = kind.width or placement.width
                wanted = min(queue.use_for(now), queue.workers - self._failed_starts[kind])
                self._allotted[kind] = min(wanted, devices // width)
                devices -= self._allotted[kind] * width

    def is_hopeless(self, kind: WorkerRequirements, devices: int) -> bool:
        """Whether no such worker is at work, and none can be started."""
        all_failed = self._tests.queue(kind).workers <= self._failed_starts[kind]
        return (all_failed or kind.width > devices) and not self._at_work(kind, *BEFORE_TESTS)

    def has_too_many(self, kind: WorkerRequirements) -> bool:
        return self._at_work(kind) > max(self._capacity(kind), 0 if kind in self._allotted else 1)

    def wanted(self, kind: WorkerRequirements, now: float) -> int:
        """How many should be waiting for devices."""
        having = self._workers.having
        free = len(having(*BEFORE_TESTS, Phase.IDLE, kind=kind))
        busy, queued = (len(having(phase, kind=kind)) for phase in (Phase.TESTING, Phase.QUEUED))
        wanted = max(
            min(self._tests.queue(kind).demand(now), self._capacity(kind) - busy) - free, 0
        )
        if kind == WHOLE_POOL:
            wanted = max(wanted, queued)  # Even with no test to run, it may collect new ones.
        # In the scheduler's queue, a worker that needs the whole host would hold up the others.
        return min(wanted, queued) if kind.alone and self._others_have_work(kind) else wanted

    def _at_work(self, kind: WorkerRequirements, *or_in: Phase) -> int:
        return len(self._workers.having(Phase.TESTING, Phase.IDLE, *or_in, kind=kind))

    def _capacity(self, kind: WorkerRequirements) -> int:
        most, placement = self._tests.queue(kind).workers, self._placement
        if placement.shares and kind.is_usual:
            most = min(most, self._throttle.sharers * placement.workers_of(placement.width))
        return min(most - self._failed_starts[kind], self._allotted.get(kind, most))

    def _others_have_work(self, kind: WorkerRequirements) -> bool:
        queues = (queue for other, queue in self._tests.queues.items() if not other.alone)
        others = (worker.requirements != kind for worker in self._workers.values())
        return any(others) or any(queue.has_tests() for queue in queues)
