"""One try at one step: its environment, its log, and its result."""

import getpass
import os
import re
import shlex
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import msgspec
from msgspec import Struct

from ci_toolkit.devices import vendor_of
from ci_toolkit.inside.probing.record import VARIABLE as PROBE_VARIABLE
from ci_toolkit.model.errors import HostError
from ci_toolkit.model.events import Emit, Output
from ci_toolkit.model.job import HELD_DEVICES_VARIABLE, REPORT, RESTORE_VARIABLE, Evidence, Pool
from ci_toolkit.model.result import Status, StepResult
from ci_toolkit.repo.paths import slug
from ci_toolkit.runner.host.admission import Grant
from ci_toolkit.runner.host.supervisor import GRACE, Ending, Request
from ci_toolkit.runner.judge import Verdict, judge
from ci_toolkit.runner.log import Log, stage_log
from ci_toolkit.runner.mask import Mask
from ci_toolkit.runner.probe_report import ProbeReport, add_report, name_from_root, read_probe
from ci_toolkit.runner.scheduler import Start

#: A Unix socket's whole path must fit in about 100 bytes.
_LONGEST_TMP = 30
#: A helper gives its own work the usual grace, and must then still remove it.
HELPER_GRACE = GRACE + 1.7
_TIMED_OUT = 124
_NOT_STARTED = 127


class RunContext(Struct, dict=True):
    """What every attempt of a run shares."""

    root: Path
    out: Path
    env: Mapping[str, str]
    mask: Mask
    emit: Emit
    #: Told of a failure of the host, which ends the run.
    on_fault: Callable[[HostError], None]

    @cached_property
    def scratch_parent(self) -> str:
        inherited = tempfile.gettempdir()
        return inherited if len(os.fsencode(inherited)) <= _LONGEST_TMP else "/tmp"

    @cached_property
    def inductor_cache(self) -> str:
        """Where torch would put its compile cache, had TMPDIR not moved."""
        try:
            user = getpass.getuser()
        except (KeyError, OSError):
            user = f"uid_{os.getuid()}"
        name = re.sub(r'[\\/:*?"<>|]', "_", user)
        return os.path.join(tempfile.gettempdir(), f"torchinductor_{name}")


class Attempt:
    def __init__(
        self, start: Start, pool: Pool, number: int, times: tuple[float, float], run: RunContext
    ) -> None:
        self.start = start
        self.job, self.step = start.ready.job, start.ready.step
        self.number = number
        self.slots = tuple(device.id for device in start.devices)
        self.log = f"logs/{slug(self.job.id)}{f'.attempt{number}' if number > 1 else ''}.log"
        self.report: ProbeReport | None = None
        self._pool = pool
        self._ready_at, self._started_at = times
        self._run = run
        self._probe_file = f"{run.out}/{self.log}.probe"
        self._report = f"{run.out}/{self.log}.xml"
        self._remove_evidence()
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

    def request(self, grant: Grant) -> Request:
        step, inherited = self.step, self._run.env
        if step.stage:
            self._log.line(f"$ {step.shown}")
        env = {"PYTHONUNBUFFERED": inherited.get("PYTHONUNBUFFERED", "1"), **grant.env}
        scratch = None
        if step.private_tmp:
            env["TMPDIR"] = scratch = tempfile.mkdtemp(prefix="ci-", dir=self._run.scratch_parent)
            if "TORCHINDUCTOR_CACHE_DIR" not in inherited:
                env["TORCHINDUCTOR_CACHE_DIR"] = self._run.inductor_cache
        own = step.env | self._device_environment()
        if step.stage:
            exports = (
                f"export {shlex.quote(f'{k}={v}')}" for k, v in own.items() if k.isidentifier()
            )
            env[RESTORE_VARIABLE] = "; ".join([*exports, f"cd {shlex.quote(step.cwd)}"])
        if step.evidence is Evidence.PROBE or step.helper:
            env[PROBE_VARIABLE] = self._probe_file
        argv = step.argv
        if step.evidence is Evidence.JUNIT:
            argv = tuple(self._report if word == REPORT else word for word in argv)
        return Request(
            argv=argv,
            cwd=step.cwd,
            env=env | own,
            timeout=step.timeout,
            grace=HELPER_GRACE if step.helper else GRACE,
            stacks=step.evidence is Evidence.PROBE,
            scratch=scratch,
            unmasked=(self._probe_file, self._report),
        )

    def finish(self, ending: Ending, now: float, stopped: str | None) -> StepResult:
        """`stopped` is why the run ended this step, if it did."""
        step, mask = self.step, self._run.mask
        if step.evidence is not Evidence.NONE or step.helper:
            self.report = read_probe(Path(self._probe_file), mask)
            if step.evidence is Evidence.JUNIT:
                add_report(self.report, Path(self._report), mask)
            name_from_root(self.report, step.cwd, self._run.root)
            self._remove_evidence()
        verdict = (
            Verdict(Status.CANCELLED, stopped) if stopped else judge(step, ending, self.report)
        )
        code = _TIMED_OUT if verdict.status is Status.TIMEOUT else ending.exit_code
        code = _NOT_STARTED if ending.end == "unstarted" else code
        duration, wait = now - self._started_at, self._started_at - self._ready_at
        if step.stage:
            held = ",".join(self.slots) if self._pool.backend else "-"
            self._log.line(
                f"[STEP] rc={code} duration_s={duration:.3f} wait_s={wait:.3f} npu_slot={held}"
            )
        self._log.close()
        if self._log.fault:
            verdict = Verdict(Status.ERROR, str(self._log.fault))
        return StepResult(
            name=step.name,
            attempt=self.number,
            status=verdict.status,
            reason=mask.text(verdict.reason),
            exit_code=code,
            start_s=round(self._started_at, 3),
            duration_s=round(duration, 3),
            wait_s=round(wait, 3),
            pool=self._pool.name,
            slots=self.slots,
            seats=step.seats,
            log=self.log,
            stage=step.stage,
        )

    def _device_environment(self) -> dict[str, str]:
        if not (backend := self._pool.backend):
            return {}
        env = vendor_of(backend).job_environment(self.slots, self._pool, self._run.env)
        if self.step.helper:
            env[HELD_DEVICES_VARIABLE] = msgspec.json.encode(self.start.devices).decode()
        return env

    def _remove_evidence(self) -> None:
        for path in (self._probe_file, self._report):
            with suppress(OSError):
                os.unlink(path)
