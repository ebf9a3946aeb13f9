"""Gathers the evidence that a run's devices ran its tests: the probes' reports, and readings.

Readings are the only evidence where a child process, or a library that we do not know, uses the
device. They are taken only until they have shown a use.
"""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from ci_toolkit.devices import vendor_of
from ci_toolkit.inside import frameworks
from ci_toolkit.model.job import Pool
from ci_toolkit.model.result import AcceleratorUse
from ci_toolkit.rules.whole_run import combined
from ci_toolkit.runner.attempt import Attempt
from ci_toolkit.runner.host.supervisor import Supervisor
from ci_toolkit.runner.packing.sampler import Sampler

#: Any context takes more than this, and loading the driver takes less.
_LEAST_USE_MB = 64


class Proof:
    def __init__(
        self, pools: Mapping[str, Pool], supervisor: Supervisor, now: Callable[[], float]
    ) -> None:
        self._pools, self._supervisor, self._now = pools, supervisor, now
        self._samplers: dict[str, Sampler] = {}
        self._lowest: dict[str, float] = {}
        #: The running attempts, each with the time at which its device was first seen in use.
        self._seen_in_use: dict[Attempt, float] = {}
        self.uses: tuple[AcceleratorUse, ...] = ()

    def started(self, attempt: Attempt, levels: Mapping[str, float], is_sampled: bool) -> None:
        """`levels` has what the memory guard has just read. Packing may sample the pool already."""
        pool = self._pools[attempt.step.pool]
        attempt.is_proven = any(use.used and use.backend == pool.name for use in self.uses)
        if attempt.is_proven or not attempt.step.needs_proof:
            return
        self._seen_in_use[attempt] = math.inf
        for key in (device.key for device in attempt.start.devices):
            self._lowest[key] = min(self._lowest.get(key, math.inf), levels.get(key, math.inf))
        if (
            not (is_sampled or pool.name in self._samplers)
            and vendor_of(pool.backend or "").sampler
        ):
            self._samplers[pool.name] = Sampler(pool, self._supervisor, self._now, self.on_reading)
            with suppress(OSError):  # The probes' reports still count.
                self._samplers[pool.name].keep_running()

    def on_reading(self, key: str, used: float) -> None:
        lowest = self._lowest[key] = min(self._lowest.get(key, math.inf), used)
        for attempt, since in self._seen_in_use.items() if used > lowest + _LEAST_USE_MB else ():
            if any(device.key == key for device in attempt.start.devices):
                self._seen_in_use[attempt] = min(since, time.time())
                self._stop_sampling(attempt.step.pool)

    def ended(self, attempt: Attempt) -> None:
        step, views = attempt.step, attempt.report.frameworks
        seen_at = self._seen_in_use.pop(attempt, math.inf)
        runs_tests = step.probed and not step.controller
        if not (runs_tests and self._pools[step.pool].backend):
            return

        def builds(view: str) -> tuple[str, ...]:
            return tuple(one.build for one in views if one.view == view)

        # To say that it sees the device, JAX takes some of its memory.
        asked_at = min(
            (one.asked_at for one in views if one.view == frameworks.SEES), default=math.inf
        )
        use = AcceleratorUse(
            backend=step.pool,
            used=bool(builds(frameworks.USED)) or seen_at < asked_at,
            sees=builds(frameworks.SEES),
            blind=builds(frameworks.BLIND),
            fell_back=builds(frameworks.FELL_BACK),
            needs_a_test=step.fail_on_unrun is not False,
        )
        self.uses = combined([*self.uses, use])
        if use.used:
            self._stop_sampling(step.pool)

    def _stop_sampling(self, pool: str) -> None:
        if sampler := self._samplers.get(pool):
            sampler.stop()
