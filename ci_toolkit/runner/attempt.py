"""One try at one step: its environment, its log, and its result."""

import getpass
import os
import re
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from msgspec import Struct

from ci_toolkit.devices import vendor_of
from ci_toolkit.inside.record import VARIABLE as PROBE_VARIABLE
from ci_toolkit.model.errors import HostError
from ci_toolkit.model.events import Emit, Output
from ci_toolkit.model.job import Evidence, Pool
from ci_toolkit.model.result import Status, StepResult
from ci_toolkit.repo.files import slug, writing
from ci_toolkit.runner.admission import Grant
from ci_toolkit.runner.evidence import Testimony, read_probe
from ci_toolkit.runner.judge import Verdict, judge
from ci_toolkit.runner.mask import Mask
from ci_toolkit.runner.scheduler import Start
from ci_toolkit.runner.supervisor import Ending, Request

#: A Unix socket's whole path must fit in about 100 bytes.
_LONGEST_TMP = 30


class Surroundings(Struct, dict=True):
    """What every attempt of a run shares."""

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
        self, start: Start, pool: Pool, number: int, times: tuple[float, float], run: Surroundings
    ) -> None:
        self.start = start
        self.job, self.step = start.ready.job, start.ready.step
        self.number = number
        self.slots = tuple(device.id for device in start.devices)
        self.log = f"logs/{slug(self.job.id)}{f'.attempt{number}' if number > 1 else ''}.log"
        self.testimony: Testimony | None = None
        self._pool = pool
        self._ready_at, self._started_at = times
        self._run = run
        self._probe = run.out / f"{self.log}.probe"
        self._held_back = b""
        self._fault: HostError | None = None
        with writing(run.out / self.log):
            self._probe.unlink(missing_ok=True)
            self._file = (run.out / self.log).open("ab" if start.ready.position else "wb")

    def request(self, grant: Grant) -> Request:
        step, inherited = self.step, self._run.env
        env = {"PYTHONUNBUFFERED": inherited.get("PYTHONUNBUFFERED", "1"), **grant.env}
        scratch = None
        if step.private_tmp:
            env["TMPDIR"] = scratch = tempfile.mkdtemp(prefix="ci-", dir=self._run.scratch_parent)
            if "TORCHINDUCTOR_CACHE_DIR" not in inherited:
                env["TORCHINDUCTOR_CACHE_DIR"] = self._run.inductor_cache
        env |= step.env
        if self._pool.backend:
            env |= vendor_of(self._pool.backend).job_environment(self.slots, self._pool, inherited)
        probed = step.evidence is Evidence.PROBE
        if probed:
            env[PROBE_VARIABLE] = str(self._probe)
        return Request(
            argv=step.argv,
            cwd=step.cwd,
            env=env,
            timeout=step.timeout,
            stacks=probed,
            scratch=scratch,
        )

    def output(self, data: bytes) -> None:
        shown, self._held_back = self._run.mask.split(self._held_back + data)
        self._write(shown)

    def finish(self, ending: Ending, now: float, stopped: str | None) -> StepResult:
        """`stopped` is why the run ended this step, if it did."""
        self._write(self._run.mask.whole(self._held_back))
        with suppress(OSError):  # A failed write has been reported.
            self._file.close()
        if self.step.evidence is Evidence.PROBE:
            self.testimony = read_probe(self._probe, self._run.mask)
            with suppress(OSError):
                self._probe.unlink()
        verdict = judge(ending, self.testimony, self.step.timeout)
        if self._fault:
            verdict = Verdict(Status.ERROR, str(self._fault))
        elif stopped:
            verdict = Verdict(Status.CANCELLED, stopped)
        return StepResult(
            name=self.step.name,
            attempt=self.number,
            status=verdict.status,
            reason=self._run.mask.text(verdict.reason),
            exit_code=ending.exit_code,
            start_s=round(self._started_at, 3),
            duration_s=round(now - self._started_at, 3),
            wait_s=round(self._started_at - self._ready_at, 3),
            pool=self._pool.name,
            slots=self.slots,
            seats=self.step.seats,
            log=self.log,
        )

    def _write(self, data: bytes) -> None:
        if not data or self._fault:
            return
        try:
            with writing(self._run.out / self.log):
                self._file.write(data)
                self._file.flush()
        except HostError as fault:
            self._fault = fault
            self._run.on_fault(fault)
        self._run.emit(Output(self.job, data))
