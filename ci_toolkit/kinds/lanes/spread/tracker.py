"""Knows which tests of a spread lane wait for which kind of worker, and when a test is settled.

It holds a test's reports until nothing can run it again, so the controller sees only one attempt.
"""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from ci_toolkit.inside.probing.spread import messages
from ci_toolkit.kinds.lanes.commands import junit_id
from ci_toolkit.kinds.lanes.spread.collection import Selected, TestCollection, by_file
from ci_toolkit.kinds.lanes.spread.files import FileResults
from ci_toolkit.kinds.lanes.spread.queue import TestQueue
from ci_toolkit.kinds.lanes.spread.settings import Spread
from ci_toolkit.kinds.lanes.spread.worker import WorkerRequirements
from ci_toolkit.model.job import Retry
from ci_toolkit.model.result import Case, Outcome
from ci_toolkit.model.test_ids import file_of, without_copy
from ci_toolkit.repo.globs import file_matcher
from ci_toolkit.rules import quarantine
from ci_toolkit.rules.retry import (
    AttemptEnd,
    after_retry,
    may_need_more_devices,
    no_retry_note,
    why_not_retried,
)

Report = messages.Reports | messages.Failure


class TestRun(NamedTuple):
    """One attempt at one test."""

    test: str
    kind: WorkerRequirements
    cases: list[Case]
    report: Report
    #: None unless it failed.
    end: AttemptEnd | None = None
    #: The session failed during it, so another attempt could not clear it.
    is_final: bool = False


