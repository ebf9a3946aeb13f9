"""Measures the steps that are alone, watches those that share, and tells the scheduler the room."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from msgspec.structs import replace

from ci_toolkit.devices.host_limits import available_mb
from ci_toolkit.model.events import Emit, Notice
from ci_toolkit.model.job import Job, Pool
from ci_toolkit.model.memory import MemoryProfile, TestsRun
from ci_toolkit.model.result import Counts, DeviceUse, Status, StepResult, timestamp
from ci_toolkit.rules.retry import ran_out_of_memory, why_run_alone
from ci_toolkit.runner.attempt import Attempt
from ci_toolkit.runner.host.supervisor import Supervisor
from ci_toolkit.runner.packing.readings import Readings
from ci_toolkit.runner.packing.room import MemoryUse
from ci_toolkit.runner.packing.sampler import Sampler
from ci_toolkit.runner.packing.watch import MemoryWatch
from ci_toolkit.runner.probe_report import ProbeReport
from ci_toolkit.runner.scheduler import Scheduler, StepStart

_FIRST_READING = 5.0
#: With less of the host's memory free than this, no step joins another.
_HOST_RESERVE_MB = 1024


class Outcome(NamedTuple):
    result: StepResult
    figure: MemoryProfile | None = None
    #: Why the job must run again alone, if it must.
    rerun_reason: str = ""


class _SharedTry(NamedTuple):
    """An attempt that did not count."""

    ran_out_of_memory: bool = False
    #: What it covered, if it did not fail.
    tests: TestsRun | None = None


class Packer:
    def __init__(
        self,
        scheduler: Scheduler,
        supervisor: Supervisor,
        now: Callable[[], float],
        emit: Emit,
        on_more_room: Callable[[], None],
    ) -> None:
        self._scheduler, self._supervisor = scheduler, supervisor
        self._now, self._emit, self._on_more_room = now, emit, on_more_room
        self._samplers: dict[str, Sampler] = {}
        self._readings: dict[str, Readings] = {}
        self._pools: list[Pool] = []
        self._watches: dict[str, MemoryWatch] = {}
        #: For each job that runs again alone, its attempt beside others.
        self._shared_tries: dict[str, _SharedTry] = {}
        self._host_budget = math.inf
        self._warned: set[str] = set()
        self._listeners: list[Callable[[str, float], None]] = []

    def tell(self, on_reading: Callable[[str, float], None]) -> None:
        self._listeners.append(on_reading)
        for key in (key for key, readings in self._readings.items() if readings.points):
            on_reading(key, self._scheduler.levels[key].used)

    def samples(self, pool: str) -> bool:
        return pool in self._samplers

    def begin(self, jobs: Sequence[Job], pools: Mapping[str, Pool]) -> None:
        names = {s.pool for job in jobs for s in job.steps if s.packing}
        self._pools = [pools[name] for name in sorted(names)]
        for pool in self._pools:
            for device in pool.devices:
                self._scheduler.levels[device.key] = MemoryUse(unknown=True)
                if device.measurable:
                    self._readings[device.key] = Readings()
            if any(device.measurable for device in pool.devices):
                sampler = Sampler(pool, self._supervisor, self._now, self._sampled)
                self._samplers[pool.name] = sampler
                sampler.keep_running()
        deadline = self._now() + _FIRST_READING
        while self._now() < deadline and self._awaits_readings():
            self._supervisor.wait(0.05)
        if self._pools:
            self._host_budget = self._scheduler.host_mb = available_mb() - _HOST_RESERVE_MB

    def check(self) -> None:
        """Called a few times a second."""
        for pool in self._pools:
            if sampler := self._samplers.get(pool.name):
                sampler.keep_running()
                for key in (device.key for device in pool.devices if device.measurable):
                    if not self._readings[key].is_fresh(self._now()):
                        self._lose_sight_of(key, pool, sampler.complaint or "no reading came")
        if self._pools:
            is_short = available_mb() < _HOST_RESERVE_MB
            self._scheduler.host_mb = -math.inf if is_short else self._host_budget

    def started(self, start: StepStart, levels_before: Mapping[str, float]) -> None:
        """`levels_before` has what the memory guard has just read."""
        if not (packing := start.ready.step.packing):
            return
        ran_out = self._shared_tries.get(start.ready.job.id, _SharedTry()).ran_out_of_memory
        watch = MemoryWatch(
            packing=packing, devices=start.devices, lows={}, needs_remeasuring=ran_out
        )
        for key in (device.key for device in start.devices):
            for other in self._on(key):
                watch.shared = other.shared = True
            level, readings = self._scheduler.levels[key], self._readings.get(key)
            if not self._on(key):
                lowest = readings.lowest if readings and readings.points else 0
                level = level._replace(idle=levels_before.get(key, lowest))
                self._scheduler.levels[key] = level
            watch.lows[key] = level.idle
            watch.has_gap |= level.unknown
        self._watches[start.ready.job.id] = watch

    def ended(self, attempt: Attempt, result: StepResult) -> Outcome:
        job = attempt.job
        if not (watch := self._watches.pop(job.id, None)):
            return Outcome(result)
        portion = watch.packing.portion(watch.model, watch.devices[0].memory_mb)
        result = replace(result, shared=watch.shared, portion=portion)
        if attempt.step.worker:  # Its peak is no file's, and only its tests can run again.
            return Outcome(result)
        tests, known = _tests_run(attempt.report, result.status), watch.known
        usual = TestsRun(known.skipped, known.ran) if known else TestsRun()
        rerun_reason = why_run_alone(result.verdict, tests, usual) if watch.shared else ""
        needs_free_memory = attempt.report.needs_free_memory
        if watch.shared and needs_free_memory and result.status.green:
            rerun_reason = "it asked for the free memory, or ran out of it"
        if rerun_reason:
            ran_out = ran_out_of_memory(attempt.end(result))
            self._shared_tries[job.id] = _SharedTry(ran_out, tests if result.status.green else None)
            for device in watch.devices if ran_out else ():
                for other in (watch, *self._on(device.key)):
                    other.needs_remeasuring = True
        at = timestamp(datetime.now(UTC))
        figure = None if job.narrowed else watch.figure(result, tests, attempt.host_mb, at)
        shared = self._shared_tries.get(job.id)
        if figure and shared and not (watch.shared or shared.ran_out_of_memory):
            # If it covers the same tests alone, it was not sharing that changed them.
            figure = replace(figure, alone=shared.tests != tests)
        if figure and needs_free_memory and not watch.shared:
            figure = replace(figure, alone=True)
        return Outcome(result, figure, rerun_reason)

    def with_readings(self, use: DeviceUse) -> DeviceUse:
        pools = (pool for pool in self._pools if pool.name == use.pool)
        for device in (d for pool in pools for d in pool.devices if d.id == use.device):
            if readings := self._readings.get(device.key):
                return replace(use, memory_mb=device.memory_mb, memory=tuple(readings.points))
        return use

    def _awaits_readings(self) -> bool:
        is_alive = any(sampler.is_running for sampler in self._samplers.values())
        missing = not all(readings.points for readings in self._readings.values())
        return is_alive and missing and not self._supervisor.stopping

    def _on(self, key: str) -> list[MemoryWatch]:
        return [watch for watch in self._watches.values() if key in watch.lows]

    def _sampled(self, key: str, used: float) -> None:
        if key not in self._readings:
            return
        self._readings[key].add(self._now(), used)
        for on_reading in self._listeners:
            on_reading(key, used)
        before, watches = self._scheduler.levels[key], self._on(key)
        level = self._scheduler.levels[key] = MemoryUse(min(before.idle, used), used)
        for watch in watches:
            watch.see(key, used)
        # Memory that a file has given back shows for a while, so only a new high counts.
        if len(watches) > 1 and used > before.used:
            booked = sum(watch.packing.booking(watch.model) or 0 for watch in watches)
            for watch in watches if before.used <= level.idle + booked < used else ():
                watch.needs_remeasuring = True
        if before.unknown or used < before.used:
            self._on_more_room()

    def _lose_sight_of(self, key: str, pool: Pool, why: str) -> None:
        self._scheduler.levels[key] = MemoryUse(self._scheduler.levels[key].idle, unknown=True)
        for watch in self._on(key):
            watch.has_gap = True
        if pool.name not in self._warned:
            self._warned.add(pool.name)
            text = (
                f"the memory of the {pool.name} devices could not be sampled ({why}). Until it "
                "can, nothing is measured, and only files with a declared memory_mb share."
            )
            self._emit(Notice(text, warning=True))


def _tests_run(report: ProbeReport, status: Status) -> TestsRun:
    cases = report.cases
    ran = sorted(case.test or case.id for case in cases if case.status != "skipped")
    digest = hashlib.sha256(ascii(ran).encode()).hexdigest()[:16]
    skipped = Counts.of(cases).skipped + report.skipped_subtests
    return TestsRun(max(skipped, int(status is Status.SKIPPED)), digest)


def alone(job: Job) -> Job:
    """The same job, with no step that shares."""
    steps = (replace(s, packing=s.packing and replace(s.packing, sharers=1)) for s in job.steps)
    return replace(job, steps=tuple(steps))
