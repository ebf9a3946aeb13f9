"""Tracks a job's steps and attempts, and makes its Result from them."""

from collections.abc import Collection

from msgspec import Struct, field
from msgspec.structs import replace

from ci_toolkit.model.job import Job
from ci_toolkit.model.memory import Figure
from ci_toolkit.model.result import Case, Counts, Result, Status, StepResult, Verdict
from ci_toolkit.runner.log import stage_log
from ci_toolkit.runner.probe_report import ProbeReport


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
    memory: Figure | None = None
    #: The attempts that went wrong while they shared a device, and so say nothing.
    discounted: list[int] = []

    def discount_attempt(self) -> None:
        self.discounted.append(self.attempt)
        self.begin_attempt(self.attempt + 1)
        self.report = ProbeReport()

    def begin_attempt(self, number: int) -> None:
        """The tests of the attempt before stay with its last step."""
        if self.steps:
            self.steps[-1] = replace(self.steps[-1], cases=tuple(self.report.cases))
        self.attempt = number

    def result(self, verdict: Verdict, device_pools: Collection[str] = ()) -> Result:
        job, (status, cause, reason) = self.job, verdict
        last = [step for step in self.steps if step.attempt == self.steps[-1].attempt]
        held = (slot for step in last if step.pool in device_pools for slot in step.slots)
        if status is Status.PASSED and self.attempt > 1 + len(self.discounted):
            earlier = self.steps[-len(last) - 1].reason
            status, reason = Status.FLAKY, f"passed on attempt {self.attempt}, after: {earlier}"
        if status.at_fault and last and len(job.steps) > 1 and last[-1].status is status:
            reason = f"{last[-1].name}: {reason}"
        result = Result(
            id=job.id,
            file=job.file,
            suite=job.suite,
            backend=job.backend,
            status=status,
            reason=reason,
            cause=cause,
            exit_code=last[-1].exit_code if last else None,
            est_time=job.est_time,
            start_s=last[0].start_s if last else None,
            duration_s=round(sum((step.duration_s for step in last), 0.0), 3),
            wait_s=round(sum((step.wait_s for step in self.steps), 0.0), 3),
            devices=tuple(dict.fromkeys(held)),
            attempts=last[-1].attempt if last else 0,
            log=last[-1].log if last else None,
            rerun=job.rerun,
            counts=Counts.of(self.report.cases),
            steps=tuple(self.steps),
            cases=self._cases(),
            unrun=tuple(self.report.unrun),
            notes=(*job.notes, *self.notes),
            narrowed=job.narrowed,
            artifacts=tuple(self.artifacts),
            memory=self.memory,
            failing_step=last[-1].name if last and last[-1].status.at_fault else None,
            stage_logs={step.stage: stage_log(step.log, step.stage) for step in last if step.stage},
            **self.report.fields,
        )
        return job.hooks.complete(result) if job.hooks else result

    def _cases(self) -> tuple[Case, ...]:
        counted = (step for step in self.steps if step.attempt not in self.discounted)
        failed_before = {case.test for step in counted for case in step.cases if case.failing}
        return tuple(
            replace(case, flaky=True)
            if case.status == "passed" and case.test in failed_before
            else case
            for case in self.report.cases
        )
