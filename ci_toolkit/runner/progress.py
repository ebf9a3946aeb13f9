"""One job's way through its steps and attempts, and the Result that it adds up to."""

from collections.abc import Collection

from msgspec import Struct, field

from ci_toolkit.model.job import Job
from ci_toolkit.model.result import Counts, Result, Status, StepResult
from ci_toolkit.runner.log import stage_log
from ci_toolkit.runner.probe_report import ProbeReport


class Progress(Struct):
    job: Job
    rank: int
    attempt: int = 1
    #: When its next step became ready.
    ready_at: float = 0.0
    steps: list[StepResult] = []
    report: ProbeReport = field(default_factory=ProbeReport)

    def result(self, status: Status, reason: str, device_pools: Collection[str] = ()) -> Result:
        job, cell = self.job, self.job.cell
        last = [step for step in self.steps if step.attempt == self.steps[-1].attempt]
        held = (slot for step in last if step.pool in device_pools for slot in step.slots)
        if status is Status.PASSED and self.attempt > 1:
            earlier = self.steps[-len(last) - 1].reason
            status, reason = Status.FLAKY, f"passed on attempt {self.attempt}, after: {earlier}"
        if status.at_fault and last and len(job.steps) > 1 and last[-1].status is status:
            reason = f"{last[-1].name}: {reason}"
        folder_stays = last and cell and (cell.keep or not status.succeeded)
        return Result(
            id=job.id,
            file=job.file,
            suite=job.suite,
            backend=job.backend,
            status=status,
            reason=reason,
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
            cases=tuple(self.report.cases),
            remote_id=self.report.remote_id,
            attachments=tuple(self.report.attachments),
            failing_step=last[-1].name if last and last[-1].status.at_fault else None,
            example=cell.example if cell else None,
            arch=cell.arch if cell else None,
            mode=cell.mode if cell else None,
            stage_logs={step.stage: stage_log(step.log, step.stage) for step in last if step.stage},
            build_folder=cell.build_folder if cell and folder_stays else None,
        )
