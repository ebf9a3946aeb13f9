"""The trials of suspect devices in a run of one-step jobs. `rules/bad_devices.py` decides them."""

from collections.abc import Callable, Mapping

from msgspec.structs import replace

from ci_toolkit.devices.vendors import models_of
from ci_toolkit.model.coordination import JobControl
from ci_toolkit.model.events import Notice
from ci_toolkit.model.job import Job, OnFailure, Pool
from ci_toolkit.model.result import Result, Status, StepResult
from ci_toolkit.rules.bad_devices import BadDevices, Trial
from ci_toolkit.rules.retry import AttemptEnd
from ci_toolkit.runner.packing.packer import alone


class JobTrials:
    def __init__(self, pools: Mapping[str, Pool], control: JobControl) -> None:
        self._control = control
        self._devices = {
            name: BadDevices[Job](name, models_of(pool), pool.aligned)
            for name, pool in pools.items()
            if pool.backend and len(pool.devices) > 1
        }
        #: The pool of each job that is a trial's run.
        self._runs: dict[str, str] = {}

    def __contains__(self, id: str) -> bool:
        return id in self._runs

    def note_step(self, job: Job, step: StepResult, end: Callable[[], AttemptEnd]) -> None:
        if not (devices := self._devices.get(step.pool)) or job.id in self or not job.file:
            return
        if step.status.at_fault:
            devices.note_failure(step.slots, job, job.file, end(), step.duration_s)
        elif step.status is Status.PASSED:
            devices.note_pass(step.slots)
        self._begin(step.pool, stops=job.on_failure is not OnFailure.CONTINUE)

    def is_on_trial(self, step: StepResult) -> bool:
        trial = step.pool in self._devices and self._devices[step.pool].trial
        return bool(trial and trial.suspect == step.slots)

    def was_bad(self, step: StepResult) -> bool:
        return step.pool in self._devices and self._devices[step.pool].is_bad(step.slots)

    def run_ended(self, result: Result) -> None:
        devices = self._devices[pool := self._runs[result.id]]
        trial, status = devices.trial, result.status
        assert trial
        failed = status in (Status.FAILED, Status.TIMEOUT)
        if devices.note_outcome(status is Status.PASSED if failed or status.succeeded else None):
            return self._run(pool, trial)
        self._control.reserve(pool, ())
        if is_bad := devices.is_bad(trial.suspect):
            self._control.set_aside(pool, trial.suspect)
        if is_bad or not self._control.halted:
            self._control.emit(Notice(devices.finding(trial, trial.subject.id), warning=is_bad))
        return self._begin(pool, stops=trial.subject.on_failure is not OnFailure.CONTINUE)

    def _begin(self, pool: str, stops: bool) -> None:
        if not self._control.halted and (trial := self._devices[pool].begin_trial(stops)):
            self._run(pool, trial)

    def _run(self, pool: str, trial: Trial[Job]) -> None:
        job = alone(trial.subject) if trial.subject.steps[0].packing else trial.subject
        step = replace(job.steps[0], only=trial.place, avoids=(), seats=1, warm=None)
        id = f"{job.id} (trial on {self._devices[pool].label(trial.place)})"
        id += "'" * sum(other.startswith(id) for other in self._runs)
        self._runs[id] = pool
        self._control.reserve(pool, {*trial.suspect, *trial.place})
        own = {"retry": None, "on_failure": OnFailure.CONTINUE, "narrowed": True, "group": None}
        self._control.add(replace(job, id=id, steps=(step,), **own))
