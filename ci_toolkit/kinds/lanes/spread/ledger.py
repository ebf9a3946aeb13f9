"""Knows what became of every test of a spread lane, and which of them wait for which worker."""

from collections import deque
from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from ci_toolkit.kinds.lanes.commands import junit_id
from ci_toolkit.kinds.lanes.spread.files import COPY, Files, file_of
from ci_toolkit.kinds.lanes.spread.outcomes import Needs, has_skipped, why_not_retried
from ci_toolkit.kinds.lanes.spread.queue import TestQueue
from ci_toolkit.kinds.lanes.spread.settings import Spread
from ci_toolkit.kinds.lanes.spread.worker import Worker
from ci_toolkit.model.job import Retry
from ci_toolkit.model.result import Case, Outcome, Verdict
from ci_toolkit.repo.globs import file_matcher
from ci_toolkit.runner import quarantine

_DIED = "it ended its process"


class Ledger:
    def __init__(self, spread: Spread, files: Files) -> None:
        self._spread, self._files, lane = spread, files, spread.lane
        self._retry = Retry.of(lane)
        self._locks = {lock: file_matcher(globs) for lock, globs in lane.locks.items()}
        self._exclusive = file_matcher(lane.exclusive)
        self.queues: dict[Needs, TestQueue] = {}
        #: Failed tests, each with the time at which it may run again.
        self._cooling: deque[tuple[float, Needs, str]] = deque()
        #: How many tests have ended red.
        self.failures = 0

    def needs_of(self, file: str) -> Needs:
        locks = tuple(lock for lock, matches in self._locks.items() if matches(file))
        return Needs(locks, self._exclusive(file))

    def capacity(self, needs: Needs) -> int:
        return 1 if needs.locks or needs.alone else self._spread.workers

    def queue(self, needs: Needs) -> TestQueue:
        if needs not in self.queues:
            self.queues[needs] = TestQueue(self.capacity(needs))
        return self.queues[needs]

    def plan(self, tests: Iterable[str], whole_pool: bool = False) -> None:
        by_file: dict[str, list[str]] = {}
        for test in tests:
            by_file.setdefault(file_of(test), []).append(test)
        seconds = self._spread.estimates(by_file)
        self._files.expect(by_file, seconds)
        by_needs: dict[Needs, dict[str, list[str]]] = {}
        for file, own in by_file.items():
            by_needs.setdefault(self.needs_of(file)._replace(whole_pool=whole_pool), {})[file] = own
        for needs, files in by_needs.items():
            self.queue(needs).fill(files, seconds)

    def marked(self, case: Case) -> Case:
        return quarantine.marked([case], self._spread.quarantine)[0]

    def new_case(self, test: str, status: Outcome, message: str, seconds: float = 0) -> Case:
        name = test.partition(COPY)[0]
        case = Case(junit_id(name), status, round(seconds, 4), message, file_of(test), 0, name)
        return self.marked(case)

    def ran(
        self,
        test: str,
        needs: Needs,
        cases: list[Case],
        failures: Sequence[Sequence[str]],
        now: float,
    ) -> None:
        """`failures` has the texts of each failure. It is empty if the test's process died."""
        red, note = any(case.red for case in cases), ""
        if needs.attempt > 1 and not any(case.failing for case in cases):
            # A skip does not make up for the failure before it.
            passed = any(case.status == "passed" for case in cases)
            cases = [replace(c, flaky=True) for c in cases] if passed else self._files.cases(test)
        elif red and self._retry:
            why = why_not_retried(self._retry, needs.attempt, failures) if failures else _DIED
            if not why:
                again = needs._replace(attempt=needs.attempt + 1)
                self._cooling.append((now + self._retry.wait, again, test))
                return self._files.record(test, cases, final=False)
            note = f"{cases[0].test} was not retried: {why}"
        elif self._spread.widens and not needs.whole_pool and has_skipped(cases):
            self.queue(needs._replace(whole_pool=True)).add(file_of(test), test)
            return self._files.record(test, cases, final=False)
        return self.settle(test, cases, note)

    def settle(self, test: str, cases: list[Case], note: str = "") -> None:
        self.failures += any(case.red for case in cases)
        self._files.record(test, cases, True, note)

    def give_up(self, tests: Collection[str], why: str) -> None:
        """No worker can run these. One that has run before keeps that outcome."""
        for test in tests:
            if cases := self._files.cases(test):
                self.settle(test, cases, f"{cases[0].test} did not run again: {why}")
            else:
                self.settle(test, [self.new_case(test, "error", f"it ran nowhere: {why}")])
        self._files.report(dict.fromkeys(map(file_of, tests)))

    def record_apart(
        self, worker: Worker, test: str, case: Case, ending: Verdict | None = None
    ) -> None:
        """For a failure outside a running test. `worker.details` goes to the log."""
        assert worker.started
        visit = worker.visit or self._files.enter(file_of(test), worker.started, 1)
        visit.log.write(worker.details.encode(errors="replace"))
        self.settle(test, [case])
        if not worker.visit:
            visit.cases, visit.ending = [case], ending
            self._files.leave(visit)

    def has_cooling(self) -> bool:
        return bool(self._cooling)

    def queue_due_retries(self, now: float) -> None:
        while self._cooling and self._cooling[0][0] <= now:
            _, needs, test = self._cooling.popleft()
            self.queue(needs).add(file_of(test), test)
