"""Ends the workers that are past a limit, and says what the end of a worker means."""

from ci_toolkit.kinds.lanes.spread.crew import Crew
from ci_toolkit.kinds.lanes.spread.files import COPY, file_of
from ci_toolkit.kinds.lanes.spread.ledger import Ledger
from ci_toolkit.kinds.lanes.spread.outcomes import with_stack
from ci_toolkit.kinds.lanes.spread.settings import Spread
from ci_toolkit.kinds.lanes.spread.worker import Phase, Worker
from ci_toolkit.model.coordination import JobControl
from ci_toolkit.model.events import Emit, Excerpt
from ci_toolkit.model.result import Cause, Reason, Result, Status, Verdict


class Endings:
    def __init__(
        self, spread: Spread, control: JobControl, ledger: Ledger, crew: Crew, emit: Emit
    ) -> None:
        self._spread, self._control, self._ledger, self._crew = spread, control, ledger, crew
        self._emit = emit
        #: When the lane's time is up. Its clock starts with the first import of a test file.
        self.deadline: float | None = None
        #: What went wrong outside any file, and the log that shows it.
        self.troubles: list[tuple[Verdict, str | None]] = []
        #: The lane's verdict if it has no file, and a log that shows why.
        self.if_no_test = Verdict(Status.EMPTY, Cause.NO_TESTS, "it ran no test")
        self.last_log: str | None = None
        self.deaths = 0
        #: What the workers have left in their artifact folders, by the last file of each.
        self.artifacts: dict[str, tuple[str, ...]] = {}

    def check_limits(self) -> None:
        now = self._control.now()
        if self.deadline and now > self.deadline:
            self._time_is_up()
        for worker in self._crew.workers.values():
            if worker.is_late(now):
                self._expire(
                    worker, Reason(Cause.TIME_LIMIT, f"timed out after {worker.limit:g} s")
                )

    def take_in(self, worker: Worker, result: Result) -> None:
        verdict = Verdict(result.status, result.cause, result.reason)
        if reason := worker.expired or (result.cause is Cause.TIME_LIMIT and self._time_is_up()):
            verdict = Verdict(Status.TIMEOUT, *reason)
        self.last_log = result.log or self.last_log
        self.artifacts[file_of(worker.test)] = (
            self.artifacts.get(file_of(worker.test), ()) + result.artifacts
        )
        if result.status is Status.CANCELLED:
            if worker.visit:
                worker.visit.ending = Verdict(result.status, result.cause, result.reason)
        elif worker.phase is Phase.TESTING:
            self._died_in_test(worker, verdict, result.log)
        elif worker.phase is Phase.LEAVING:
            self._left(worker, verdict, result)
        elif worker.importing:
            self._died_in_import(worker, verdict)
        else:
            self._could_not_start(worker, verdict, result.log)
        self._crew.leave_file(worker)
        self._ledger.queue(worker.needs).release(worker.id, self._control.now())

    def own_result(self, verdict: Verdict, log: str | None) -> Result:
        job = self._spread.planned
        others = dict.fromkeys(other.reason for other, _ in self.troubles if other != verdict)
        return Result(
            id=job.id,
            suite=job.suite,
            backend=job.backend,
            status=verdict.status,
            cause=verdict.cause,
            reason=verdict.reason,
            est_time=job.est_time,
            attempts=int(bool(log)),
            log=log,
            rerun=job.rerun,
            notes=tuple(f"another worker: {reason}" for reason in others),
            parent=job.id,
        )

    def _time_is_up(self) -> Reason:
        reason = Reason(
            Cause.TIME_LIMIT, f"the lane timed out after {self._spread.lane.timeout:g} s"
        )
        self.deadline, self._crew.owed = None, []
        self._crew.stop(reason)
        for worker in self._crew.having(Phase.COLLECTING, Phase.TESTING, Phase.LEAVING):
            self._expire(worker, reason)
        return reason

    def _expire(self, worker: Worker, reason: Reason) -> None:
        if not worker.expired:
            worker.expired = reason
            self._control.expire(worker.id)

    def _died_in_test(self, worker: Worker, verdict: Verdict, log: str | None) -> None:
        assert worker.visit
        self.deaths += 1
        message = with_stack(_death(verdict).reason, bytes(worker.output), file_of(worker.test))
        case = self._ledger.new_case(
            worker.test, "failed", message, self._control.now() - worker.began
        )
        worker.cases, worker.failures = [case], []
        worker.details += f"\n{case.test}: {message}\n"
        if case.red:
            worker.visit.ending = _death(verdict, f" during {worker.test.partition(COPY)[0]}")
        self._crew.end_test(worker)
        if verdict.status is Status.ERROR:
            self.troubles.append((verdict, log))

    def _died_in_import(self, worker: Worker, verdict: Verdict) -> None:
        """The file is red, and no later worker imports it, so the crash cannot loop."""
        crew, file = self._crew, self._spread.mask.text(self._spread.names.file(worker.importing))
        if worker.importing not in crew.crashing_imports:
            crew.crashing_imports.add(worker.importing)
            ending = _death(verdict, " while it imported this file")
            message = with_stack(ending.reason, bytes(worker.output), file)
            worker.details = f"{worker.output.decode(errors='replace')}\n{file}: {message}\n"
            self._ledger.record_apart(
                worker, file, self._ledger.new_case(file, "error", message), ending
            )
        if not (crew.stopped or self._control.halted):
            crew.hire(worker.needs)

    def _could_not_start(self, worker: Worker, verdict: Verdict, log: str | None) -> None:
        self._crew.failed_starts[worker.needs] += 1
        if worker.saw_failure and verdict.cause is Cause.EXIT_STATUS:
            return  # Its errors in collection are in their files' results.
        if verdict.status.green:  # pytest only listed the tests of a part.
            verdict = self.if_no_test
        if verdict.status is Status.EMPTY and not self.troubles:  # As after --collect-only.
            self._emit(Excerpt(worker.id, bytes(worker.output)))
        self.troubles.append((verdict, log))

    def _left(self, worker: Worker, verdict: Verdict, result: Result) -> None:
        """Handles a worker that exited by itself.

        Its own report has no tests, so the judge calls a clean exit `empty`.
        """
        if worker.poisoned and verdict.status is not Status.ERROR:
            return
        failed_as_expected = worker.saw_failure and result.exit_code == 1
        if verdict.cause is Cause.DESELECTED:
            self.if_no_test = verdict
        elif verdict.cause is not Cause.NO_TESTS and not failed_as_expected:
            when = "in the coverage report" if worker.needs.reports else "after its last test"
            self.troubles.append((verdict._replace(reason=f"{when}: {verdict.reason}"), result.log))
        if worker.output.strip() and not self._spread.interactive:
            title = "coverage" if worker.needs.reports else f"the end of {worker.id}"
            self._emit(Excerpt(title, bytes(worker.output).lstrip(b"\n")))


def _death(verdict: Verdict, when: str = "") -> Verdict:
    """A process that ends in the middle of a test has failed, whatever its exit status."""
    if verdict.status is Status.TIMEOUT:
        return verdict._replace(reason=verdict.reason + when)
    killed = verdict.cause in (Cause.CRASH, Cause.OUT_OF_MEMORY)
    cause = verdict.cause if killed else Cause.UNFINISHED
    return Verdict(Status.FAILED, cause, f"pytest ended{when}: {verdict.reason}")
