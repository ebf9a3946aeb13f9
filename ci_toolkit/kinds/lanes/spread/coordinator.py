"""Runs a spread lane. It gets the engine's events and the workers' messages, and routes them."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec import convert
from msgspec.structs import replace

from ci_toolkit.kinds.lanes.commands import junit_id
from ci_toolkit.kinds.lanes.spread.collection import Facts, TestPlan
from ci_toolkit.kinds.lanes.spread.crew import Crew
from ci_toolkit.kinds.lanes.spread.endings import Endings
from ci_toolkit.kinds.lanes.spread.files import Files
from ci_toolkit.kinds.lanes.spread.ledger import Ledger
from ci_toolkit.kinds.lanes.spread.settings import Spread
from ci_toolkit.kinds.lanes.spread.worker import Phase, Worker
from ci_toolkit.model import events
from ci_toolkit.model.coordination import JobControl
from ci_toolkit.model.errors import HostError
from ci_toolkit.model.result import Case, Cause, Reason, Result, Status, Verdict
from ci_toolkit.runner.probe_report import case_in, failure_texts

#: The first import of a large library can take far longer than any one test.
_LEAST_IMPORT_LIMIT = 30
_LOST_COVERAGE = "the coverage report lacks what a worker had measured before it died."


class SpreadCoordinator:
    def __init__(self, spread: Spread) -> None:
        self._spread, self._lane = spread, spread.lane
        self._begun = False

    @property
    def junit_file(self) -> str | None:
        return self._plan.facts.junit_file if self._begun else None

    def begin(self, control: JobControl, out: Path, emit: events.Emit) -> None:
        spread, self._control, self._emit = self._spread, control, emit
        self._files = Files(spread, control, out, emit)
        self._ledger = Ledger(spread, self._files)
        self._crew = Crew(spread, control, self._files, self._ledger, self._listen)
        self._plan = TestPlan(spread, self._files, self._ledger, self._crew, emit)
        self._endings = Endings(spread, control, self._ledger, self._crew, emit)
        self._begun = True
        self._crew.hire_first()

    def expects_more(self) -> bool:
        return self._crew.expects_more()

    def hear(self, event: events.Event) -> None:
        workers = self._crew.workers
        try:
            match event:
                case events.Output(job, data):
                    self._output(workers[job.id], data)
                case events.StepStarted(job):
                    workers[job.id].started, workers[job.id].phase = event, Phase.COLLECTING
                case events.JobEnded(result):
                    self._ended(workers[result.id], result)
                case events.Tick():
                    self._tick()
                    self._emit(event)
                case events.Notice() | events.Stopping():
                    self._emit(event)
        except HostError as fault:
            self._control.fail(fault)

    def finish(self) -> list[Result]:
        endings, halted = self._endings, self._control.halted
        for case in self._plan.skipped:
            self._ledger.settle(case.test, [case])
        if endings.deaths and self._plan.facts.coverage:
            self._emit(events.Notice(_LOST_COVERAGE, warning=True))
        stopped = halted or self._crew.stopped or Reason(Cause.OTHER, "no worker was left")
        results = self._files.results(stopped)
        for number, result in enumerate(results):
            # Those of a worker that ran no test go with the first file.
            kept = (*endings.artifacts.get(result.id, ()), *endings.artifacts.pop("", ()))
            results[number] = replace(result, artifacts=kept)
        if endings.troubles:
            own = endings.own_result(*endings.troubles[0])
        elif self._crew.stopped and results and all(result.status.green for result in results):
            # The time limit or a plugin has stopped it, before the whole pool had its turn.
            own = endings.own_result(Verdict(Status.FAILED, *stopped), endings.last_log)
        elif results:
            return results
        else:
            own = endings.own_result(self._without_tests(), endings.last_log)
        self._emit(events.JobEnded(own))
        return [*results, own]

    def close(self) -> None:
        if self._begun:
            self._crew.close()

    def _without_tests(self) -> Verdict:
        if halted := self._control.halted:
            return Verdict(Status.CANCELLED, halted.cause, f"not run: {halted.text}")
        if self._plan.collected and self._spread.only:
            why = "none of the tests that failed is among those collected"
            return Verdict(Status.SKIPPED, Cause.DESELECTED, why)
        return self._endings.if_no_test

    def _tick(self) -> None:
        for worker in self._crew.having(Phase.COLLECTING, Phase.TESTING, Phase.LEAVING):
            if worker.is_late(self._control.now()):
                self._listen(worker)  # It may have been in time, while we were held up.
        self._endings.check_limits()
        self._crew.balance()

    def _ended(self, worker: Worker, result: Result) -> None:
        worker.gone = True
        self._listen(worker)
        self._crew.forget(worker)
        self._endings.take_in(worker, result)
        self._crew.balance()

    def _output(self, worker: Worker, data: bytes) -> None:
        worker.keep(data)
        if worker.visit:
            worker.visit.log.write(data)
        elif self._spread.interactive:
            self._emit(events.Output(self._spread.planned, data))

    def _listen(self, worker: Worker) -> None:
        try:
            for message in worker.pipes.messages():
                self._take_in(worker, *message)
        except HostError as fault:
            self._control.fail(fault)

    def _take_in(self, worker: Worker, kind: str, *fields: Any) -> None:
        match kind:
            case "next" if not (worker.expired or worker.gone):
                self._asked(worker, *fields)
            case "case" if worker.collected is not None:
                worker.cases.append(self._case(worker, fields))
            case "case" | "late":
                self._outside_a_test(worker, self._case(worker, fields), late=kind == "late")
            case "details":
                worker.details += f"{fields[0]}\n"
            case "collecting":
                self._importing(worker, *fields)
            case "collected":
                self._plan.take_in(worker, convert(fields[0], Facts), fields[1])
            case "stop":
                self._crew.stop(Reason(Cause.OTHER_JOB_FAILED, self._spread.mask.text(fields[0])))
            case "torn-down":
                worker.limit = None

    def _case(self, worker: Worker, fields: Sequence[Any]) -> Case:
        case, failure = case_in(fields, self._spread.mask)
        case = self._ledger.marked(replace(self._spread.names.case(case), id=junit_id(case.id)))
        if case.failing:
            worker.failures.append(failure)
            worker.saw_failure = True
        return case

    def _importing(self, worker: Worker, path: str) -> None:
        worker.importing, now, limit = path, self._control.now(), self._lane.test_timeout
        if worker.phase is Phase.COLLECTING:
            self._endings.deadline = self._endings.deadline or now + self._lane.timeout
            worker.begin(
                Phase.COLLECTING, now, max(limit, _LEAST_IMPORT_LIMIT) if limit and path else None
            )

    def _outside_a_test(self, worker: Worker, case: Case, late: bool) -> None:
        """From collection, or (`late`) from a fixture that was ended after its last test."""
        if late:
            if not worker.poisoned:
                self._ledger.record_apart(worker, worker.earlier_test, case)
        elif not case.failing:
            worker.skipped.append(case)
        elif case.test not in self._files:
            self._ledger.record_apart(worker, case.test, case)
        worker.details, worker.failures = "", []

    def _asked(self, worker: Worker, raised: list[tuple[list[str], str]]) -> None:
        first = worker.phase is Phase.COLLECTING
        if not first:
            self._crew.end_test(worker)
        texts = failure_texts(raised, self._spread.mask)
        found = (re.search(pattern, text) for text in texts for pattern in self._lane.restart_on)
        if fault := next(filter(None, found), None):
            worker.poisoned = True
            self._emit(events.Notice(f"{worker.test}: {fault[0]!r}; going on in a fresh process"))
        worker.begin(Phase.IDLE, self._control.now())
        self._crew.answer(worker)
        if first or self._crew.stopped or worker.phase is not Phase.TESTING:
            self._crew.balance()
