"""Turns what a worker reports into attempts, and into the steps and logs of its files."""

import re

from msgspec.structs import replace

from ci_toolkit.inside.workers import messages
from ci_toolkit.lanes.commands import junit_id
from ci_toolkit.model import events
from ci_toolkit.model.coordination import JobControl
from ci_toolkit.model.result import LONGEST_MESSAGE, Cause, Status, Verdict, device_label
from ci_toolkit.model.test_ids import file_of, without_copy
from ci_toolkit.rules import quarantine
from ci_toolkit.rules.retry import AttemptEnd, Shortage, first_match
from ci_toolkit.rules.verdict import verdict_of
from ci_toolkit.runner.probe_report import case_in, failure_texts
from ci_toolkit.workers.attempt import COLD_START, Report, RunningTest, TestAttempt, new_case
from ci_toolkit.workers.collection import items_of
from ci_toolkit.workers.exits import as_crash, repeats_fault, with_stack
from ci_toolkit.workers.file_results import FileResults, FileRun
from ci_toolkit.workers.memory import DeviceMemory
from ci_toolkit.workers.outcome import LaneOutcome
from ci_toolkit.workers.settings import Spread
from ci_toolkit.workers.state import BEFORE_TESTS, Phase, WorkerState
from ci_toolkit.workers.tracker import TestTracker

_OUTPUT_REPORTED = 4000
#: A fork does not free what its parent has imported, which for torch would take over a second.
#: nanobind, which JAX and Triton use, reports that as a leak.
_FROZEN_OBJECTS = re.compile(
    rb"(?m)^(nanobind: (leaked|this is likely)| - (leaked|\.\.\. skipped)|See https://nanobind).*\n?"
)


