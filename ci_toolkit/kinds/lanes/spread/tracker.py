"""Knows which tests of a spread lane wait for which kind of worker, and when a test is settled."""

from collections import deque
from collections.abc import Collection, Sequence

from ci_toolkit.kinds.lanes.commands import junit_id
from ci_toolkit.kinds.lanes.spread.files import FileResults
from ci_toolkit.kinds.lanes.spread.queue import TestQueue
from ci_toolkit.kinds.lanes.spread.settings import Spread
from ci_toolkit.kinds.lanes.spread.worker import WorkerRequirements
from ci_toolkit.model.item import Item
from ci_toolkit.model.job import Retry
from ci_toolkit.model.result import Case, Outcome
from ci_toolkit.model.test_ids import file_of, without_copy
from ci_toolkit.repo.globs import file_matcher
from ci_toolkit.rules import quarantine
from ci_toolkit.rules.retry import AttemptEnd, after_retry, may_need_more_devices, why_not_retried


class TestTracker:
    def __init__(self, spread: Spread, files: FileResults) -> None:
        self._spread, self._files, lane = spread, files, spread.lane
        self._retry = Retry.of(lane)
        self._locks = {lock: file_matcher(globs) for lock, globs in lane.locks.items()}
        self._exclusive = file_matcher(lane.exclusive)
        self.queues: dict[WorkerRequirements, TestQueue] = {}
        #: Failed tests, each with the time at which it may run again.
        self.pending_retries: deque[tuple[float, WorkerRequirements, str]] = deque()
        #: How many tests have ended red.
        self.failures = 0

    def requirements_of(self, file: str) -> WorkerRequirements:
        locks = tuple(lock for lock, matches in self._locks.items() if matches(file))
        return WorkerRequirements(locks, self._exclusive(file))

    def queue(self, kind: WorkerRequirements) -> TestQueue:
        if kind not in self.queues:
            self.queues[kind] = TestQueue(1 if kind.locks or kind.alone else self._spread.workers)
        return self.queues[kind]

    def add(self, files: Sequence[Item], whole_pool: bool = False) -> None:
        tests = {file.id: file.tests for file in files if not file.skip}
        seconds = self._spread.estimates(tests)
        self._files.add(files, seconds)
        by_kind: dict[WorkerRequirements, dict[str, Sequence[str]]] = {}
        for file in tests:
            kind = self.requirements_of(file)._replace(whole_pool=whole_pool)
            by_kind.setdefault(kind, {})[file] = tests[file]
        for kind, queued in by_kind.items():
            self.queue(kind).fill(queued, seconds)

    def new_case(self, test: str, status: Outcome, message: str, seconds: float = 0) -> Case:
        """For an outcome that pytest has not reported."""
        name = without_copy(test)
        case = Case(junit_id(name), status, round(seconds, 4), message, file_of(test), 0, name)
        return quarantine.marked([case], self._spread.quarantine)[0]

    def test_ended(
        self, test: str, kind: WorkerRequirements, cases: list[Case], end: AttemptEnd, now: float
    ) -> None:
        """Settles the test, or queues it for a retry or for the whole pool."""
        note = ""
        if kind.attempt > 1 and not any(case.failing for case in cases):
            cases = after_retry(self._files.cases(test), cases)
        elif self._retry and any(case.red for case in cases):
            if not (why := why_not_retried(self._retry, kind.attempt, end)):
                next_kind = kind._replace(attempt=kind.attempt + 1)
                self.pending_retries.append((now + self._retry.wait, next_kind, test))
                return self._files.record(test, cases, final=False)
            note = f"{cases[0].test} was not retried: {why}"
        elif self._spread.widens and not kind.whole_pool and may_need_more_devices(cases):
            self.queue(kind._replace(whole_pool=True)).add(file_of(test), test)
            return self._files.record(test, cases, final=False)
        return self.settle(test, cases, note)

    def settle(self, test: str, cases: list[Case], note: str = "") -> None:
        self.failures += any(case.red for case in cases)
        self._files.record(test, cases, True, note)

    def give_up(self, tests: Collection[str], why: str) -> None:
        """No worker can run these tests. One that has run before keeps that outcome."""
        for test in tests:
            if cases := self._files.cases(test):
                self.settle(test, cases, f"{cases[0].test} did not run again: {why}")
            else:
                self.settle(test, [self.new_case(test, "error", f"it ran nowhere: {why}")])
        self._files.report(dict.fromkeys(map(file_of, tests)))

    def queue_due_retries(self, now: float) -> None:
        while self.pending_retries and self.pending_retries[0][0] <= now:
            _, kind, test = self.pending_retries.popleft()
            self.queue(kind).add(file_of(test), test)
