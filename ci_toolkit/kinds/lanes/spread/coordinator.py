"""The state machine of a spread lane: which workers it has, and what each of them does next.

    QUEUED ──▶ COLLECTING ──▶ IDLE ◀──▶ TESTING
        StepStarted    WantsTest │    RunTest, WantsTest
                                 ▼ RunTest with no test
                              EXITING

A worker's process can end in any phase, and `_on_exit` says what that means. The first worker to
collect gives the plan. No other process imports the tests, so none touches a device that it does
not hold. The coordinator starts no process and reads no clock: it asks the engine for both.
"""

import itertools
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from ci_toolkit.inside.probing import messages
from ci_toolkit.kinds.lanes.commands import junit_id
from ci_toolkit.kinds.lanes.spread.crashes import as_crash, with_stack
from ci_toolkit.kinds.lanes.spread.files import FileResults, FileRun
from ci_toolkit.kinds.lanes.spread.pipes import PipeFolder, Pipes
from ci_toolkit.kinds.lanes.spread.settings import Spread
from ci_toolkit.kinds.lanes.spread.tracker import TestTracker
from ci_toolkit.kinds.lanes.spread.worker import Phase, Worker, WorkerRequirements
from ci_toolkit.model import events
from ci_toolkit.model.coordination import JobControl
from ci_toolkit.model.errors import HostError
from ci_toolkit.model.item import Item
from ci_toolkit.model.result import Case, Cause, Reason, Result, Status, Verdict
from ci_toolkit.model.test_ids import COPY, file_of, without_copy
from ci_toolkit.plan import plan
from ci_toolkit.rules import quarantine
from ci_toolkit.rules.retry import AttemptEnd, first_match
from ci_toolkit.rules.verdict import NO_TEST, result_of, some_of, verdict_of
from ci_toolkit.runner.probe_report import case_in, failure_texts

_ORDINARY = WorkerRequirements()
_WHOLE_POOL = WorkerRequirements(whole_pool=True)
_RUNNING = (Phase.COLLECTING, Phase.TESTING, Phase.EXITING)
#: The first import of a large library can take far longer than any one test.
_LEAST_IMPORT_LIMIT = 30
_LOST_COVERAGE = "the coverage report lacks what a worker had measured before it died."


