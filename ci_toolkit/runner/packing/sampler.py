"""Follows the memory of a pool's devices, through one process that runs under a keeper."""

import math
from collections.abc import Callable

from ci_toolkit.devices import vendor_of
from ci_toolkit.model.job import Pool
from ci_toolkit.runner.host.supervisor import FOREVER, Command, Ending, RunningStep, Supervisor

#: A reading is too old to rely on after this many seconds.
STALE = 2.0
_HUNG = 10.0
_MOST_STARTS = 3


class Sampler:
    def __init__(
        self,
        pool: Pool,
        supervisor: Supervisor,
        now: Callable[[], float],
        on_sample: Callable[[str, float], None],
    ) -> None:
        self._argv = vendor_of(pool.backend or "").sampler
        self._keys = {device.key for device in pool.devices}
        self._supervisor, self._now, self._on_sample = supervisor, now, on_sample
        self._process: RunningStep | None = None
        self._starts = 0
        self._heard_at = -math.inf
        self._rest = b""
        #: The tool's last line that was not a reading.
        self.complaint = ""

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def keep_running(self) -> None:
        """Start it, or start it again if it has ended or hangs."""
        if self._process and self._now() - self._heard_at > _HUNG:
            self.complaint, self._heard_at = f"it gave no reading for {_HUNG:g} s", self._now()
            self._supervisor.expire(self._process)
        if not self._process and self._starts < _MOST_STARTS and not self._supervisor.stopping:
            self._starts += 1
            self._heard_at, self._rest = self._now(), b""
            # On a pipe, a tool may hold its lines back until its buffer is full.
            command = Command(
                argv=self._argv, cwd="/", env={}, timeout=FOREVER, grace=0.2, terminal=True
            )
            self._process = self._supervisor.start(command, [], self._hear, self._ended)

    def stop(self) -> None:
        if self._process and self._starts <= _MOST_STARTS:
            self._starts = _MOST_STARTS + 1
            self._supervisor.expire(self._process)

    def _hear(self, data: bytes) -> None:
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in lines:
            key, _, used = (part.strip() for part in line.decode(errors="replace").partition(","))
            if used.isdigit():
                self._heard_at = self._now()
                if key in self._keys:
                    self._on_sample(key, float(used))
            elif key and not used:
                self.complaint = key[:200]

    def _ended(self, ending: Ending) -> None:
        self._process = None
        self.complaint = self.complaint or ending.error or "it has ended"