class TestTracker:
    def __init__(
        self,
        spread: Spread,
        collection: TestCollection,
        files: FileResults,
        report: Callable[[Report], None],
    ) -> None:
        self._spread, self._collection, self._files, self._report = (
            spread,
            collection,
            files,
            report,
        )
        self._retry = Retry.of(spread.lane)
        self._locks = {lock: file_matcher(globs) for lock, globs in spread.lane.locks.items()}
        self._exclusive = file_matcher(spread.lane.exclusive)
        self.workers = spread.workers
        self.queues: dict[WorkerRequirements, TestQueue] = {}
        #: Failed tests, each with the time at which it may run again.
        self.pending_retries: deque[tuple[float, WorkerRequirements, str]] = deque()
        #: The tests that have ended red.
        self.red: set[str] = set()
        self._held: dict[str, TestRun] = {}

    def limit_workers(self, most: int) -> None:
        self.workers = min(self.workers, most)
        for queue in self.queues.values():
            queue.workers = min(queue.workers, most)

    def requirements_of(self, *files: str) -> WorkerRequirements:
        locks = tuple(lock for lock, matches in self._locks.items() if any(map(matches, files)))
        return WorkerRequirements(locks, any(map(self._exclusive, files)))

    def queue(self, kind: WorkerRequirements) -> TestQueue:
        if kind not in self.queues:
            self.queues[kind] = TestQueue(1 if kind.locks or kind.alone else self.workers)
        return self.queues[kind]

    def add(self, selected: Selected, whole_pool: bool = False) -> None:
        files = by_file(selected.tests)
        seconds = self._spread.estimates(files)
        self._files.add(selected.files, seconds)
        units: dict[str, list[str]] = files
        if groups := self._collection.groups:
            units = {}
            for test in selected.tests:
                units.setdefault(groups.get(test) or file_of(test), []).append(test)
            seconds = seconds | _seconds_of(units, files, seconds)
        by_kind: dict[WorkerRequirements, dict[str, Sequence[str]]] = {}
        for name, tests in units.items():
            kind = self.requirements_of(*([name] if name in files else by_file(tests)))
            by_kind.setdefault(kind._replace(whole_pool=whole_pool), {})[name] = tests
        for kind, queued in by_kind.items():
            if (queue := self.queue(kind)).workers == 1:
                # One worker gains nothing by another order, so it keeps pytest's.
                wanted = {test for tests in queued.values() for test in tests}
                queued = {"": [test for test in selected.tests if test in wanted]}
            queue.fill(queued, seconds, whole=queued.keys() - files.keys())

    def new_case(self, test: str, status: Outcome, message: str, seconds: float = 0) -> Case:
        """For an outcome that pytest has not reported."""
        name = without_copy(test)
        case = Case(junit_id(name), status, round(seconds, 4), message, file_of(test), 0, name)
        return quarantine.marked([case], self._spread.quarantine)[0]

    def test_ended(self, run: TestRun, now: float) -> None:
        """Settles the test, or queues it for a retry or for the whole pool."""
        test, kind, earlier, notes = run.test, run.kind, self._held.get(run.test), []
        if earlier and earlier.end and not run.end:
            run = run._replace(cases=after_retry(earlier.cases, run.cases))
            if any(case.failing for case in run.cases):
                run = run._replace(report=earlier.report)
            elif kind.attempt > 1:
                notes.append(f"{without_copy(test)} failed, and passed only in a fresh process")
        elif self._retry and run.end and any(case.red for case in run.cases):
            why = "the session failed" if run.is_final else None
            if not (why := why or why_not_retried(self._retry, kind.attempt, run.end)):
                next_kind = kind._replace(attempt=kind.attempt + 1)
                self.pending_retries.append((now + self._retry.wait, next_kind, test))
                return self.hold(run)
            notes.append(f"{without_copy(test)} was {no_retry_note(why, kind.attempt)}")
        elif self._spread.widens and not kind.whole_pool and may_need_more_devices(run.cases):
            self.run_again(test, kind._replace(whole_pool=True))
            return self.hold(run)
        return self.settle(run, *notes)

    def hold(self, run: TestRun) -> None:
        self._held[run.test] = run
        self._files.record(run.test, run.cases, final=False)

    def is_held(self, test: str) -> bool:
        return test in self._held

    def run_again(self, test: str, kind: WorkerRequirements) -> None:
        group = self._collection.groups.get(test)
        self.queue(kind).add(group or file_of(test), test, whole=bool(group))

    def settle(self, run: TestRun, *notes: str) -> None:
        self._held.pop(run.test, None)
        if any(case.red for case in run.cases):
            self.red.add(run.test)
            notes += self._notes_on_splitting(file_of(run.test))
        self._files.record(run.test, run.cases, True, *notes)
        self.report(run)

    def report(self, run: TestRun) -> None:
        is_excused = any(case.failing and case.quarantined for case in run.cases)
        self._report(run.report._replace(quarantined=True) if is_excused else run.report)

    def report_held(self) -> None:
        """The lane has stopped, so these attempts were the last."""
        while self._held:
            self.report(self._held.pop(next(iter(self._held))))

    def give_up(self, tests: Collection[str], why: str) -> None:
        """No worker can run these tests. One that has run before keeps that outcome."""
        for test in tests:
            if earlier := self._held.get(test):
                self.settle(earlier, f"{without_copy(test)} did not run again: {why}")
            else:
                case = self.new_case(test, "error", f"it ran nowhere: {why}")
                report = messages.Failure("", test, case.message)
                self.settle(TestRun(test, WorkerRequirements(), [case], report))
        self._files.report(dict.fromkeys(map(file_of, tests)))

    def queue_due_retries(self, now: float) -> None:
        while self.pending_retries and self.pending_retries[0][0] <= now:
            _, kind, test = self.pending_retries.popleft()
            self.run_again(test, kind)

    def _notes_on_splitting(self, file: str) -> tuple[str, ...]:
        advice = "If its tests build on each other, add --dist loadfile"
        if file in self._collection.cut_files:
            return (f"{file} was split between parts. {advice}, or drop --split-files.",)
        if any(queue.was_split(file) for queue in self.queues.values()):
            return (f"{file} was split among workers. {advice}.",)
        return ()


def _seconds_of(
    units: dict[str, list[str]], files: dict[str, list[str]], seconds: dict[str, float]
) -> dict[str, float]:
    """The times of the units whose files all have one."""

    def of_test(test: str) -> float:
        return seconds.get(test, seconds[file_of(test)] / len(files[file_of(test)]))

    timed = (name for name, tests in units.items() if all(file_of(t) in seconds for t in tests))
    return {name: sum(map(of_test, units[name])) for name in timed}
