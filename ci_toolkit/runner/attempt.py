"""One try at one step: its environment, its log, and its result."""

import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ci_toolkit.devices import vendor_of
from ci_toolkit.inside import tracing
from ci_toolkit.inside.masking.mask import Mask
from ci_toolkit.inside.probing.record import SHARES_VARIABLE
from ci_toolkit.inside.probing.record import VARIABLE as PROBE_VARIABLE
from ci_toolkit.inside.probing.settings import SETTINGS_VARIABLE, ProbeSettings, settings_in
from ci_toolkit.model.caches import OFFER_VARIABLE
from ci_toolkit.model.errors import HostError
from ci_toolkit.model.events import Emit, Output
from ci_toolkit.model.job import (
    ARTIFACTS_VARIABLE,
    HELD_DEVICES_VARIABLE,
    Job,
    Pool,
    Step,
    WarmStart,
    Work,
)
from ci_toolkit.model.result import Cause, Reason, Status, StepResult, Verdict
from ci_toolkit.repo.paths import slug
from ci_toolkit.repo.reading import tail
from ci_toolkit.rules import quarantine
from ci_toolkit.rules.retry import TAIL_LINES, AttemptEnd
from ci_toolkit.runner.artifacts import ArtifactFolder
from ci_toolkit.runner.cache_variables import variables_of
from ci_toolkit.runner.exports import Exports
from ci_toolkit.runner.host.admission import StepLeases
from ci_toolkit.runner.host.supervisor import GRACE, Command, Ending
from ci_toolkit.runner.judge import judge
from ci_toolkit.runner.log import Log, stage_log
from ci_toolkit.runner.mask import mask_for
from ci_toolkit.runner.probe_report import ProbeReport, RootNames, add_junit, read_probe
from ci_toolkit.runner.scheduler import StepStart
from ci_toolkit.runner.temp_caches import TempCaches

#: A Unix socket's whole path must fit in about 100 bytes.
_LONGEST_TMP = 30
#: A helper gives its own work the usual grace, and must then still remove it.
HELPER_GRACE = GRACE + 1.7
POOL_VARIABLE = "CI_TOOLKIT_DEVICES"
_TIMED_OUT = 124
_NOT_STARTED = 127


class RunContext(Struct, dict=True):
    """What every attempt of a run shares."""

    work: Work
    root: Path
    out: Path
    env: Mapping[str, str]
    mask: Mask
    emit: Emit
    #: Told of a failure of the host, which ends the run.
    on_fault: Callable[[HostError], None]
    #: The variables that each set-up command has exported.
    exports: dict[str, dict[str, str]] = {}

    def exported_to(self, step: Step) -> dict[str, str]:
        return {k: v for name in step.imports for k, v in self.exports.get(name, {}).items()}

    def tracing(self, trace: str, own: Mapping[str, str]) -> dict[str, str]:
        """The variables for a step's `trace`, on top of its own."""
        python_path = own.get("PYTHONPATH", self.env.get("PYTHONPATH", ""))
        is_watched = trace or tracing.ORIGINS_VARIABLE in self.env
        return tracing.variables(trace, python_path) if is_watched else {}

    def for_parent(self, job: Job, step: Step, warm: WarmStart) -> dict[str, str]:
        """The variables that a warm parent needs on top of its own, before it imports anything."""
        added = self.exported_to(step)
        added |= self.tracing(warm.trace, dict(warm.env) | added)
        return added | self.caching(job, step, dict(warm.env) | added)

    @cached_property
    def scratch_parent(self) -> str:
        inherited = tempfile.gettempdir()
        return inherited if len(os.fsencode(inherited)) <= _LONGEST_TMP else "/tmp"

    @cached_property
    def temp_caches(self) -> TempCaches:
        return TempCaches(self.env)

    def temp_folder(self, step: Step) -> tuple[dict[str, str], str | None]:
        """The variables for a step's own temp folder, and that folder, if it is to have one."""
        if not step.private_tmp:
            return {}, None
        scratch = tempfile.mkdtemp(prefix="ci-", dir=self.scratch_parent)
        self.temp_caches.link_from(scratch)
        return {"TMPDIR": scratch, **self.temp_caches.variables}, scratch

    def caching(self, job: Job, step: Step, own: Mapping[str, str]) -> dict[str, str]:
        """The variables for a step's compile caches, given those that it has of its own."""
        if not self.work.caches:
            return {}
        offer = self.work.caches.offer(job, step)
        if step.workspace:  # Only its helper can ask the image for its variables.
            return {OFFER_VARIABLE: msgspec.json.encode(offer).decode()}
        return variables_of(offer, {**self.env, **own})


