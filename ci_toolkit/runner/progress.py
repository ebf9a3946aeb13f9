"""Tracks a job's steps and attempts, and makes its Result from them."""

from collections.abc import Collection

from msgspec import Struct, field
from msgspec.structs import replace

from ci_toolkit.model.job import Job
from ci_toolkit.model.memory import MemoryProfile
from ci_toolkit.model.result import Reason, Result, Status, StepResult, Verdict, device_label
from ci_toolkit.rules.retry import after_retry, no_retry_note
from ci_toolkit.rules.verdict import result_of
from ci_toolkit.runner.attempt import Attempt
from ci_toolkit.runner.judge import nothing_else_went_wrong, unrun_text
from ci_toolkit.runner.log import stage_log
from ci_toolkit.runner.probe_report import ProbeReport

_WITHOUT_PROBE = (
    "pytest is not installed for the Python that starts it, so it ran without the probe, and "
    "without being split or narrowed. Its results come from JUnit. Install pytest there."
)


class JobProgress(Struct):
    job: Job
    rank: int
    attempt: int = 1
    #: When its next step became ready.
    ready_at: float = 0.0
    steps: list[StepResult] = []
    notes: list[str] = []
    artifacts: list[str] = []
    #: The report of the last step that ran tests.
    report: ProbeReport = field(default_factory=ProbeReport)
    memory: MemoryProfile | None = None
    #: The attempts that went wrong while they shared a device, and so say nothing.
    discounted: list[int] = []
    #: The attempts that failed on a bad device, and so use up no retry.
    excused: int = 0

    @property
    def uncounted(self) -> int:
        return len(self.discounted) + self.excused

    def add_step(
        self, attempt: Attempt, step: StepResult, figure: MemoryProfile | None, on_devices: bool
    ) -> None:
        self.memory = figure or self.memory
        self.steps.append(step)
        self.artifacts += attempt.artifacts
        if attempt.step.probed:
            self.report = attempt.report
            if on_devices and not step.status.succeeded:
                label, cases = device_label(step.pool, step.slots), self.report.cases
                cases[:] = [replace(one, device=label) if one.failing else one for one in cases]

    def warnings(self, result: Result) -> list[str]:
        unrun = [unrun_text(result.unrun)] if result.unrun and result.status.green else []
        return [*unrun, *self.report.warnings, *[_WITHOUT_PROBE] * self.report.junit]

    def verdict_when_stopped(self, why: Reason) -> Verdict:
        last = self.steps[-1] if self.steps else None
        if last and last.status.at_fault and last.attempt not in self.discounted:
            note = no_retry_note(why.text, last.attempt)
            return Verdict(last.status, last.cause, f"{last.reason}; {note}")
        return Verdict(Status.CANCELLED, why.cause, f"not run: {why.text}")

    def discount_attempt(self) -> None:
        self.discounted.append(self.attempt)
        self.begin_attempt(self.attempt + 1)
        self.report = ProbeReport()

    def begin_attempt(self, number: int) -> None:
        """The tests of the attempt before stay with its last step."""
        if self.steps:
            self.steps[-1] = replace(self.steps[-1], cases=tuple(self.report.cases))
        self.attempt = number

    def _has_run_all(self, steps: list[StepResult]) -> bool:
        """pytest blames the last test for a wide fixture's teardown, so no test explains that."""
        report, code = self.report, steps[-1].exit_code if steps else None
        if code is None or not report.sessions or report.teardown_failed or report.junit:
            return False
        is_explained = any(case.failing for case in report.cases) == bool(code)
        return nothing_else_went_wrong(code, report) and is_explained and not report.unrun

    def result(self, verdict: Verdict, device_pools: Collection[str] = ()) -> Result:
        job = self.job
        last = [step for step in self.steps if step.attempt == self.steps[-1].attempt]
        earlier = [s for s in self.steps[: -len(last)] if s.attempt not in self.discounted]
        cases = after_retry((case for step in earlier for case in step.cases), self.report.cases)
        if earlier and verdict.status.green:
            failure = earlier[-1].verdict
            if verdict.status is Status.SKIPPED or any(case.red for case in cases):
                reason = f"{failure.reason}; attempt {self.attempt} skipped what had failed"
                verdict = failure._replace(reason=reason)
            elif verdict.status is Status.PASSED:
                reason = f"passed on attempt {self.attempt}, after: {failure.reason}"
                verdict = Verdict(Status.FLAKY, None, reason)
        failing = last[-1] if last and last[-1].status.at_fault else None
        if failing and len(job.steps) > 1 and failing.status is verdict.status:
            verdict = verdict._replace(reason=f"{failing.name}: {verdict.reason}")
        lock = self.report.lock if verdict.status is Status.TIMEOUT else ""
        waited = [f"it was waiting for the lock {lock}; delete that if nothing holds it"]
        held = (slot for step in last if step.pool in device_pools for slot in step.slots)
        result = result_of(
            job,
            verdict,
            self.steps,
            last,
            cases,
            exit_code=last[-1].exit_code if last else None,
            devices=tuple(dict.fromkeys(held)),
            log=last[-1].log if last else None,
            unrun=tuple(self.report.unrun),
            notes=(*job.notes, *self.notes, *(waited if lock else ())),
            artifacts=tuple(self.artifacts),
            memory=self.memory,
            complete=not job.file and self._has_run_all(last),
            failing_step=failing.name if failing else None,
            stage_logs={step.stage: stage_log(step.log, step.stage) for step in last if step.stage},
            **self.report.fields,
        )
        return job.hooks.complete(result)
