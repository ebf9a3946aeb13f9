"""Knows which tests of a spread lane wait for which kind of worker, and when a test is settled.

It holds a test's reports until nothing can run it again, so the controller sees only one attempt.
"""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from ci_toolkit.inside.frameworks.facts import DEVICE_COUNT
from ci_toolkit.inside.workers import messages
from ci_toolkit.lanes.commands import junit_id
from ci_toolkit.model.job import Retry
from ci_toolkit.model.result import Case, Outcome
from ci_toolkit.model.test_ids import file_of, without_copy
from ci_toolkit.repo.globs import file_matcher
from ci_toolkit.rules import quarantine
from ci_toolkit.rules.retry import (
    AttemptEnd,
    Shortage,
    after_retry,
    may_need_more_devices,
    no_retry_note,
    why_not_retried,
)
from ci_toolkit.workers.collection import Selected, TestCollection, by_file
from ci_toolkit.workers.files import FileResults
from ci_toolkit.workers.queue import TestQueue
from ci_toolkit.workers.room import Room
from ci_toolkit.workers.settings import Spread
from ci_toolkit.workers.worker import WorkerRequirements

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
    shortage: Shortage | None = None
    #: A subtest skipped itself, or an expected failure may have come from a lack of memory.
    is_incomplete: bool = False
    devices: tuple[str, ...] = ()
    #: The question about the devices to which its worker has another answer than plain pytest.
    asks: str = ""

    @property
    def may_hide_something(self) -> bool:
        return not self.end and (self.is_incomplete or may_need_more_devices(self.cases))


