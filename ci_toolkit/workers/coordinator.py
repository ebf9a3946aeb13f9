"""The state machine of a spread lane: which workers it has, and what each of them does next.

    QUEUED ──▶ STARTING ──▶ COLLECTING ──▶ IDLE ◀──▶ TESTING
       StepStarted      Begin       WantsTest │   RunTest, WantsTest
                                              ▼ Exit
                                           EXITING

The controller starts first, prepares each worker, and is told to finish when no worker is left. A
worker's process can end in any phase, and `_on_exit` says what that means. The coordinator starts
no process and reads no clock: it asks the engine for both.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec import convert
from msgspec.structs import replace

from ci_toolkit.inside.workers import messages
from ci_toolkit.lanes.commands import junit_id
from ci_toolkit.model import events
from ci_toolkit.model.coordination import JobControl
from ci_toolkit.model.errors import HostError, InputError
from ci_toolkit.model.result import (
    Cause,
    PytestSession,
    Reason,
    Result,
    Status,
    Verdict,
    device_label,
)
from ci_toolkit.model.test_ids import file_of, without_copy
from ci_toolkit.rules import quarantine
from ci_toolkit.rules.retry import AttemptEnd, Shortage, first_match
from ci_toolkit.rules.verdict import some_of, verdict_of
from ci_toolkit.runner.packing.sampler import STALE
from ci_toolkit.runner.probe_report import case_in, failure_texts
from ci_toolkit.workers import closing
from ci_toolkit.workers.collection import Selected, TestCollection, items_of
from ci_toolkit.workers.controller import Controller
from ci_toolkit.workers.crashes import as_crash, before_stack, with_stack
from ci_toolkit.workers.files import FileResults, FileRun
from ci_toolkit.workers.headcount import Headcount
from ci_toolkit.workers.outcome import LaneOutcome
from ci_toolkit.workers.pipes import PipeFolder, Pipes
from ci_toolkit.workers.room import Answer, Room
from ci_toolkit.workers.settings import Spread, Start
from ci_toolkit.workers.sharing import Sharing
from ci_toolkit.workers.tracker import Report, TestRun, TestTracker
from ci_toolkit.workers.trials import Trials
from ci_toolkit.workers.worker import (
    BEFORE_TESTS,
    WHOLE_POOL,
    Phase,
    Undecided,
    Worker,
    WorkerRequirements,
    Workers,
)

_ORDINARY = WorkerRequirements()
_RUNNING = (*BEFORE_TESTS, Phase.TESTING, Phase.EXITING)
#: The first import of a large library can take far longer than any one test.
_LEAST_IMPORT_LIMIT = 30
#: A plugin may ask for a crashed test to run again. This keeps that from going on for ever.
_MOST_CRASHES = 50
_OUTPUT_REPORTED = 4000
#: pytest's exit status for a session with no test, which a plugin may also set after tests.
_NO_TESTS = 5
_SET_TO_NO_TESTS = Verdict(
    Status.FAILED, Cause.EXIT_STATUS, "a conftest or a plugin set the exit status to 5"
)


class SpreadCoordinator:
    def __init__(self, spread: Spread) -> None:
        self._spread, self._lane = spread, spread.lane
        self._folder: PipeFolder | None = None
        self._numbers = itertools.count(1)
        self._workers = Workers()
        self._collection = TestCollection(spread)
        #: What the controller has said about pytest's options.
        self._options = messages.Ready()
        #: The file that each worker is in.
        self._runs: dict[Worker, FileRun] = {}
        #: A worker with the whole pool is still to start, even if no test waits for it.
        self._needs_whole_pool = False
        #: The files and folders that skipped themselves, with as many devices as any worker had.
        self._skipped: dict[str, TestRun] = {}
        #: The files that no new worker imports, as workers name them.
        self._crashing_imports: set[str] = set()
        #: How often each test has crashed, and the crashes on which the plugins have yet to decide.
        self._crash_counts: Counter[str] = Counter()
        self._undecided: dict[str, TestRun] = {}
        #: When the lane's time is up. Its clock starts with the first import of a test file.
        self._deadline: float | None = None
        #: Why no further test starts.
        self._stopped: Reason | None = None
        self._outcome = LaneOutcome(spread)
        #: Every worker has ended its session, and so has told the controller's plugins what it did.
        self._all_accounted_for = True
        self._notes: set[str] = set()
        #: What the workers have left in their artifact folders, by the last file of each.
        self._artifacts: dict[str, list[str]] = {}
        self._placement = placement = spread.placement
        self._room = Room(placement.pool.devices if placement.pool else (), spread.peaks)
        self._sharing = Sharing(placement, self._room)
        self._trials: Trials | None = None
        self.wrong_usage: InputError | None = None

    # The engine calls these.

    @property
    def session(self) -> PytestSession | None:
        if not self._options.facts:
            return None
        spread, session = self._spread, convert(self._options.facts, PytestSession)
        is_cut = spread.cuts and not spread.request.failed_tests
        return replace(
            session,
            selection=spread.mask.id(session.selection) + spread.selection,
            collected=tuple(map(without_copy, self._collection.known)) if is_cut else None,
            narrowed=spread.narrowed or self._collection.wanted is not None,
        )

    def begin(self, control: JobControl, out: Path, emit: events.Emit) -> None:
        spread, self._control, self._out, self._emit = self._spread, control, out, emit
        self._files = FileResults(spread, control, out, emit)
        self._tests = TestTracker(spread, self._collection, self._files, self._report, self._room)
        self._headcount = Headcount(
            self._placement, self._sharing.throttle, self._tests, self._workers
        )
        pool = self._placement.pool
        if pool and len(pool.devices) >= 2 * self._placement.width and not spread.is_replay:
            self._trials = Trials(pool, self._tests, control, emit)
        if self._placement.shares:
            control.watch_memory(self._room.on_reading)
        self._start_controller(Start.USUAL)

    def on_event(self, event: events.Event) -> None:
        controller = self._controller
        try:
            match event:
                case events.Output() | events.Stopping() if self.wrong_usage:
                    pass
                case events.Output(job, data) if job.id == controller.id:
                    controller.on_output(data)
                case events.Output(job, data):
                    self._on_output(self._workers[job.id], data)
                case events.StepStarted(job) if job.id == controller.id:
                    self._on_controller_start()
                case events.StepStarted(job):
                    worker = self._workers[job.id]
                    worker.started, worker.phase = event, Phase.STARTING
                    self._room.join(worker, event.slots if self._placement.pool else ())
                    self._introduce(worker)
                case events.JobEnded(result) if result.id == controller.id:
                    self._on_controller_exit(result)
                case events.JobEnded(result):
                    self._on_exit(worker := self._workers[result.id], result)
                    self._room.leave(worker, self._control.now())
                    self._balance()
                case events.Tick():
                    self._decide_failures()
                    self._check_limits()
                    self._balance()
                    controller.flush()
                    self._emit(event)
                case events.Notice() | events.Stopping():
                    self._emit(event)
        except HostError as fault:
            self._control.fail(fault)

    def finish(self) -> list[Result]:
        self._settle_skipped_files()
        stopped = self._control.halted or self._stopped or Reason(Cause.OTHER, "no worker was left")
        for test, megabytes in self._room.learnt.items() if self._placement.shares else ():
            self._files.note_peak(test, megabytes)
        # The artifacts of a worker that ran no test go with the first file.
        results = [
            replace(r, artifacts=(*self._artifacts.get(r.id, ()), *self._artifacts.pop("", ())))
            for r in self._files.results(stopped)
        ]
        for line in closing.lines(
            self._spread, self._room, self._sharing.throttle, self._tests, results
        ):
            self._emit(events.Notice(line))
        verdict = None if self.wrong_usage else self._outcome.failure
        verdict = verdict or self._outcome.without_failure(
            results, self._stopped, self._control.halted, self._why_empty()
        )
        if not verdict:
            return results
        lane_result = self._outcome.result(verdict)
        self._emit(events.JobEnded(lane_result))
        return [*results, lane_result]

    def close(self) -> None:
        for worker in self._workers.values():
            worker.pipes.close()
        if self._folder:
            self._controller.close(is_watched=False)
            self._folder.remove()

    def _why_empty(self) -> str:
        if self._collection.known and self._spread.request.failed_tests:
            return "none of the tests that failed is among those collected"
        if self._collection.known and self._spread.cuts:
            return "the selected tests are all in other parts"
        return self._controller.finished.why_empty if self._controller.finished else ""

    # The controller.

    def _start_controller(self, start: Start) -> None:
        folder = self._folder or PipeFolder(self._spread.pipes_under)
        self._controller = Controller(
            self._spread, self._control, folder.path, start, self._emit, self._on_controller_message
        )
        self._folder = folder

    def _on_controller_start(self) -> None:
        lane = self._lane
        setting_up = lane.setup_timeout if lane.container or lane.uv else 0
        self._controller.deadline = self._control.now() + lane.timeout + setting_up
        special = set(map(self._tests.requirements_of, self._spread.expected_files)) - {_ORDINARY}
        first = sorted(special, key=lambda kind: (not kind.exclusive, kind))
        for kind in [*first, *[_ORDINARY] * self._placement.workers]:
            self._start_worker(kind)

    def _on_controller_message(self, message: Any) -> None:
        match message:
            case messages.Ready(dist="each"):
                self._refuse(
                    InputError("--dist each would run every test more than once. Drop it.")
                )
            case messages.Ready():
                self._options = message
                if self._trials:
                    self._trials.only_for_hardware = message.maxfail > 0
                self._spread.rerun.learn(message.paths, message.seeds)
                if message.quiet:
                    self._emit(events.Quiet())
                self._tests.limit_workers(message.most_workers or self._placement.workers)
                waiting = self._workers.having(Phase.STARTING, Phase.QUEUED, kind=_ORDINARY)
                self._dismiss(waiting[self._tests.workers :])
                for worker in self._workers.having(Phase.STARTING):
                    self._introduce(worker)
            case messages.Configured(name):
                for worker in (
                    w for w in self._workers.having(Phase.STARTING) if w.pipes.name == name
                ):
                    worker.phase = Phase.COLLECTING
                    worker.pipes.send(messages.Begin())
            case messages.CrashHandled(test, runs_again):
                run = self._undecided.pop(test)
                if runs_again:
                    self._tests.run_again(test, run.kind)
                else:
                    self._settle_attempt(run)
                    self._files.report([file_of(test)])
                self._balance()
            case _:
                self._on_session_message(message)

    def _on_session_message(self, message: Any) -> None:
        """What the controller and the workers may both send."""
        hide = self._spread.mask.text
        match message:
            case messages.Note(text) if text not in self._notes:
                self._notes.add(text)
                self._emit(events.Notice(hide(text), warning=True))
            case messages.SessionStopped(reason):
                self._stop(Cause.OTHER_JOB_FAILED, hide(reason))
            case messages.WrongUsage(text):
                self._refuse(InputError(hide(text).strip()))
            case messages.FlagsKnown(flags):
                self._refuse(self._spread.flag_clash(flags))

    def _refuse(self, error: InputError) -> None:
        if not self.wrong_usage:
            self.wrong_usage = error
            self._control.fail(error)

    def _introduce(self, worker: Worker) -> None:
        if self._controller.ready and not (worker.is_node or self._control.halted):
            worker.is_node = True
            self._controller.send(messages.AddWorker(worker.pipes.name, self._tests.workers))

    def _report(self, report: Report) -> None:
        self._controller.report(report)

    def _finish_session(self) -> None:
        self._tests.report_held()
        self._settle_skipped_files()
        spread, collection, stopped = self._spread, self._collection, self._stopped
        is_whole = collection.first is not None and collection.selected == len(collection.known)
        complete = is_whole and self._all_accounted_for and not (stopped or spread.is_part)
        self._controller.finish(messages.Finish(complete, stopped.text if stopped else ""))

    def _on_controller_exit(self, result: Result) -> None:
        controller = self._controller
        controller.read()
        controller.close()
        controller.keep_files(self._out)
        if result.status is Status.CANCELLED or self._control.halted:
            return None
        may_start_again = controller.start is Start.USUAL and result.cause is not Cause.NOT_STARTED
        second = None if controller.ready else self._spread.processes.second_start()
        if second and may_start_again:
            how = "with a worker's device" if second is Start.WITH_A_DEVICE else "without conftests"
            self._emit(events.Notice(f"pytest did not start with no device, so it starts {how}"))
            self._dismiss(self._workers.having(Phase.STARTING, Phase.QUEUED))
            return self._start_controller(second)
        controller.show_held_output()
        verdict, finished = result.verdict, controller.finished
        if verdict.status is Status.TIMEOUT and verdict.cause is Cause.TIME_LIMIT:
            verdict = verdict._replace(reason=f"timed out after {self._lane.timeout:g} s")
        if not controller.is_finishing or not (finished or verdict.status.at_fault):
            what = "pytest's controller ended early" if controller.ready else "pytest did not start"
            status = verdict.status if verdict.status.at_fault else Status.FAILED
            failure = Verdict(
                status, verdict.cause or Cause.UNFINISHED, f"{what}: {verdict.reason}"
            )
            self._outcome.fail(failure, result.log)
            self._control.stop(Reason(Cause.OTHER_JOB_FAILED, what))
        elif result.exit_code == _NO_TESTS and self._collection.selected:
            self._outcome.fail(_SET_TO_NO_TESTS, result.log)
        elif verdict.status.at_fault:
            is_red = self._tests.red or self._stopped or self._outcome.failure
            if not (finished and is_red and result.exit_code in (1, 2)):
                why = finished and finished.why_red
                why = why or f"no test explains how pytest ended ({verdict.reason})"
                self._outcome.fail(verdict._replace(reason=why), result.log)
        return None

    # What a worker prints and sends.

    def _on_output(self, worker: Worker, data: bytes) -> None:
        """It is what pytest did not capture. At a worker's start, the controller says the same."""
        worker.add_output(data)
        if run := self._runs.get(worker):
            run.log.write(data)
        is_news = worker.phase not in BEFORE_TESTS and not worker.is_dying
        if is_news or self._spread.planned.steps[0].interactive:
            self._emit(events.Output(self._spread.planned, data))

    def _read_messages(self, worker: Worker) -> None:
        try:
            for message in worker.pipes.receive():
                self._on_message(worker, message)
        except HostError as fault:
            self._control.fail(fault)

    def _on_message(self, worker: Worker, message: Any) -> None:
        match message:
            case _ if worker.ran_short and worker.collected is None:
                pass  # What it has collected during a shortage does not count.
            case messages.CaseEnded():
                self._on_case(worker, message)
            case messages.WantsTest() if not (worker.expired or worker.exited):
                self._on_request(worker, message)
            case messages.FailureText(text):
                worker.failure_text += f"{text}\n"
            case messages.Importing(path):
                self._on_import(worker, path)
            case messages.SecretsSeen(values):
                if self._spread.mask.add(values):
                    self._controller.send_secrets()
            case messages.Collected():
                self._on_collected(worker, message)
            case messages.SessionFailed(reason, raised):
                if not self._comes_from_fault(worker, failure_texts(raised, self._spread.mask)):
                    self._fail_session(worker, self._spread.mask.text(reason))
            case messages.SessionEnded(status):
                worker.session_status = status
            case messages.TornDown():
                worker.limit = None
            case _:
                self._on_session_message(message)

    def _on_import(self, worker: Worker, path: str) -> None:
        worker.importing, now, limit = path, self._control.now(), self._lane.test_timeout
        if worker.phase is Phase.COLLECTING:
            self._deadline = self._deadline or now + self._lane.timeout
            limit = max(limit, _LEAST_IMPORT_LIMIT) if limit and path else None
            worker.begin(Phase.COLLECTING, now, limit)

    def _on_case(self, worker: Worker, message: messages.CaseEnded) -> None:
        case, failure = case_in(message, self._spread.mask)
        case = replace(self._spread.names.case(case), id=junit_id(case.id))
        if not (worker.session_failed or message.late):
            (case,) = quarantine.marked([case], self._spread.quarantine)
        if worker.collected is not None and not message.late:
            worker.cases.append(case)
            worker.failures += [failure] if case.failing else []
            return
        test = worker.earlier_test if message.late else case.test
        report = messages.Reports(worker.pipes.name, message.data)
        run = TestRun(test, worker.requirements, [case], report)
        if case.failing and not message.late and self._sharing.could_not_start(worker, [failure]):
            self._expire(worker, Reason(Cause.OTHER, "it ran short while it collected"))
            return
        if not case.failing:
            worker.skipped += [] if message.late else [(case, message.data)]
        elif message.late and not self._comes_from_fault(worker, failure):
            if not worker.session_failed:
                self._fail_session(worker, f"a teardown failed after {case.test}")
            self._fail_outside_a_test(worker, run)
        elif not message.late:
            worker.failed.append(test)
            if test not in self._files:  # Every worker meets the same error in collection.
                self._fail_outside_a_test(worker, run)
        worker.failure_text, worker.session_failed = "", False

    def _on_request(self, worker: Worker, message: messages.WantsTest) -> None:
        is_first = worker.phase is Phase.COLLECTING
        usage = messages.Usage(*message.usage) if message.usage else None
        tenant, now = self._room.tenants[worker], self._control.now()
        raised = failure_texts(message.raised, self._spread.mask)
        if usage and usage.free is not None:
            tenant.least_free = min(tenant.least_free, usage.free)
        elif self._sharing.awaits_reading(worker, raised) and not worker.undecided:
            # The next reading may have been taken before the failure, so it waits for two.
            worker.undecided = Undecided(message, tenant.readings + 2, now + STALE)
            worker.limit = None
            return
        worker.undecided, is_whole = None, False
        if message.asks and not worker.session_failed:
            self._pass_on(worker, message)
        elif not is_first:
            report = messages.Reports(worker.pipes.name, message.data)
            run = self._end_test(worker, report, ran_out=message.ran_out)
            has_passed = not run.end and any(case.status == "passed" for case in run.cases)
            worker.has_passed |= has_passed
            is_whole = has_passed and not run.shortage
            is_xfail = all(case.status == "skipped" for case in run.cases)
            is_incomplete = message.partly_skipped or (
                is_xfail and self._sharing.may_explain(worker, raised)
            )
            self._settle_attempt(run._replace(is_incomplete=is_incomplete))
        self._room.end_test(worker, usage, is_whole, now)
        fault = first_match(self._lane.restart_on, raised)
        if fault or message.faulted:
            worker.faulted = True
            what = repr(fault[0]) if fault else "it spoilt the device's context"
            self._emit(events.Notice(f"{worker.test}: {what}; going on in a fresh process"))
        worker.begin(Phase.IDLE, self._control.now())
        self._answer(worker)
        others_may_fit = self._placement.shares and self._workers.having(Phase.IDLE)
        if is_first or self._stopped or worker.phase is not Phase.TESTING or others_may_fit:
            self._balance()

    def _pass_on(self, worker: Worker, message: messages.WantsTest) -> None:
        """The test asks about the devices, so it is for a worker that has all of them."""
        test, report = worker.test, messages.Reports(worker.pipes.name, b"")
        if not worker.cases:  # It has not begun.
            worker.tests.pop()
            worker.test = worker.earlier_test
        worker.failed += [test] if any(case.failing for case in worker.cases) else []
        moved = self._tests.new_case(test, "skipped", "it is for another worker")
        self._runs[worker].cases.append(moved)
        worker.cases, worker.failures, worker.failure_text = [], [], ""
        run = TestRun(test, worker.requirements, [moved], report, asks=message.asks)
        self._tests.test_ended(run, self._control.now())

    def _decide_failures(self) -> None:
        for worker in self._workers.having(Phase.TESTING):
            if undecided := worker.undecided:
                has_reading = self._room.tenants[worker].readings >= undecided.readings
                if has_reading or self._control.now() >= undecided.at_the_latest:
                    self._on_message(worker, undecided.message)

    def _shortage(self, worker: Worker, end: AttemptEnd) -> Shortage | None:
        if worker.requirements.is_usual and self._tests.workers == 1:
            return None
        # The tests that run again alone follow each other, and an earlier one may have leaked.
        may_be_leak = worker.test in self._tests.shortages and worker.tests[0] != worker.test
        may_be_leak &= worker.test not in self._collection.groups
        return self._sharing.shortage(worker, end, may_be_leak)

    def _fail_session(self, worker: Worker, reason: str) -> None:
        worker.session_failed = True
        self._outcome.fail(Verdict(Status.FAILED, Cause.EXCEPTION, reason))
        self._suspect_earlier_files(worker)

    def _comes_from_fault(self, worker: Worker, texts: Sequence[str]) -> bool:
        """Whether a failure only repeats the device fault that a test has already answered for."""
        return worker.faulted and bool(first_match(self._lane.restart_on, texts))

    # The plan.

    def _on_collected(self, worker: Worker, message: messages.Collected) -> None:
        collection, kind = self._collection, worker.requirements
        collected = worker.collected = collection.positions(message)
        self._controller.send(messages.WorkerCollected(worker.pipes.name))
        if collection.first is None:
            # A report of coverage would lack the files that were reused.
            reuse = message.runs_tests and not (self._options.measures_coverage or worker.failed)
            selected = collection.begin(collected, message.ranks, reuse)
            # With --collect-only, pytest only lists the tests.
            if message.runs_tests or worker.failed:
                self._add_tests(worker, selected)
            if not message.runs_tests:
                self._stop(Cause.OTHER_JOB_FAILED, "pytest runs no test after this collection")
            self._needs_whole_pool = self._spread.widens
        elif message.runs_tests and collected is not collection.first:
            if not kind.whole_pool and (files := collection.newly_unstable(collected)):
                text = (
                    f"the tests of {some_of(sorted(files))} differ from one process to the next, "
                    "so only some workers can run them. Give their parameters fixed ids."
                )
                self._emit(events.Notice(text, warning=True))
            if kind.attempt == 1:
                all_ids = kind.whole_pool and self._tests.moves_tests
                self._add_tests(worker, collection.add(collected, all_ids))

    def _add_tests(self, worker: Worker, selected: Selected) -> None:
        collection = self._collection
        self._files.narrow(selected.narrowed)
        self._tests.add(selected, worker.requirements.whole_pool)
        left_out = len(collection.known) - collection.selected
        self._controller.send(messages.Planned(collection.selected, left_out))
        for case, data in () if self._spread.request.failed_tests else worker.skipped:
            report = messages.Reports(worker.pipes.name, data)
            self._skipped[case.test] = TestRun(case.test, worker.requirements, [case], report)

    def _settle_skipped_files(self) -> None:
        """On another device, or with more devices, such a file may have had tests after all."""
        collected = set(map(file_of, self._collection.known)) if self._skipped else ()
        for name, run in self._skipped.items():
            if not any(f"{file}/".startswith(f"{name}/") for file in collected):
                self._tests.settle(run)
        self._skipped.clear()

    # Tests begin and end.

    def _answer(self, worker: Worker) -> None:
        """Gives an idle worker a test, stops it, or leaves it waiting for a file to be split."""
        kind, collected, now = worker.requirements, worker.collected or {}, self._control.now()
        queue = self._tests.queue(kind)
        goes_on = not (self._stopped or self._control.halted or worker.faulted or worker.ran_short)
        goes_on = goes_on and not self._must_make_way(worker)
        test = queue.take(worker.id, collected, now) if goes_on else None
        if test and (answer := self._admit(worker, test)) is not Answer.START:
            queue.put_back(worker.id, test)
            self._end_run(worker)
            return self._stop_worker(worker) if answer is Answer.REPLACE else None
        if not test or worker not in self._runs or file_of(test) != self._runs[worker].file:
            self._end_run(worker)
        if test:
            if worker not in self._runs:
                self._runs[worker] = self._begin_run(worker, file_of(test), kind.attempt)
            worker.begin(Phase.TESTING, self._control.now(), self._lane.test_timeout)
            worker.earlier_test, worker.test = worker.test, test
            worker.tests.append(test)
            stays = test in self._tests.staying
            following = collected.get(queue.likely_next(worker.id) or "")
            worker.pipes.send(messages.RunTest(collected[test], following, stays))
            return None
        self._room.stop_waiting(worker)
        if goes_on and not self._workers.having(*BEFORE_TESTS, kind=kind):
            able = [
                w.collected or ()
                for w in self._workers.having(Phase.TESTING, Phase.IDLE, kind=kind)
            ]
            self._tests.not_collected(queue.remove_free(keep=able), kind)
        devices_are_wanted = any(w.requirements != kind for w in self._workers.having(Phase.QUEUED))
        if not goes_on or devices_are_wanted or not queue.has_tests():
            self._stop_worker(worker)
        return None

    def _admit(self, worker: Worker, test: str) -> Answer:
        if worker.tests and test in self._tests.need_fresh_process:
            return Answer.REPLACE
        return self._room.ask(worker, test, self._control.now())

    def _must_make_way(self, worker: Worker) -> bool:
        """Whether others need its devices or its memory. A group of tests is finished first."""
        kind, groups = worker.requirements, self._collection.groups
        is_wanted = bool(self._trials and not kind.only and self._trials.wants(worker.devices))
        if not (self._headcount.varies or is_wanted):
            return False
        following = self._tests.queue(kind).likely_next(worker.id) or ""
        if worker.test in groups and groups[worker.test] == groups.get(following):
            return False
        return is_wanted or self._headcount.has_too_many(kind) or self._room.is_in_the_way(worker)

    def _end_test(
        self, worker: Worker, report: Report, crash: AttemptEnd | None = None, ran_out: bool = False
    ) -> TestRun:
        cases, end, run = worker.cases, crash, self._runs[worker]
        if not cases:
            cases = [
                self._tests.new_case(
                    worker.test, "error", "it ran nowhere: pytest gave it no outcome"
                )
            ]
            report = messages.Failure(worker.pipes.name, worker.test, cases[0].message)
        if worker.devices and any(case.failing for case in cases):
            label = device_label(run.started.step.pool, worker.devices)
            cases = [replace(case, device=label) if case.failing else case for case in cases]
        log, shortage = "", None
        if worker.failure_text:
            self._control.flush(worker.id)
            run.log.write(worker.failure_text.encode(errors="replace"))
            log = worker.printed + self._spread.mask.text(worker.failure_text)
        run.cases += cases
        if any(case.failing for case in cases):
            end = crash or AttemptEnd(verdict_of(cases), worker.failures, log)
            worker.failed.append(worker.test)
            shortage = self._shortage(worker, end)
        if ran_out and self._sharing.had_company(worker):
            shortage = Shortage.MEMORY
        self._sharing.note_test(worker, shortage)
        if any(case.red for case in cases) and not (shortage and shortage.is_certain):
            self._files.add_replay(worker.tests)
            self._suspect_earlier_files(worker)
        ended = TestRun(
            worker.test, worker.requirements, cases, report, end, worker.session_failed, shortage
        )
        worker.cases, worker.failures = [], []
        worker.failure_text, worker.session_failed = "", False
        return ended._replace(devices=worker.devices)

    def _settle_attempt(self, run: TestRun) -> None:
        if self._trials and not self._stopped:
            self._trials.note(run)
        self._tests.test_ended(run, self._control.now())
        self._check_maxfail()

    def _check_maxfail(self) -> None:
        if 0 < (maxfail := self._options.maxfail) <= len(self._tests.red):
            self._stop(Cause.OTHER_JOB_FAILED, f"stopping after {maxfail} failures")

    def _suspect_earlier_files(self, worker: Worker) -> None:
        """If these were reused next time, the failure might not come."""
        tests, worker.before_failure = worker.tests[worker.before_failure :], len(worker.tests)
        self._emit(events.RanBeforeFailure(items_of(tests, self._spread.planned)))

    def _fail_outside_a_test(
        self, worker: Worker, failure: TestRun, ending: Verdict | None = None
    ) -> None:
        run = self._runs.get(worker) or self._begin_run(worker, file_of(failure.test), 1)
        run.log.write(worker.failure_text.encode(errors="replace"))
        if self._tests.is_held(failure.test):  # Its own outcome is still to come.
            self._tests.report(failure)
        else:
            self._tests.settle(failure)
        if worker not in self._runs:
            run.cases += failure.cases
            self._files.end_run(run, ending)

    def _begin_run(self, worker: Worker, file: str, attempt: int) -> FileRun:
        assert worker.started
        return self._files.begin_run(file, worker.started, attempt)

    def _end_run(self, worker: Worker, ending: Verdict | None = None) -> None:
        self._control.flush(worker.id)
        if run := self._runs.pop(worker, None):
            self._files.end_run(run, ending)

    # Workers start and stop.

    def _balance(self) -> None:
        """Answers the idle workers that can be answered, and starts or drops others."""
        controller = self._controller
        if self._control.halted or not controller.ready or controller.is_finishing:
            return
        self._tests.queue_due_retries(self._control.now())
        self._check_trial()
        self._headcount.allot(self._usable(), self._control.now())
        present = (worker.requirements for worker in self._workers.values())
        for kind in dict.fromkeys([*present, *self._tests.queues]):
            if self._collection.first is not None or self._stopped:
                self._resize(kind)
        for worker in self._workers.having(Phase.IDLE):
            self._answer(worker)
        if self._workers or self._undecided:
            return
        if self._trials and (self._stopped or not self._tests.pending_retries):
            self._trials.release()
        if self._needs_whole_pool and not self._stopped:
            self._start_worker(WHOLE_POOL)
        elif self._stopped or not self._tests.pending_retries:
            self._finish_session()

    def _check_trial(self) -> None:
        """A trial whose worker is gone, and has left no outcome, shows nothing."""
        if self._trials and (kind := self._trials.kind) and not self._stopped:
            has_worker = any(worker.requirements == kind for worker in self._workers.values())
            if not (has_worker or self._tests.queue(kind).has_tests()):
                self._trials.end_run(None)
                self._check_maxfail()

    def _resize(self, kind: WorkerRequirements) -> None:
        if not self._stopped and self._headcount.is_hopeless(kind, self._usable()):
            left = self._tests.queue(kind).remove_free()
            self._tests.give_up([] if kind.only else left, "no worker could be started for it")
        queued = self._workers.having(Phase.QUEUED, kind=kind)
        wanted = 0 if self._stopped else self._headcount.wanted(kind, self._control.now())
        self._dismiss(queued[wanted:])
        for _ in range(wanted - len(queued)):
            self._start_worker(kind)

    def _usable(self) -> int:
        return self._control.usable(self._spread.planned.steps[0].pool)

    def _start_worker(self, kind: WorkerRequirements) -> None:
        spread, number = self._spread, next(self._numbers)
        assert self._folder
        self._needs_whole_pool &= kind != WHOLE_POOL
        id, prefix = f"{spread.planned.id} worker {number}", self._folder.path / f"w{number}"
        width = min(self._usable(), self._placement.widths[-1]) if kind.whole_pool else kind.width
        worker = self._workers[id] = Worker(id, kind, Pipes(prefix))
        self._control.watch(worker.pipes.up, lambda: self._read_messages(worker))
        job = spread.processes.worker(id, kind, width, prefix, self._crashing_imports)
        self._control.add(job)

    def _stop_worker(self, worker: Worker) -> None:
        """The rest of its file goes to another worker only once its processes are gone."""
        # Its fixtures have yet to be torn down, and on a faulted device they may hang.
        limit = self._lane.test_timeout or (self._lane.exit_wait if worker.faulted else None)
        worker.begin(Phase.EXITING, self._control.now(), limit)
        worker.earlier_test = worker.test
        self._room.note_exit(worker)
        worker.excused = self._tests.red.isdisjoint(worker.failed)
        worker.pipes.send(messages.Exit(worker.excused))

    def _dismiss(self, workers: list[Worker]) -> None:
        """Drops workers whose sessions have not begun."""
        for worker in workers:
            if worker.phase is Phase.QUEUED:
                self._control.withdraw(worker.id)
                self._forget(worker)
            else:
                worker.dismissed, worker.phase = True, Phase.EXITING
                worker.pipes.send(messages.Exit())

    def _forget(self, worker: Worker) -> None:
        self._control.unwatch(worker.pipes.up)
        worker.pipes.close()
        del self._workers[worker.id]

    def _stop(self, cause: Cause, why: str) -> None:
        """Each worker ends its test, and starts no other."""
        self._stopped = self._stopped or Reason(cause, why)

    # Time limits.

    def _check_limits(self) -> None:
        for worker in self._workers.having(*_RUNNING):
            if worker.is_late(self._control.now()):
                self._read_messages(worker)  # It may have been in time, while we were held up.
        now = self._control.now()
        if self._deadline and now > self._deadline:
            self._time_out_lane()
        if (deadline := self._controller.deadline) and now > deadline:
            self._controller.deadline = None
            self._control.expire(self._controller.id)
        for worker in self._workers.values():
            if worker.is_late(now):
                why = f"timed out after {worker.limit:g} s"
                self._expire(worker, Reason(Cause.TIME_LIMIT, why))

    def _time_out_lane(self) -> Reason:
        reason = Reason(Cause.TIME_LIMIT, f"the lane timed out after {self._lane.timeout:g} s")
        self._deadline = None
        self._stop(*reason)
        for worker in self._workers.having(*_RUNNING):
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
        if worker.dismissed:
            return
        ended_early = worker.started and worker.collected is None and result.status.at_fault
        if (ended_early and self._sharing.could_not_start(worker, [])) or (
            worker.ran_short and worker.collected is None
        ):
            self._all_accounted_for = False
            self._controller.send(messages.WorkerDown(worker.pipes.name, "it ran out of memory"))
            if not (self._workers or self._stopped or self._control.halted):
                self._start_worker(worker.requirements)
            return
        if reason := worker.expired or (result.cause is Cause.TIME_LIMIT and self._time_out_lane()):
            verdict = Verdict(Status.TIMEOUT, reason.cause, "; ".join([reason.text, *result.notes]))
        else:
            verdict = result.verdict
        self._outcome.note_log(result.log)
        self._artifacts.setdefault(file_of(worker.test), []).extend(result.artifacts)
        if worker.is_node:
            has_ended = verdict.cause in (None, Cause.EXIT_STATUS, Cause.DESELECTED)
            self._all_accounted_for &= has_ended
            self._controller.send(
                messages.WorkerDown(worker.pipes.name, "" if has_ended else verdict.reason)
            )
        if result.status is Status.CANCELLED or self.wrong_usage:
            self._end_run(worker, result.verdict if result.status is Status.CANCELLED else None)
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
        message = with_stack(as_crash(verdict).reason, worker.printed, file_of(worker.test))
        seconds = self._control.now() - worker.began
        case = self._tests.new_case(worker.test, "failed", message, seconds)
        worker.cases = [case]
        worker.failure_text += f"\n{case.test}: {message}\n"
        ending = as_crash(verdict, f" during {without_copy(worker.test)}")
        output = before_stack(worker.output)[-_OUTPUT_REPORTED:]
        report = messages.Failure(worker.pipes.name, worker.test, message, output, seconds)
        run = self._end_test(
            worker, report, AttemptEnd(ending, (), worker.printed, result.exit_code)
        )
        self._crash_counts[run.test] += 1
        is_decided = self._stopped or run.shortage or run.kind.only
        may_run_again = verdict.status is not Status.TIMEOUT and not is_decided
        if (
            self._options.handles_crashes
            and may_run_again
            and self._crash_counts[run.test] < _MOST_CRASHES
        ):
            self._undecided[run.test] = run
            self._tests.hold(run)
            self._controller.send(report._replace(ask=True))
        else:
            self._settle_attempt(run)
        self._end_run(worker, ending if case.red else None)
        if verdict.status is Status.ERROR:
            self._outcome.fail(verdict, result.log)

    def _crashed_in_import(self, worker: Worker, verdict: Verdict) -> None:
        """The file is red, and no later worker imports it, so the crash cannot loop."""
        if worker.importing not in self._crashing_imports:
            self._crashing_imports.add(worker.importing)
            file = self._spread.mask.id(self._spread.names.file(worker.importing))
            ending = as_crash(verdict, " while it imported this file")
            message = with_stack(ending.reason, worker.printed, file)
            worker.failure_text = f"{worker.printed}\n{file}: {message}\n"
            case = self._tests.new_case(file, "error", message)
            report = messages.Failure(worker.pipes.name, file, message)
            self._fail_outside_a_test(
                worker, TestRun(file, worker.requirements, [case], report), ending
            )
        if not (self._stopped or self._control.halted):
            self._start_worker(worker.requirements)

    def _exited_without_tests(self, worker: Worker, verdict: Verdict, result: Result) -> None:
        self._headcount.note_failed_start(worker.requirements)
        if worker.failed and verdict.cause is Cause.EXIT_STATUS:
            return  # Its errors in collection are in their files' results.
        self._outcome.note_exit_without_tests(verdict, result.log)

    def _exited_when_told(self, worker: Worker, verdict: Verdict, result: Result) -> None:
        status = result.exit_code
        if worker.faulted and verdict.status is not Status.ERROR:
            # A spoilt context may crash or hang the exit. It does not set a session's status.
            if worker.session_status is None:
                has_died = verdict.cause in (Cause.CRASH, Cause.TIME_LIMIT, Cause.NO_EXIT)
                if has_died or self._comes_from_fault(worker, [worker.printed]):
                    return
            elif not (status := worker.session_status):
                return
        if status == _NO_TESTS and worker.has_passed:
            verdict = _SET_TO_NO_TESTS
        is_explained = worker.failed and not worker.excused and status == 1
        if verdict.cause is Cause.DESELECTED:
            self._outcome.note_deselected(verdict)
        elif not (verdict.status.green or is_explained):
            failure = verdict._replace(reason=f"after its last test: {verdict.reason}")
            self._outcome.fail(failure, result.log)
            self._suspect_earlier_files(worker)
