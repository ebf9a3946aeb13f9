"""Decides what follows a test's attempt: another one, or the test's final outcome.

A test's reports are held until nothing can run it again, so the controller sees only one attempt.
"""

from collections import deque
from collections.abc import Callable, Collection, Sequence

from ci_toolkit.inside.workers import messages
from ci_toolkit.model.job import Retry
from ci_toolkit.model.test_ids import file_of, without_copy
from ci_toolkit.rules.retry import Shortage, after_retry, no_retry_note, why_not_retried
from ci_toolkit.workers.attempt import COLD_START, Report, TestAttempt, new_case
from ci_toolkit.workers.collection import Selected, TestCollection, by_file
from ci_toolkit.workers.file_results import FileResults
from ci_toolkit.workers.requirements import USUAL, Mode, WorkerRequirements
from ci_toolkit.workers.routing import TestRouter
from ci_toolkit.workers.settings import Spread
from ci_toolkit.workers.state import WorkerState


class TestTracker:
    def __init__(
        self,
        spread: Spread,
        collection: TestCollection,
        router: TestRouter,
        files: FileResults,
        report: Callable[[Report], None],
    ) -> None:
        self._spread, self._collection, self._router = spread, collection, router
        self._files, self._report = files, report
        self._retry = Retry.of(spread.run.lane)
        #: Failed tests, each with the time at which it may run again.
        self.pending_retries: deque[tuple[float, WorkerRequirements, str]] = deque()
        #: The tests that have ended red.
        self.red: set[str] = set()
        self._held: dict[str, TestAttempt] = {}
        #: The files and folders that skipped themselves, with as many devices as any worker had.
        self._skipped_files: dict[str, TestAttempt] = {}
        #: The tests that had to run again alone, each with the reason.
        self.shortages: dict[str, Shortage] = {}
        #: The tests that were moved for a question about the devices, each with that question.
        self.askers: dict[str, str] = {}
        #: Such tests that only a worker with fewer devices collects, and that therefore stay there.
        self.staying: set[str] = set()
        #: Runs whose outcome does not count: for a later test of their group, or for a trial.
        self._uncounted_runs: set[tuple[str, WorkerRequirements]] = set()

    def add(self, selected: Selected, worker: WorkerState) -> None:
        """Takes the tests that this worker is the first to have collected."""
        seconds = self._spread.estimates(by_file(selected.tests))
        self._files.add(selected, seconds)
        is_widest = worker.kind.mode is Mode.WHOLE_POOL
        self._router.add(selected.tests, seconds, Mode.WHOLE_POOL if is_widest else Mode.USUAL)
        for case, data in () if self._spread.request.failed_tests else worker.skipped:
            report = messages.Reports(worker.name, data)
            self._skipped_files[case.test] = TestAttempt(case.test, worker.kind, [case], report)

    def last_attempt(self, attempt: TestAttempt, now: float) -> TestAttempt | None:
        """The attempt that is to be settled. None if it does not count, or the test runs again."""
        test, kind, earlier = attempt.test, attempt.kind, self._held.get(attempt.test)
        if (test, kind) in self._uncounted_runs:
            self._uncounted_runs.remove((test, kind))
        elif attempt.asks == COLD_START:
            self._run_with_its_group(attempt, kind)
        elif attempt.asks:
            self.askers[test] = attempt.asks
            self._run_with_its_group(attempt, self._router.kind_for_question(attempt.asks, kind))
        elif attempt.shortage and not attempt.is_final:
            self._run_alone(attempt, attempt.shortage)
        elif earlier and earlier.end and not attempt.end:
            return self._after_failure(earlier, attempt)
        elif self._retry and attempt.end and attempt.is_red:
            why = "the session failed" if attempt.is_final else None
            if why := why or why_not_retried(self._retry, kind.attempt, attempt.end):
                note = f"{without_copy(test)} was {no_retry_note(why, kind.attempt)}"
                return attempt._replace(notes=(note,))
            avoids = () if kind.runs_alone else attempt.devices
            next_kind = kind._replace(attempt=kind.attempt + 1, avoids=avoids)
            self.pending_retries.append((now + self._retry.wait, next_kind, test))
            self.hold(attempt)
        elif self._could_have_more(kind) and attempt.should_rerun_with_all_devices:
            self._router.requeue(test, kind.with_whole_pool())
            self.hold(attempt)
        else:
            return attempt
        return None

    def _could_have_more(self, kind: WorkerRequirements) -> bool:
        return self._spread.placement.needs_whole_pool_worker and kind.mode is not Mode.WHOLE_POOL

    def _after_failure(self, earlier: TestAttempt, attempt: TestAttempt) -> TestAttempt:
        name, cases = without_copy(attempt.test), after_retry(earlier.cases, attempt.cases)
        if any(case.failing for case in cases):
            return attempt._replace(cases=cases, report=earlier.report)
        notes = []
        if (shortage := self.shortages.get(attempt.test)) and not shortage.is_certain:
            notes.append(f"{name} passed only alone, after {shortage.value}")
        elif attempt.kind.attempt > 1:
            notes.append(f"{name} failed, and passed only in a fresh process")
        return attempt._replace(cases=cases, notes=tuple(notes))

    # Running a test again.

    def could_pass_alone(self, worker: WorkerState) -> bool:
        """Whether the worker's test would have more in a process of its own."""
        if worker.kind.is_usual:
            return self._router.workers > 1
        # The tests that run again alone follow each other, and an earlier one may have leaked.
        follows_another = worker.test in self.shortages and worker.tests[0] != worker.test
        return follows_another and worker.test not in self._collection.groups

    def queue_due_retries(self, now: float) -> None:
        while self.pending_retries and self.pending_retries[0][0] <= now:
            _, kind, test = self.pending_retries.popleft()
            self._router.requeue(test, kind)

    def rerun_crash(self, crash: TestAttempt) -> None:
        """pytest-rerunfailures wants the test to run again."""
        assert isinstance(crash.report, messages.Failure)
        self._report(crash.report._replace(reruns=True))
        self.hold(crash)
        self._router.requeue(crash.test, crash.kind)

    def run_uncounted(self, test: str, kind: WorkerRequirements) -> None:
        self._uncounted_runs.add((test, kind))
        self._router.requeue(test, kind)

    def run_elsewhere(self, attempt: TestAttempt, device: str) -> None:
        test, kind = attempt.test, attempt.kind
        note = f"{without_copy(test)} ran again, since {device} is bad"
        self._files.record(test, attempt.cases, False, note)
        if not self._router.queue(kind).has(test):  # An earlier test of its group has queued it.
            self._run_with_its_group(attempt, kind)
        self._uncounted_runs.discard((test, kind))

    def _run_alone(self, attempt: TestAttempt, shortage: Shortage) -> None:
        test = attempt.test
        self.shortages.setdefault(test, shortage)
        if shortage.is_certain:
            note = f"{without_copy(test)} ran again alone, since {shortage.value} while it shared"
            earlier = self._held.get(test)
            self._files.record(test, earlier.cases if earlier else [], False, note)
        else:
            self.hold(attempt)
        kind = self._router.kind_after_shortage(test, attempt.kind)
        self._run_with_its_group(attempt, kind)
        if attempt.fixtures and attempt.kind.is_usual:
            self._router.move_users(attempt.fixtures, file_of(test), attempt.kind, kind)

    def _run_with_its_group(self, attempt: TestAttempt, kind: WorkerRequirements) -> None:
        test, groups = attempt.test, self._collection.groups
        members = [test]
        if group := groups.get(test):  # A new process must run the tests that this one builds on.
            members = [
                t for t in self._collection.known if groups.get(t) == group and t in self._files
            ]
            self._router.remove(set(members))
        for member in members:
            is_retried = (held := self._held.get(member)) and held.end and held.kind == attempt.kind
            if member != test and (is_retried or not self._files.is_open(member)):
                self._uncounted_runs.add((member, kind))
            self._router.requeue(member, kind)

    def keep_skipped(self, marked: set[str], kind: WorkerRequirements) -> None:
        """These have a `skip` mark in the last worker too, so their first outcome stands."""
        held = (self._held.get(test) for test in marked)
        skipped = {one.test for one in held if one and one.should_rerun_with_all_devices}
        for test in self._router.queue(kind).remove(skipped):
            self.settle_late(self._held[test])

    def rename(self, old: Sequence[str], new: Sequence[str]) -> bool:
        """For a function whose ids differ in each process. It fails if one of them has begun."""
        is_waiting = (
            any(queue.has(test) for queue in self._router.queues.values()) for test in old
        )
        if not all(is_waiting) or any(test in self._held or test in self.askers for test in old):
            return False
        self._router.remove(set(old))
        for before, now in zip(old, new, strict=True):
            del self._collection.known[before]
            self._collection.known[now] = None
            self._files.rename(before, now)
        return True

    def not_collected(self, tests: Collection[str], kind: WorkerRequirements) -> None:
        """No worker of this kind has them. Where sharing may be why, the last worker tries."""
        tests = [test for test in tests if (test, kind) not in self._uncounted_runs]
        is_widest = kind.mode is Mode.WHOLE_POOL
        if self._router.moves_tests and not is_widest and self.staying.isdisjoint(tests):
            for test in tests:
                self._router.requeue(test, kind.with_whole_pool())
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
            self._router.requeue(test, kind._replace(mode=Mode.USUAL, width=0))
        self.give_up([t for t in left if t not in returning], "a fresh process did not collect it")

    # Holding and settling.

    def hold(self, attempt: TestAttempt) -> None:
        self._held[attempt.test] = attempt
        self._files.record(attempt.test, attempt.cases, final=False)

    def is_held(self, test: str) -> bool:
        return test in self._held

    def settle(self, attempt: TestAttempt, *notes: str) -> None:
        self._held.pop(attempt.test, None)
        if attempt.is_red:
            self.red.add(attempt.test)
            notes += self._notes_on_splitting(file_of(attempt.test))
        self._files.record(attempt.test, attempt.cases, True, *attempt.notes, *notes)
        self.report(attempt)

    def settle_late(self, attempt: TestAttempt, *notes: str) -> None:
        """For a test whose file no worker is in, so that no end of a step will report the file."""
        self.settle(attempt, *notes)
        self._files.report([file_of(attempt.test)])

    def give_up(self, tests: Collection[str], why: str) -> None:
        """No worker can run these tests. One that has run before keeps that outcome."""
        for test in tests:
            if earlier := self._held.get(test):
                self.settle_late(earlier, f"{without_copy(test)} did not run again: {why}")
            else:
                case = new_case(test, "error", f"it ran nowhere: {why}", self._spread.quarantine)
                report = messages.Failure("", test, case.message)
                self.settle_late(TestAttempt(test, USUAL, [case], report))

    def report(self, attempt: TestAttempt) -> None:
        is_excused = any(case.failing and case.quarantined for case in attempt.cases)
        self._report(attempt.report._replace(quarantined=True) if is_excused else attempt.report)

    def finish(self) -> None:
        """No test runs any more, so the held attempts were the last."""
        while self._held:
            self.report(self._held.pop(next(iter(self._held))))
        # On another device, or with more devices, a skipped file may have had tests after all.
        collected = set(map(file_of, self._collection.known)) if self._skipped_files else ()
        for name, attempt in self._skipped_files.items():
            if not any(f"{file}/".startswith(f"{name}/") for file in collected):
                self.settle(attempt)
        self._skipped_files.clear()

    def _notes_on_splitting(self, file: str) -> tuple[str, ...]:
        advice = "If its tests build on each other, add --dist loadfile"
        if file in self._collection.cut_files:
            return (f"{file} was split between parts. {advice}, or drop --split-files.",)
        if any(queue.was_split(file) for queue in self._router.queues.values()):
            return (f"{file} was split among workers. {advice}.",)
        return ()
