"""Decides which test each worker runs next, and how many workers of each kind there should be.

It takes tests from the queues and books their memory. It starts no process, sends no message and
reads no clock: the coordinator acts on its decisions.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from typing import NamedTuple

from ci_toolkit.model.test_ids import file_of
from ci_toolkit.workers.memory import Answer, DeviceMemory
from ci_toolkit.workers.placement import Placement
from ci_toolkit.workers.requirements import WHOLE_POOL, Mode, WorkerRequirements
from ci_toolkit.workers.routing import TestRouter
from ci_toolkit.workers.start_up import StartUp
from ci_toolkit.workers.state import BEFORE_TESTS, Phase, Workers, WorkerState

#: A worker runs no more quick tests than this without waiting for an answer.
_MOST_AHEAD = 32


class StartTest(NamedTuple):
    test: str
    #: The test that will probably follow, whose fixtures are kept.
    following: str | None


class NoTest(NamedTuple):
    #: Otherwise the worker waits, for memory or for a file to be split.
    exits: bool
    #: Tests of its queue that no worker of its kind has collected.
    uncollected: Sequence[str] = ()


class Resize(NamedTuple):
    to_start: int
    to_dismiss: list[WorkerState]
    #: Tests for which no worker can be started.
    abandoned: Sequence[str] = ()


class TestScheduler:
    def __init__(
        self,
        placement: Placement,
        router: TestRouter,
        memory: DeviceMemory,
        workers: Workers,
        start_up: StartUp,
    ) -> None:
        self._start_up = start_up
        self._placement, self._router = placement, router
        self._memory, self._workers = memory, workers
        self._failed_starts: Counter[WorkerRequirements] = Counter()
        #: Where workers of several widths compete, how many of each kind the devices allow.
        self._allotted: dict[WorkerRequirements, int] = {}

    # Which test runs next.

    def next_for(
        self, worker: WorkerState, now: float, is_stopping: bool, trial_needs_devices: bool
    ) -> StartTest | NoTest:
        kind, queue = worker.kind, self._router.queue(worker.kind)
        if (
            is_stopping
            or worker.is_unfit
            or worker.surveys
            or self.must_make_way(worker, trial_needs_devices)
        ):
            return NoTest(exits=True)
        if test := queue.take(worker.id, worker.collected or (), now):
            is_used = worker.tests and test in self._router.need_fresh_process
            answer = Answer.REPLACE if is_used else self._memory.ask(worker, test, now)
            if answer is Answer.START:
                return StartTest(test, queue.likely_next(worker.id))
            queue.put_back(worker.id, test)
            return NoTest(exits=answer is Answer.REPLACE)
        self._memory.stop_waiting(worker)
        if worker.files is not None:
            return NoTest(exits=True)
        uncollected = []
        if not self._workers.having(*BEFORE_TESTS, kind=kind):
            at_work = self._workers.having(Phase.TESTING, Phase.IDLE, kind=kind)
            uncollected = queue.remove_free(keep=[other.collected or () for other in at_work])
        others_wait = any(other.kind != kind for other in self._workers.having(Phase.QUEUED))
        others_wait |= self._memory.keeps_fixtures_from_others(worker)
        return NoTest(others_wait or not queue.has_tests(), uncollected)

    def upcoming(self, worker: WorkerState) -> Iterator[str]:
        """The next tests of its file that the worker will surely get, if each of them passes."""
        placement, file = self._placement, file_of(worker.test)
        is_sure = placement.is_single and not placement.needs_whole_pool_worker
        tests = self._router.queue(worker.kind).upcoming(worker.id) if is_sure else iter(())
        return islice(takewhile(lambda test: file_of(test) == file, tests), _MOST_AHEAD)

    def take_upcoming(self, worker: WorkerState, now: float) -> str:
        test = self._router.queue(worker.kind).take(worker.id, worker.collected or (), now)
        assert test
        return test

    def must_make_way(self, worker: WorkerState, trial_needs_devices: bool) -> bool:
        """Whether others need its devices or its memory. A group of tests is finished first."""
        kind = worker.kind
        if not (trial_needs_devices or self._placement.shares or self._allotted):
            return False
        if self._router.are_grouped(worker.test, self._router.queue(kind).likely_next(worker.id)):
            return False
        most = max(self._capacity(kind), 0 if kind in self._allotted else 1)
        is_surplus = self._at_work(kind) > most
        return trial_needs_devices or is_surplus or self._memory.is_in_the_way(worker)

    # How many workers there are.

    def note_failed_start(self, kind: WorkerRequirements) -> None:
        self._failed_starts[kind] += 1

    def allot(self, devices: int, now: float) -> None:
        """Shares the devices out, to the widest workers first, since narrow ones fill any gap.

        Workers that share give no device up, so wider ones then wait in the engine's queue.
        """
        queues, placement = self._router.queues, self._placement
        if not any(kind.width for kind in queues):
            return
        self._allotted = {}
        for kind, queue in sorted(queues.items(), key=lambda pair: -pair[0].width):
            is_shared = placement.shares and kind.is_usual
            if not (kind.runs_alone or kind.mode is Mode.TRIAL or is_shared):
                width = kind.width or placement.width
                wanted = min(queue.use_for(now), queue.workers - self._failed_starts[kind])
                self._allotted[kind] = min(wanted, devices // width)
                devices -= self._allotted[kind] * width

    def resize(
        self, kind: WorkerRequirements, devices: int, now: float, is_stopping: bool
    ) -> Resize:
        queued, queue = self._workers.having(Phase.QUEUED, kind=kind), self._router.queue(kind)
        if is_stopping:
            return Resize(0, queued)
        cannot_start = queue.workers <= self._failed_starts[kind] or kind.width > devices
        is_hopeless = cannot_start and not self._at_work(kind, *BEFORE_TESTS)
        abandoned = queue.remove_free() if is_hopeless else []
        wanted = self._wanted(kind, len(queued), now)
        # A trial's test has its outcome already.
        return Resize(wanted - len(queued), queued[wanted:], () if kind.only else abandoned)

    def _wanted(self, kind: WorkerRequirements, queued: int, now: float) -> int:
        """How many should be waiting for devices."""
        free = len(self._workers.having(*BEFORE_TESTS, Phase.IDLE, kind=kind))
        free += sum(one.comes_back for one in self._workers.having(Phase.EXITING, kind=kind))
        room = self._capacity(kind) - len(self._workers.having(Phase.TESTING, kind=kind))
        wanted = max(min(self._router.queue(kind).demand(now), room) - free, 0)
        if kind == WHOLE_POOL:
            wanted = max(wanted, queued)  # Even with no test to run, it may collect new ones.
        # In the engine's queue, a worker that needs the whole host would hold up the others.
        # A trial cannot wait for them, since they may be waiting for its devices.
        waits = kind.runs_alone and kind.mode is not Mode.TRIAL and self._others_have_work(kind)
        return min(wanted, queued) if waits else wanted

    def _at_work(self, kind: WorkerRequirements, *or_in: Phase) -> int:
        return len(self._workers.having(Phase.TESTING, Phase.IDLE, *or_in, kind=kind))

    def _capacity(self, kind: WorkerRequirements) -> int:
        most, placement = self._router.queue(kind).workers, self._placement
        if kind.is_usual:
            most = min(most, self._start_up.allowed)
        if placement.shares and kind.is_usual:
            most = min(most, self._memory.throttle.sharers * placement.workers_of(placement.width))
        return min(most - self._failed_starts[kind], self._allotted.get(kind, most))

    def _others_have_work(self, kind: WorkerRequirements) -> bool:
        queues = (queue for other, queue in self._router.queues.items() if not other.runs_alone)
        others = (worker.kind != kind for worker in self._workers.values())
        return any(others) or any(queue.has_tests() for queue in queues)