class SpreadCoordinator:
    def __init__(self, spread: Spread) -> None:
        self._spread, self._lane = spread, spread.lane
        self._folder: PipeFolder | None = None
        self._numbers = itertools.count(1)
        self._workers: dict[str, Worker] = {}
        #: The file that each worker is in.
        self._runs: dict[Worker, FileRun] = {}
        #: Workers that start at the end, even if no test waits for them.
        self._final_workers: list[WorkerRequirements] = []
        #: These workers are not replaced, so that a crash at start-up cannot loop.
        self._failed_starts: Counter[WorkerRequirements] = Counter()
        #: What the first worker collected, and pytest's options. Until then, no worker is dropped.
        self._collected: dict[str, int] | None = None
        self._options = messages.Collected([])
        #: The files and folders that skipped themselves, with as many devices as any worker had.
        self._skipped: list[Case] = []
        self._reused_files: set[str] = set()
        #: The files whose tests differ from one process to the next.
        self._unstable_files: set[str] = set()
        #: The files that no new worker imports, as workers name them.
        self._crashing_imports: set[str] = set()
        #: When the lane's time is up. Its clock starts with the first import of a test file.
        self._deadline: float | None = None
        #: Why no further test starts.
        self._stopped: Reason | None = None
        #: What went wrong outside any file, each with the log that shows it.
        self._session_failures: list[tuple[Verdict, str | None]] = []
        self._verdict_without_tests = NO_TEST
        self._last_log: str | None = None
        self._has_crashed = False
        #: What the workers have left in their artifact folders, by the last file of each.
        self._artifacts: dict[str, list[str]] = {}

    # The engine calls these.

    @property
    def junit_file(self) -> str | None:
        return self._options.junit_file

    def begin(self, control: JobControl, out: Path, emit: events.Emit) -> None:
        self._control, self._emit = control, emit
        self._files = FileResults(self._spread, control, out, emit)
        self._tests = TestTracker(self._spread, self._files)
        special = set(map(self._tests.requirements_of, self._spread.expected_files)) - {_ORDINARY}
        first = sorted(special, key=lambda kind: (not kind.exclusive, kind))
        for kind in [*first, *[_ORDINARY] * self._spread.workers]:
            self._start_worker(kind)

    def expects_more(self) -> bool:
        return bool(self._tests.pending_retries) and not self._stopped

    def on_event(self, event: events.Event) -> None:
        try:
            match event:
                case events.Output(job, data):
                    self._on_output(self._workers[job.id], data)
                case events.StepStarted(job):
                    worker = self._workers[job.id]
                    worker.started, worker.phase = event, Phase.COLLECTING
                case events.JobEnded(result):
                    self._on_exit(self._workers[result.id], result)
                    self._balance()
                case events.Tick():
                    self._check_limits()
                    self._balance()
                    self._emit(event)
                case events.Notice() | events.Stopping():
                    self._emit(event)
        except HostError as fault:
            self._control.fail(fault)

    def finish(self) -> list[Result]:
        for case in self._skipped:
            self._tests.settle(case.test, [case])
        if self._has_crashed and self._options.coverage:
            self._emit(events.Notice(_LOST_COVERAGE, warning=True))
        stopped = self._control.halted or self._stopped or Reason(Cause.OTHER, "no worker was left")
        # The artifacts of a worker that ran no test go with the first file.
        results = [
            replace(r, artifacts=(*self._artifacts.get(r.id, ()), *self._artifacts.pop("", ())))
            for r in self._files.results(stopped)
        ]
        if not (verdict := self._lane_verdict(results, stopped)):
            return results
        job, failures = self._spread.planned, self._session_failures
        log = failures[0][1] if failures else self._last_log
        others = dict.fromkeys(other.reason for other, _ in failures if other != verdict)
        notes = tuple(f"another worker: {reason}" for reason in others)
        lane_result = result_of(
            job,
            verdict,
            attempts=int(bool(log)),
            log=log,
            notes=notes,
            parent=job.id,
            narrowed=False,
        )
        self._emit(events.JobEnded(lane_result))
        return [*results, lane_result]

    def close(self) -> None:
        for worker in self._workers.values():
            worker.pipes.close()
        if self._folder:
            self._folder.remove()

    def _lane_verdict(self, results: list[Result], stopped: Reason) -> Verdict | None:
        """The lane has a result of its own only where its files cannot tell what happened."""
        if self._session_failures:
            return self._session_failures[0][0]
        if results:
            # If the lane was stopped early, tests that need several devices have not run.
            is_incomplete = self._stopped and all(result.status.green for result in results)
            return Verdict(Status.FAILED, *stopped) if is_incomplete else None
        if self._control.halted:
            return Verdict(Status.CANCELLED, stopped.cause, f"not run: {stopped.text}")
        if self._collected and self._spread.request.failed_tests:
            why = "none of the tests that failed is among those collected"
            return Verdict(Status.SKIPPED, Cause.DESELECTED, why)
        return self._verdict_without_tests

    # What a worker prints and sends.

    def _on_output(self, worker: Worker, data: bytes) -> None:
        worker.add_output(data)
        if run := self._runs.get(worker):
            run.log.write(data)
        elif self._spread.interactive:
            self._emit(events.Output(self._spread.planned, data))

    def _read_messages(self, worker: Worker) -> None:
        try:
            for message in worker.pipes.receive():
                self._on_message(worker, message)
        except HostError as fault:
            self._control.fail(fault)

    def _on_message(self, worker: Worker, message: messages.Message) -> None:
        match message:
            case messages.WantsTest(raised) if not (worker.expired or worker.exited):
                self._on_request(worker, raised)
            case messages.CaseEnded():
                self._on_case(worker, message)
            case messages.FailureText(text):
                worker.failure_text += f"{text}\n"
            case messages.Importing(path):
                self._on_import(worker, path)
            case messages.Collected():
                self._on_collected(worker, message)
            case messages.SessionStopped(reason):
                self._stop(Cause.OTHER_JOB_FAILED, self._spread.mask.text(reason))
            case messages.TornDown():
                worker.limit = None

    def _on_import(self, worker: Worker, path: str) -> None:
        worker.importing, now, limit = path, self._control.now(), self._lane.test_timeout
        if worker.phase is Phase.COLLECTING:
            self._deadline = self._deadline or now + self._lane.timeout
            limit = max(limit, _LEAST_IMPORT_LIMIT) if limit and path else None
            worker.begin(Phase.COLLECTING, now, limit)

    def _on_case(self, worker: Worker, message: messages.CaseEnded) -> None:
        case, failure = case_in(message, self._spread.mask)
        case = replace(self._spread.names.case(case), id=junit_id(case.id))
        (case,) = quarantine.marked([case], self._spread.quarantine)
        worker.saw_failure |= case.failing
        if worker.collected is not None and not message.late:
            worker.cases.append(case)
            worker.failures += [failure] if case.failing else []
            return
        if message.late:
            if not worker.faulted:
                self._fail_outside_a_test(worker, worker.earlier_test, case)
        elif not case.failing:
            worker.skipped.append(case)
        elif case.test not in self._files:  # Every worker meets the same error in collection.
            self._fail_outside_a_test(worker, case.test, case)
        worker.failure_text = ""

    def _on_request(self, worker: Worker, raised: messages.Exceptions) -> None:
        is_first = worker.phase is Phase.COLLECTING
        if not is_first:
            self._end_test(worker)
        if fault := first_match(self._lane.restart_on, failure_texts(raised, self._spread.mask)):
            worker.faulted = True
            self._emit(events.Notice(f"{worker.test}: {fault[0]!r}; going on in a fresh process"))
        worker.begin(Phase.IDLE, self._control.now())
        self._answer(worker)
        if is_first or self._stopped or worker.phase is not Phase.TESTING:
            self._balance()

    # The plan.

    def _on_collected(self, worker: Worker, message: messages.Collected) -> None:
        collected = worker.collected = self._positions(message.tests)
        if self._collected is None:
            self._collected, self._options = collected, message._replace(tests=[])
            self._make_plan(worker, collected)
        elif worker.requirements.reports or not message.runs_tests:
            return
        elif worker.requirements.whole_pool:
            # With more devices, a file may have more tests, or may no longer skip itself.
            self._skipped = [] if self._spread.request.failed_tests else worker.skipped
            left_out = self._unstable_files | self._reused_files
            selected = (t for file in self._planned(collected, reuse=False) for t in file.tests)
            new = [t for t in selected if t not in self._files and file_of(t) not in left_out]
            self._tests.add(self._spread.items(new), whole_pool=True)
        elif collected == self._collected:
            worker.collected = self._collected  # This saves memory where there are many workers.
        else:
            self._warn_of_unstable_ids(collected.keys() ^ self._collected.keys())

    def _positions(self, names: list[str]) -> dict[str, int]:
        positions: dict[str, int] = {}
        copies: Counter[str] = Counter()
        for position, name in enumerate(names):
            test = self._spread.names.test(self._spread.mask.text(name))
            if test in positions:
                copies[test] += 1
                test = f"{test}{COPY}{copies[test]}"
            positions[sys.intern(test)] = position
        return positions

    def _planned(self, tests: Iterable[str], reuse: bool) -> list[Item]:
        """The files that `plan` keeps, in pytest's order."""
        items, request = self._spread.items(tests), self._spread.request
        planned = plan(items, request if reuse else replace(request, decide=None))
        by_id = {item.id: item for item in planned.items}
        return [by_id[item.id] for item in items if item.id in by_id]

    def _make_plan(self, worker: Worker, collected: dict[str, int]) -> None:
        options = self._options
        # A report of coverage would lack the files that were reused.
        reuse = options.runs_tests and not (options.coverage or worker.saw_failure)
        files = self._planned(collected, reuse)
        self._reused_files = {file.id for file in files if file.skip}
        self._files.narrow(map(file_of, collected.keys() - {t for f in files for t in f.tests}))
        # With --collect-only, pytest only lists the tests.
        if options.runs_tests or worker.saw_failure:
            self._tests.add(files)
            self._skipped = [] if self._spread.request.failed_tests else worker.skipped
        if not options.runs_tests:
            self._stop(Cause.OTHER_JOB_FAILED, "pytest runs no test after an error in collection")
            return
        self._final_workers += [_WHOLE_POOL] if self._spread.widens else []
        self._final_workers += [WorkerRequirements(reports=True)] if options.coverage else []
        counts = [len(file.tests) for file in files if not file.skip]
        self._emit(events.Notice(f"collected {sum(counts)} test(s) in {len(counts)} file(s)"))

    def _warn_of_unstable_ids(self, tests: Iterable[str]) -> None:
        crashing = set(map(self._spread.names.file, self._crashing_imports))
        if files := set(map(file_of, tests)) - self._unstable_files - crashing:
            self._unstable_files |= files
            text = (
                f"the tests of {some_of(sorted(files))} differ from one process to the next, so "
                "only some workers can run them. Give their parameters fixed ids."
            )
            self._emit(events.Notice(text, warning=True))

    # Tests begin and end.

    def _answer(self, worker: Worker) -> None:
        """Gives an idle worker a test, stops it, or leaves it waiting for a file to be split."""
        kind, collected, now = worker.requirements, worker.collected or {}, self._control.now()
        queue = self._tests.queue(kind)
        goes_on = not (self._stopped or self._control.halted or worker.faulted)
        test = queue.take(worker.id, collected, now) if goes_on else None
        if not test or worker not in self._runs or file_of(test) != self._runs[worker].file:
            self._end_run(worker)
        if test:
            if worker not in self._runs:
                self._runs[worker] = self._begin_run(worker, file_of(test), kind.attempt)
            worker.begin(Phase.TESTING, self._control.now(), self._lane.test_timeout)
            worker.earlier_test, worker.test = worker.test, test
            following = collected.get(queue.likely_next(worker.id) or "")
            worker.pipes.send(messages.RunTest(collected[test], following))
            return
        if goes_on and not self._having(Phase.COLLECTING, kind=kind):
            able = [w.collected or () for w in self._having(Phase.TESTING, Phase.IDLE, kind=kind)]
            self._tests.give_up(queue.remove_free(keep=able), "a fresh process did not collect it")
        devices_are_wanted = any(w.requirements != kind for w in self._having(Phase.QUEUED))
        if not goes_on or devices_are_wanted or not queue.has_tests():
            self._stop_worker(worker)

    def _end_test(self, worker: Worker, crash: AttemptEnd | None = None) -> None:
        no_outcome = "it ran nowhere: pytest gave it no outcome"
        cases = worker.cases or [self._tests.new_case(worker.test, "error", no_outcome)]
        run, log = self._runs[worker], ""
        if worker.failure_text:
            self._control.flush(worker.id)
            run.log.write(worker.failure_text.encode(errors="replace"))
            log = worker.printed + self._spread.mask.text(worker.failure_text)
        run.cases += cases
        end = crash or AttemptEnd(verdict_of(cases), worker.failures, log)
        self._tests.test_ended(worker.test, worker.requirements, cases, end, self._control.now())
        worker.cases, worker.failures, worker.failure_text = [], [], ""
        if 0 < (maxfail := self._options.maxfail) <= self._tests.failures:
            self._stop(Cause.OTHER_JOB_FAILED, f"stopped after {maxfail} failure(s)")

    def _fail_outside_a_test(
        self, worker: Worker, test: str, case: Case, ending: Verdict | None = None
    ) -> None:
        run = self._runs.get(worker) or self._begin_run(worker, file_of(test), 1)
        run.log.write(worker.failure_text.encode(errors="replace"))
        self._tests.settle(test, [case])
        if worker not in self._runs:
            run.cases.append(case)
            self._files.end_run(run, ending)

    def _begin_run(self, worker: Worker, file: str, attempt: int) -> FileRun:
        assert worker.started
        return self._files.begin_run(file, worker.started, attempt)

    def _end_run(self, worker: Worker, ending: Verdict | None = None) -> None:
        self._control.flush(worker.id)
        if run := self._runs.pop(worker, None):
            self._files.end_run(run, ending)

    # Workers start and stop.

    def _having(self, *phases: Phase, kind: WorkerRequirements | None = None) -> list[Worker]:
        workers = self._workers.values()
        return [w for w in workers if w.phase in phases and kind in (None, w.requirements)]

    def _balance(self) -> None:
        """Answers the idle workers that can be answered, and starts or drops others."""
        if self._control.halted:
            return
        self._tests.queue_due_retries(self._control.now())
        present = (worker.requirements for worker in self._workers.values())
        for kind in dict.fromkeys([*present, *self._tests.queues]):
            if not kind.reports and (self._collected is not None or self._stopped):
                self._resize(kind)
        for worker in self._having(Phase.IDLE):
            self._answer(worker)
        final = self._final_workers = [
            kind for kind in self._final_workers if kind.reports or not self._stopped
        ]
        if final and not self._workers and not (final[0].reports and self.expects_more()):
            self._start_worker(final.pop(0))

    def _resize(self, kind: WorkerRequirements) -> None:
        queue, queued = self._tests.queue(kind), self._having(Phase.QUEUED, kind=kind)
        free = len(self._having(Phase.COLLECTING, Phase.IDLE, kind=kind))
        busy = len(self._having(Phase.TESTING, kind=kind))
        capacity = queue.workers - self._failed_starts[kind]
        if capacity <= 0 and not free + busy and not self._stopped:
            self._tests.give_up(queue.remove_free(), "no worker could be started for it")
        wanted = min(queue.demand(self._control.now()), capacity - busy) - free
        if kind == _WHOLE_POOL:  # Even with no test to run, this worker may collect new ones.
            wanted = max(wanted, len(queued))
        wanted = 0 if self._stopped else max(wanted, 0)
        for worker in queued[wanted:]:
            self._control.withdraw(worker.id)
            self._forget(worker)
        # In the scheduler's queue, a worker that needs the whole host would hold up the others.
        if wanted > len(queued) and not (kind.alone and self._others_have_work(kind)):
            self._final_workers = [final for final in self._final_workers if final != kind]
            for _ in range(wanted - len(queued)):
                self._start_worker(kind)

    def _others_have_work(self, kind: WorkerRequirements) -> bool:
        queues = (queue for other, queue in self._tests.queues.items() if not other.alone)
        others = (worker.requirements != kind for worker in self._workers.values())
        return any(others) or any(queue.has_tests() for queue in queues)

    def _start_worker(self, kind: WorkerRequirements) -> None:
        spread, number = self._spread, next(self._numbers)
        self._folder = self._folder or PipeFolder(spread.pipes_under)
        id, prefix = f"{spread.planned.id} worker {number}", self._folder.path / f"w{number}"
        width = self._control.usable(spread.planned.steps[0].pool) if kind.whole_pool else None
        worker = self._workers[id] = Worker(id, kind, Pipes(prefix))
        self._control.watch(worker.pipes.up, lambda: self._read_messages(worker))
        self._control.add(spread.worker_job(id, kind, width, prefix, self._crashing_imports))

    def _stop_worker(self, worker: Worker) -> None:
        """The rest of its file goes to another worker only once its processes are gone."""
        # Its fixtures have yet to be torn down, and on a faulted device they may hang.
        limit = self._lane.test_timeout or (self._lane.exit_wait if worker.faulted else None)
        worker.begin(Phase.EXITING, self._control.now(), limit)
        worker.earlier_test = worker.test
        worker.pipes.send(messages.RunTest())

    def _forget(self, worker: Worker) -> None:
        self._control.unwatch(worker.pipes.up)
        worker.pipes.close()
        del self._workers[worker.id]

    def _stop(self, cause: Cause, why: str) -> None:
        """Each worker ends its test, and starts no other."""
        self._stopped = self._stopped or Reason(cause, why)

    # Time limits.

    def _check_limits(self) -> None:
        for worker in self._having(*_RUNNING):
            if worker.is_late(self._control.now()):
                self._read_messages(worker)  # It may have been in time, while we were held up.
        now = self._control.now()
        if self._deadline and now > self._deadline:
            self._time_out_lane()
        for worker in self._workers.values():
            if worker.is_late(now):
                why = f"timed out after {worker.limit:g} s"
                self._expire(worker, Reason(Cause.TIME_LIMIT, why))

    def _time_out_lane(self) -> Reason:
        reason = Reason(Cause.TIME_LIMIT, f"the lane timed out after {self._lane.timeout:g} s")
        self._deadline, self._final_workers = None, []
        self._stop(*reason)
        for worker in self._having(*_RUNNING):
            self._expire(worker, reason)
        return reason

    def _expire(self, worker: Worker, reason: Reason) -> None:
        if not worker.expired:
            worker.expired = reason
            self._control.expire(worker.id)

    # A worker's process ends.

    def _on_exit(self, worker: Worker, result: Result) -> None:
        worker.exited = True
        self._read_messages(worker)
        self._forget(worker)
        if reason := worker.expired or (result.cause is Cause.TIME_LIMIT and self._time_out_lane()):
            verdict = Verdict(Status.TIMEOUT, *reason)
        else:
            verdict = result.verdict
        self._last_log = result.log or self._last_log
        self._artifacts.setdefault(file_of(worker.test), []).extend(result.artifacts)
        if result.status is Status.CANCELLED:
            self._end_run(worker, result.verdict)
        elif worker.phase is Phase.TESTING:
            self._crashed_in_test(worker, verdict, result)
        elif worker.phase is Phase.EXITING:
            self._exited_when_told(worker, verdict, result)
        elif worker.importing:
            self._crashed_in_import(worker, verdict)
        else:
            self._exited_without_tests(worker, verdict, result)
        self._tests.queue(worker.requirements).release(worker.id, self._control.now())

    def _crashed_in_test(self, worker: Worker, verdict: Verdict, result: Result) -> None:
        self._has_crashed = True
        message = with_stack(as_crash(verdict).reason, worker.printed, file_of(worker.test))
        seconds = self._control.now() - worker.began
        case = self._tests.new_case(worker.test, "failed", message, seconds)
        worker.cases = [case]
        worker.failure_text += f"\n{case.test}: {message}\n"
        ending = as_crash(verdict, f" during {without_copy(worker.test)}")
        self._end_test(worker, AttemptEnd(ending, (), worker.printed, result.exit_code))
        self._end_run(worker, ending if case.red else None)
        if verdict.status is Status.ERROR:
            self._session_failures.append((verdict, result.log))

    def _crashed_in_import(self, worker: Worker, verdict: Verdict) -> None:
        """The file is red, and no later worker imports it, so the crash cannot loop."""
        if worker.importing not in self._crashing_imports:
            self._crashing_imports.add(worker.importing)
            file = self._spread.mask.text(self._spread.names.file(worker.importing))
            ending = as_crash(verdict, " while it imported this file")
            message = with_stack(ending.reason, worker.printed, file)
            worker.failure_text = f"{worker.printed}\n{file}: {message}\n"
            case = self._tests.new_case(file, "error", message)
            self._fail_outside_a_test(worker, file, case, ending)
        if not (self._stopped or self._control.halted):
            self._start_worker(worker.requirements)

    def _exited_without_tests(self, worker: Worker, verdict: Verdict, result: Result) -> None:
        self._failed_starts[worker.requirements] += 1
        if worker.saw_failure and verdict.cause is Cause.EXIT_STATUS:
            return  # Its errors in collection are in their files' results.
        if verdict.status.green:  # pytest only listed the tests, as with --collect-only.
            verdict = self._verdict_without_tests
        if verdict == NO_TEST and not self._session_failures:
            self._emit(events.Excerpt(worker.id, bytes(worker.output)))
        self._session_failures.append((verdict, result.log))

    def _exited_when_told(self, worker: Worker, verdict: Verdict, result: Result) -> None:
        if worker.faulted and verdict.status is not Status.ERROR:
            return
        reports = worker.requirements.reports
        if verdict.cause is Cause.DESELECTED:
            self._verdict_without_tests = verdict
        elif not verdict.status.green and not (worker.saw_failure and result.exit_code == 1):
            when = "in the coverage report" if reports else "after its last test"
            failure = verdict._replace(reason=f"{when}: {verdict.reason}")
            self._session_failures.append((failure, result.log))
        if worker.output.strip() and not self._spread.interactive:
            title = "coverage" if reports else f"the end of {worker.id}"
            self._emit(events.Excerpt(title, bytes(worker.output).lstrip(b"\n")))