class TestTracker:
    def __init__(
        self,
        spread: Spread,
        collection: TestCollection,
        files: FileResults,
        report: Callable[[Report], None],
        room: Room,
    ) -> None:
        self._spread, self._collection = spread, collection
        self._files, self._report = files, report
        self._retry = Retry.of(spread.lane)
        self._locks = {lock: file_matcher(globs) for lock, globs in spread.lane.locks.items()}
        self._exclusive = file_matcher(spread.lane.exclusive)
        self._placement, self._room = spread.placement, room
        self.workers = spread.placement.workers
        self._marked_kinds: set[WorkerRequirements] = set()
        self.queues: dict[WorkerRequirements, TestQueue] = {}
        #: Failed tests, each with the time at which it may run again.
        self.pending_retries: deque[tuple[float, WorkerRequirements, str]] = deque()
        #: The tests that have ended red.
        self.red: set[str] = set()
        self._held: dict[str, TestRun] = {}
        #: The tests that had to run again alone, each with the reason.
        self.shortages: dict[str, Shortage] = {}
        #: Those of them that must be the first test of their process.
        self.need_fresh_process: set[str] = set()
        #: The tests that were moved for a question about the devices, each with that question.
        self.askers: dict[str, str] = {}
        #: Those of them that only a worker with fewer devices collects.
        self.staying: set[str] = set()
        #: Runs whose outcome does not count: for a later test of their group, or for a trial.
        self._preludes: set[tuple[str, WorkerRequirements]] = set()
        #: Gets a red test's last attempt and its notes, and says whether it takes the test over.
        self.holds: Callable[[TestRun, tuple[str, ...]], bool] = lambda run, notes: False

    @property
    def moves_tests(self) -> bool:
        """Whether a test may have to run in another process than the one that collected it."""
        is_marked = any(not kind.is_usual for kind in self._marked_kinds)
        return self._placement.shares or is_marked or bool(self.askers)

    def limit_workers(self, most: int) -> None:
        self.workers = min(self.workers, most)
        for queue in self.queues.values():
            queue.workers = min(queue.workers, most)

    def requirements_of(self, *files: str) -> WorkerRequirements:
        locks = tuple(lock for lock, matches in self._locks.items() if any(map(matches, files)))
        return WorkerRequirements(locks, any(map(self._exclusive, files)))

    def queue(self, kind: WorkerRequirements) -> TestQueue:
        if kind not in self.queues:
            most = self._placement.workers_of(kind.width) if kind.width else self.workers
            most = 1 if kind.locks or kind.alone or kind.only else min(most, self.workers)
            # Whoever types -n expects files to be split, as xdist does.
            evens_out = self.moves_tests or self._placement.was_asked
            self.queues[kind] = TestQueue(most, evens_out)
        return self.queues[kind]

    def alone(self, kind: WorkerRequirements) -> WorkerRequirements:
        """The same kind of worker, with its devices to itself."""
        if not kind.is_usual:
            return kind
        has_one_place = self._placement.widths[-1] == self._placement.width
        return kind._replace(
            whole_pool=has_one_place, width=0 if has_one_place else self._placement.width
        )

    def _kind_for(self, kind: WorkerRequirements, tests: Sequence[str]) -> WorkerRequirements:
        """What the marks and the known peaks of these tests ask for."""
        placement, collection = self._placement, self._collection
        count = max(collection.widths.get(test, 0) for test in tests)
        width = next((n for n in placement.widths if n >= count), placement.widths[-1])
        is_crowded = placement.shares or (not placement.pool and self.workers > 1)
        if width > placement.width and not kind.whole_pool:
            is_all = width == placement.widths[-1]
            kind = kind._replace(whole_pool=is_all, width=0 if is_all else width)
        elif is_crowded and any(
            test in collection.serial or not self._room.fits_beside(test, placement.sharers)
            for test in tests
        ):
            kind = self.alone(kind)
        else:
            return kind
        self._marked_kinds.add(kind)
        return kind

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
        by_kind: dict[WorkerRequirements, dict[str, list[str]]] = {}
        is_mixed = bool(self._collection.widths or self._spread.peaks)
        for name, tests in units.items():
            usual = self.requirements_of(*([name] if name in files else by_file(tests)))
            usual = usual._replace(whole_pool=whole_pool)
            # A group stays together, on the worker that its most demanding test needs.
            for some in ([test] for test in tests) if is_mixed and name in files else [tests]:
                kind = self._kind_for(usual, some) if is_mixed else usual
                by_kind.setdefault(kind, {}).setdefault(name, []).extend(some)
        for kind, queued in by_kind.items():
            own = seconds | _seconds_of(queued, files, seconds) if is_mixed else seconds
            if (queue := self.queue(kind)).workers == 1:
                # One worker gains nothing by another order, so it keeps pytest's.
                wanted = {test for tests in queued.values() for test in tests}
                queued = {"": [test for test in selected.tests if test in wanted]}
            queue.fill(queued, own, whole=queued.keys() - files.keys())

    def new_case(self, test: str, status: Outcome, message: str, seconds: float = 0) -> Case:
        """For an outcome that pytest has not reported."""
        name = without_copy(test)
        case = Case(junit_id(name), status, round(seconds, 4), message, file_of(test), 0, name)
        return quarantine.marked([case], self._spread.quarantine)[0]

    def test_ended(self, run: TestRun, now: float) -> None:
        """Settles the test, or queues it for a retry or for the whole pool."""
        test, kind, earlier, notes = run.test, run.kind, self._held.get(run.test), []
        if (test, kind) in self._preludes:
            return self._preludes.remove((test, kind))
        if run.asks:
            self.askers[test] = run.asks
            widest = kind._replace(whole_pool=True, width=0, avoids=())
            return self._run_with_its_group(
                run, widest if run.asks == DEVICE_COUNT else self.alone(kind)
            )
        if run.shortage and not run.is_final:
            return self._run_alone(run, run.shortage)
        if earlier and earlier.end and not run.end:
            run = run._replace(cases=after_retry(earlier.cases, run.cases))
            if any(case.failing for case in run.cases):
                run = run._replace(report=earlier.report)
            elif (shortage := self.shortages.get(test)) and not shortage.is_certain:
                notes.append(f"{without_copy(test)} passed only alone, after {shortage.value}")
            elif kind.attempt > 1:
                notes.append(f"{without_copy(test)} failed, and passed only in a fresh process")
        elif self._retry and run.end and any(case.red for case in run.cases):
            why = "the session failed" if run.is_final else None
            if not (why := why or why_not_retried(self._retry, kind.attempt, run.end)):
                avoids = () if kind.alone else run.devices
                next_kind = kind._replace(attempt=kind.attempt + 1, avoids=avoids)
                self.pending_retries.append((now + self._retry.wait, next_kind, test))
                return self.hold(run)
            notes.append(f"{without_copy(test)} was {no_retry_note(why, kind.attempt)}")
        elif self._spread.widens and not kind.whole_pool and run.may_hide_something:
            self.run_again(test, kind._replace(whole_pool=True, width=0, avoids=()))
            return self.hold(run)
        is_red = run.end and run.devices and any(case.red for case in run.cases)
        if is_red and not run.is_final and self.holds(run, tuple(notes)):
            return None
        return self.settle(run, *notes)

    def run_aside(self, test: str, kind: WorkerRequirements) -> None:
        self._preludes.add((test, kind))
        self.run_again(test, kind)

    def run_elsewhere(self, run: TestRun, device: str) -> None:
        note = f"{without_copy(run.test)} ran again, since {device} is bad"
        self._files.record(run.test, run.cases, False, note)
        if not self.queue(run.kind).has(run.test):  # An earlier test of its group has queued it.
            self._run_with_its_group(run, run.kind)
        self._preludes.discard((run.test, run.kind))

    def settle_late(self, run: TestRun, *notes: str) -> None:
        self.settle(run, *notes)
        self._files.report([file_of(run.test)])

    def _run_alone(self, run: TestRun, shortage: Shortage) -> None:
        test, kind = run.test, self.alone(run.kind)
        if kind == run.kind:
            self.need_fresh_process.add(test)
        self.shortages.setdefault(test, shortage)
        if shortage.is_certain:
            note = f"{without_copy(test)} ran again alone, since {shortage.value} while it shared"
            earlier = self._held.get(test)
            self._files.record(test, earlier.cases if earlier else [], False, note)
        else:
            self.hold(run)
        self._run_with_its_group(run, kind)

    def _run_with_its_group(self, run: TestRun, kind: WorkerRequirements) -> None:
        test, groups = run.test, self._collection.groups
        members = [test]
        if group := groups.get(test):  # A new process must run the tests that this one builds on.
            members = [
                t for t in self._collection.known if groups.get(t) == group and t in self._files
            ]
            for queue in self.queues.values():
                queue.remove(set(members))
        for member in members:
            is_retried = (held := self._held.get(member)) and held.end and held.kind == run.kind
            if member != test and (is_retried or not self._files.is_open(member)):
                self._preludes.add((member, kind))
            self.run_again(member, kind)

    def not_collected(self, tests: Collection[str], kind: WorkerRequirements) -> None:
        """No worker of this kind has them. Where sharing may be why, the last worker tries."""
        tests = [test for test in tests if (test, kind) not in self._preludes]
        if self.moves_tests and not kind.whole_pool and self.staying.isdisjoint(tests):
            for test in tests:
                self.run_again(test, kind._replace(whole_pool=True, width=0))
            return
        failed = {test for test in tests if (held := self._held.get(test)) and held.end}
        renamed = [t for t in tests if t not in failed and self._collection.drop_if_renamed(t)]
        for test in renamed:
            self._held.pop(test, None)
            self._files.forget(test)
        left = [test for test in tests if test not in renamed]
        returning = [t for t in left if t in self.askers and t not in self.staying]
        for test in returning:
            del self.askers[test]
            self.staying.add(test)
            self.run_again(test, kind._replace(whole_pool=False))
        self.give_up([t for t in left if t not in returning], "a fresh process did not collect it")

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