class AttemptRecorder:
    def __init__(
        self,
        spread: Spread,
        control: JobControl,
        files: FileResults,
        tests: TestTracker,
        memory: DeviceMemory,
        outcome: LaneOutcome,
    ) -> None:
        self._spread, self._control = spread, control
        self._files, self._tests, self._memory, self._outcome = files, tests, memory, outcome
        #: The file that each worker is in.
        self._runs: dict[WorkerState, FileRun] = {}

    def enter_file(self, worker: WorkerState, file: str) -> None:
        if worker not in self._runs or self._runs[worker].file != file:
            self.leave_file(worker)
            self._runs[worker] = self._files.begin_run(file, worker, worker.kind.attempt)

    def leave_file(self, worker: WorkerState, ending: Verdict | None = None) -> None:
        """`ending` is how the worker's process ended in that file, if it did."""
        self._control.flush(worker.id)
        if run := self._runs.pop(worker, None):
            self._files.end_run(run, ending)

    def on_output(self, worker: WorkerState, data: bytes) -> None:
        """Takes what pytest did not capture. At a worker's start, a controller says the same."""
        if worker.phase is Phase.EXITING and not (data := _FROZEN_OBJECTS.sub(b"", data)):
            return
        worker.add_output(data)
        if run := self._runs.get(worker):
            run.log.write(data)
        is_news = worker.phase not in BEFORE_TESTS and not worker.is_dying
        if self._spread.placement.is_single:  # Only a stack that a report will show is held back.
            is_news = not (worker.is_dying and (worker.phase is Phase.TESTING or worker.importing))
        if is_news or self._spread.planned.steps[0].interactive:
            self._control.emit(events.Output(self._spread.planned, data))
        elif worker.phase is Phase.TESTING:
            worker.running.held_back += data

    def on_case(self, worker: WorkerState, message: messages.CaseEnded) -> None:
        running, (case, failure) = worker.running, case_in(message, self._spread.mask)
        case = replace(self._spread.names.case(case), id=junit_id(case.id))
        if not (running.session_failed or message.late):
            (case,) = quarantine.marked([case], self._spread.quarantine)
        if worker.collected is not None and not message.late:
            running.cases.append(case)
            running.failures += [failure] if case.failing else []
            return
        test = worker.earlier_test if message.late else case.test
        attempt = TestAttempt(
            test, worker.kind, [case], messages.Reports(worker.name, message.data)
        )
        if not case.failing:
            worker.skipped += [] if message.late else [(case, message.data)]
        elif message.late:
            if not repeats_fault(worker, failure, self._spread.run.lane.restart_on):
                if not running.session_failed:
                    self._fail_session(worker, f"a teardown failed after {case.test}")
                self._fail_outside_a_test(worker, attempt)
        elif not self._memory.explains_failed_start(worker, [failure]):
            worker.failed.append(test)
            if test not in self._files:  # Every worker meets the same error in collection.
                self._fail_outside_a_test(worker, attempt)
        running.failure_text, running.session_failed = "", False

    def on_session_failure(self, worker: WorkerState, message: messages.SessionFailed) -> None:
        mask = self._spread.mask
        raised = failure_texts(message.raised, mask)
        if not repeats_fault(worker, raised, self._spread.run.lane.restart_on):
            self._fail_session(worker, mask.text(message.reason))

    def on_test_end(self, worker: WorkerState, message: messages.TestEnded) -> None:
        raised = failure_texts(message.raised, self._spread.mask)
        worker.running.ended, worker.running.raised = message, raised

    def end_test(self, worker: WorkerState) -> TestAttempt:
        running, ended = worker.running, worker.running.ended
        if running.held_back:  # The process has logged a stack, and has lived.
            self._control.emit(events.Output(self._spread.planned, bytes(running.held_back)))
        if (
            fault := first_match(self._spread.run.lane.restart_on, running.raised)
        ) or ended.faulted:
            worker.faulted = True
            what = repr(fault[0]) if fault else "it spoilt the device's context"
            self._control.emit(events.Notice(f"{worker.test}: {what}; going on in a fresh process"))
        asks = COLD_START if worker.needs_cold_start else ended.asks
        if asks and not running.session_failed:
            return self._end_for_another_worker(worker, asks)
        attempt = self._end(worker, messages.Reports(worker.name, ended.data))
        worker.has_passed |= attempt.has_passed
        is_xfail = all(case.status == "skipped" for case in attempt.cases)
        if ended.partly_skipped or (is_xfail and self._memory.may_explain(worker, running.raised)):
            return attempt._replace(is_incomplete=True)
        return attempt

    def crash_in_test(self, worker: WorkerState, verdict: Verdict, code: int | None) -> TestAttempt:
        test, running, mask = worker.test, worker.running, self._spread.mask
        seconds, failures = self._control.now() - worker.began, []
        text = message = with_stack(as_crash(verdict).reason, worker.printed, file_of(test))
        running.failure_text += f"\n{without_copy(test)}: {message}\n"
        if raised := running.last_raised:  # A conftest may have ended the process for this.
            texts = failure_texts(raised.raised, mask)
            message = f"{texts[0][: LONGEST_MESSAGE // 2]}\nAfter that, {message}"[:LONGEST_MESSAGE]
            text = f"{mask.text(raised.traceback)}After that, {text}"
            running.failure_text += mask.text(raised.traceback)
            failures = [] if verdict.status is Status.TIMEOUT else [texts]
        running.cases = [new_case(test, "failed", message, self._spread.quarantine, seconds)]
        ending = as_crash(verdict, f" during {without_copy(test)}")
        output = worker.printed_before_stack[-_OUTPUT_REPORTED:]
        if self._spread.placement.is_single:  # The output has been shown, but not how it ended.
            output = ""
            self._control.emit(events.Notice(ending.reason))
        report = messages.Failure(worker.name, test, text, output, seconds)
        return self._end(worker, report, AttemptEnd(ending, failures, worker.printed, code))

    def crash_in_import(self, worker: WorkerState, verdict: Verdict) -> None:
        file = self._spread.mask.id(self._spread.names.file(worker.importing))
        ending = as_crash(verdict, " while it imported this file")
        message = with_stack(ending.reason, worker.printed, file)
        worker.running.failure_text = f"{worker.printed}\n{file}: {message}\n"
        case = new_case(file, "error", message, self._spread.quarantine)
        report = messages.Failure(worker.name, file, message)
        self._fail_outside_a_test(worker, TestAttempt(file, worker.kind, [case], report), ending)

    def suspect_earlier_files(self, worker: WorkerState) -> None:
        """If the files before a failure were reused next time, the failure might not come."""
        tests, worker.before_failure = worker.tests[worker.before_failure :], len(worker.tests)
        self._control.emit(events.RanBeforeFailure(items_of(tests, self._spread.planned)))

    def _end(
        self, worker: WorkerState, report: Report, end: AttemptEnd | None = None
    ) -> TestAttempt:
        test, running, run = worker.test, worker.running, self._runs[worker]
        if not (cases := running.cases):
            message = "it ran nowhere: pytest gave it no outcome"
            cases = [new_case(test, "error", message, self._spread.quarantine)]
            report = messages.Failure(worker.name, test, message)
        log, shortage = "", None
        if running.failure_text:
            self._control.flush(worker.id)
            run.log.write(running.failure_text.encode(errors="replace"))
            log = worker.printed + self._spread.mask.text(running.failure_text)
        if any(case.failing for case in cases):
            label = device_label(run.started.step.pool, worker.devices) if worker.devices else ""
            cases = [replace(case, device=label) if case.failing else case for case in cases]
            end = end or AttemptEnd(verdict_of(cases), running.failures, log)
            worker.failed.append(test)
            if self._tests.could_pass_alone(worker):
                shortage = self._memory.shortage(worker, end)
        if running.ended.ran_out and self._memory.had_company(worker):
            shortage = Shortage.MEMORY
        self._memory.note_test(worker, shortage)
        if any(case.red for case in cases) and not (shortage and shortage.is_certain):
            self._files.add_replay(worker.tests)
            self.suspect_earlier_files(worker)
        run.cases += cases
        worker.running, is_final = RunningTest(), running.session_failed
        attempt = TestAttempt(
            test, worker.kind, cases, report, end, is_final, shortage, worker.devices
        )
        if shortage:
            return attempt._replace(fixtures=self._memory.heavy_fixtures(worker, test))
        return attempt

    def _end_for_another_worker(self, worker: WorkerState, question: str) -> TestAttempt:
        test, cases = worker.test, worker.running.cases
        if not cases:  # The test has not begun.
            worker.tests.pop()
            worker.test = worker.earlier_test
        worker.failed += [test] if any(case.failing for case in cases) else []
        moved = new_case(test, "skipped", "it is for another worker", self._spread.quarantine)
        self._runs[worker].cases.append(moved)
        worker.running, report = RunningTest(), messages.Reports(worker.name, b"")
        return TestAttempt(test, worker.kind, [moved], report, asks=question)

    def _fail_session(self, worker: WorkerState, reason: str) -> None:
        worker.running.session_failed = True
        self._outcome.fail(Verdict(Status.FAILED, Cause.EXCEPTION, reason))
        self.suspect_earlier_files(worker)

    def _fail_outside_a_test(
        self, worker: WorkerState, failure: TestAttempt, ending: Verdict | None = None
    ) -> None:
        run = self._runs.get(worker) or self._files.begin_run(file_of(failure.test), worker, 1)
        run.log.write(worker.running.failure_text.encode(errors="replace"))
        if self._tests.is_held(failure.test):  # The test's own outcome is still to come.
            self._tests.report(failure)
        else:
            self._tests.settle(failure)
        if worker not in self._runs:
            run.cases += failure.cases
            self._files.end_run(run, ending)