class Attempt:
    def __init__(
        self, start: StepStart, pool: Pool, number: int, times: tuple[float, float], run: RunContext
    ) -> None:
        self.start = start
        self.job, self.step = start.ready.job, start.ready.step
        self.number = number
        self.slots = tuple(device.id for device in start.devices)
        self.log = f"logs/{slug(self.job.id)}{f'.attempt{number}' if number > 1 else ''}.log"
        self.report = ProbeReport()
        self._pool = pool
        self._ready_at, self._started_at = times
        self._run = run
        # The steps of a run that was killed may still be ending, with their reports in this folder.
        self._probe_file = f"{run.out}/{self.log}.{os.getpid()}.probe"
        self._junit_file = f"{self._probe_file}.xml"
        self._remove_reports()
        self._exports = Exports(self._probe_file) if self.step.exports else None
        self.artifacts: list[str] = []
        self.host_mb = 0.0
        #: The run has used its kind of device already, so its probe need not start a driver to ask.
        self.is_proven = False
        self._folder = None if self.step.artifacts is None else ArtifactFolder(run.out, self.log)
        self._follow_ups = list(self.step.after_each)
        #: The follow-up that is running, and how the attempt stands so far.
        self._follow_up: Step | None = None
        self._outcome: tuple[Verdict, int | None] | None = None
        earlier = self.job.steps[: start.ready.position]
        # Each log, and whether an earlier step has begun it.
        logs = {self.log: bool(earlier)}
        if stage := self.step.stage:
            logs[stage_log(self.log, stage)] = any(step.stage == stage for step in earlier)
        paths = {run.out / name: begun for name, begun in logs.items()}
        self._log = Log(
            paths, run.mask, lambda data: run.emit(Output(self.job, data)), run.on_fault
        )
        self.output = self._log.write
        self._secrets_at_start = len(run.mask.values)

    def next_command(self, leases: StepLeases) -> Command:
        if self._outcome:
            return self._follow_up_command(leases, self._outcome[0].status)
        step, inherited = self.step, self._run.env
        if line := self.job.hooks.first_line(step):
            self._log.line(line)
        env = {"PYTHONUNBUFFERED": inherited.get("PYTHONUNBUFFERED", "1"), **leases.env}
        temp, scratch = self._run.temp_folder(step)
        env |= temp
        own = step.env | self._run.exported_to(step) | self._device_environment()
        own |= {} if step.helper else self._run.tracing(step.trace, own)
        env |= self.job.hooks.variables(step, own)
        own |= self._run.caching(self.job, step, own)
        if step.probed or step.helper:
            env[PROBE_VARIABLE] = self._probe_file
        if self.is_proven and SETTINGS_VARIABLE in own:
            own |= (settings_in(own) | ProbeSettings(proven=True)).variable()
        if self._folder:
            env[ARTIFACTS_VARIABLE] = self._folder.path
        if step.shares > 1:
            env[SHARES_VARIABLE] = self._shares(leases)
        argv = step.argv
        if self._exports:
            argv = tuple(self._exports.recording(argv, {**inherited, **env, **own}))
        return Command(
            argv=argv,
            cwd=step.cwd,
            env=env | own,
            timeout=step.timeout,
            grace=HELPER_GRACE if step.helper else GRACE,
            stacks=step.probed,
            scratch=scratch,
            unmasked=(self._probe_file, self._junit_file),
            interactive=step.interactive,
            artifacts=self._folder.path if self._folder else None,
            artifact_globs=() if step.helper else step.artifacts or (),
            secrets=self._run.mask.values,
            unwinds=not step.helper,
        )

    def process_ended(self, ending: Ending, stopped: Reason | None) -> None:
        """`stopped` is why the run ended the process, if it did."""
        if self._outcome is None:
            self._outcome, self.host_mb = self._judged(ending, stopped), ending.host_mb
        elif self._follow_up:
            own = (
                Verdict(Status.CANCELLED, *stopped)
                if stopped
                else judge(self._follow_up, ending, ProbeReport())
            )
            if own.status.at_fault:
                own = Verdict(
                    Status.FAILED,
                    Cause.AFTER_EACH,
                    f"after_each `{self._follow_up.shown}`: {own.reason}",
                )
            if not own.status.green and self._outcome[0].status.green:
                self._outcome = (own, ending.exit_code)
        if stopped or ending.survivors:
            self._follow_ups.clear()

    @property
    def has_follow_up(self) -> bool:
        return bool(self._follow_ups)

    def _follow_up_command(self, leases: StepLeases, status: Status) -> Command:
        """The next `after_each` command, which sees what the step saw and how it went."""
        step = self._follow_up = self._follow_ups.pop(0)
        self._log.line(f"after_each: {step.shown}")
        facts = {
            "CI_TEST_FILE": self.job.file,
            "CI_TEST_STATUS": status.value,
            ARTIFACTS_VARIABLE: self._folder.path if self._folder else "",
        }
        devices = {
            k: v for k, v in self._device_environment().items() if k != HELD_DEVICES_VARIABLE
        }
        env = leases.env | step.env | self._run.exported_to(step) | devices | facts
        env |= self._run.tracing(self.step.trace, env)
        argv = (*step.argv, *facts.values())
        return Command(argv=argv, cwd=step.cwd, env=env, timeout=step.timeout, unwinds=True)

    def _judged(self, ending: Ending, stopped: Reason | None) -> tuple[Verdict, int | None]:
        step = self.step
        if self._exports:
            exported = self._run.exports[step.exports] = self._exports.taken()
            self._run.mask.add(mask_for([exported], self._run.work.rules.secrets).values)
        if step.probed or step.helper:
            self._read_report()
        verdict = (
            Verdict(Status.CANCELLED, *stopped) if stopped else judge(step, ending, self.report)
        )
        if self._folder and verdict.status in (Status.PASSED, Status.SKIPPED):
            self._folder.drop_dumps()
        code = _TIMED_OUT if verdict.status is Status.TIMEOUT else ending.exit_code
        if verdict.status.at_fault and self.job.file:
            verdict = quarantine.for_file(verdict, self.job.file, self._run.work.quarantine)
        return verdict, _NOT_STARTED if ending.end == "unstarted" else code

    def finish(self, now: float) -> StepResult:
        assert self._outcome
        step, (verdict, exit_code) = self.step, self._outcome
        self.artifacts = self._folder.close(self._run.mask) if self._folder else []
        result = StepResult(
            name=step.name,
            attempt=self.number,
            status=verdict.status,
            cause=verdict.cause,
            reason=self._run.mask.text(verdict.reason),
            exit_code=exit_code,
            start_s=round(self._started_at, 3),
            duration_s=round(now - self._started_at, 3),
            wait_s=round(self._started_at - self._ready_at, 3),
            pool=self._pool.name,
            slots=self.slots,
            seats=step.seats,
            log=self.log,
            stage=step.stage,
        )
        if line := self.job.hooks.last_line(result, self.slots if self._pool.backend else ()):
            self._log.line(line)
        self._log.close()
        if len(self._run.mask.values) > self._secrets_at_start:
            self._log.mask_again()
        if fault := self._log.fault:
            reason = self._run.mask.text(str(fault))
            return replace(result, status=Status.ERROR, cause=Cause.ENVIRONMENT, reason=reason)
        return result

    def end(self, result: StepResult) -> AttemptEnd:
        log = tail(self._run.out / self.log, TAIL_LINES)
        return AttemptEnd(result.verdict, self.report.failures, log, result.exit_code)

    def _read_report(self) -> None:
        self.report = read_probe(Path(self._probe_file), self._run.mask)
        if self.report.junit:
            add_junit(self.report, Path(self._junit_file), self._run.mask)
        RootNames(self.step, self._run.root).apply(self.report)
        self.report.cases = quarantine.marked(self.report.cases, self._run.work.quarantine)
        self._remove_reports()

    def _device_environment(self) -> dict[str, str]:
        if not (backend := self._pool.backend):
            return {}
        env = vendor_of(backend).job_environment(self.slots, self._pool, self._run.env)
        if POOL_VARIABLE in self._run.env:  # A nested run must not ask for the whole pool.
            env[POOL_VARIABLE] = ",".join(self.slots)
        if self.step.helper:
            env[HELD_DEVICES_VARIABLE] = msgspec.json.encode(self.start.devices).decode()
        return env

    def _shares(self, leases: StepLeases) -> str:
        """The variables of each share. With more shares than devices, they take turns."""
        shares = [dict(ports) for ports in leases.share_ports]
        if backend := self._pool.backend:
            vendor, ids, pool, env = vendor_of(backend), self.slots, self._pool, self._run.env
            if self.step.workspace:
                env = {}
                if not vendor.carried:  # A container is given only these, and counts from 0.
                    ids, pool = tuple(map(str, range(len(ids)))), replace(pool, discovered=True)
            fair = max(len(ids) // len(shares), 1)
            width = max(size for size in vendor.block_sizes or [fair] if size <= fair)
            for number, share in enumerate(shares):
                first = number * width % len(ids)
                share |= vendor.job_environment(ids[first : first + width], pool, env)
        return msgspec.json.encode(shares).decode()

    def _remove_reports(self) -> None:
        for path in (self._probe_file, self._junit_file):
            with suppress(OSError):
                os.unlink(path)
