"""Builds the jobs of a spread lane's processes: its workers and its controller."""

import os
import random
import shutil
from collections.abc import Collection
from enum import StrEnum
from pathlib import Path
from tempfile import gettempdir

from msgspec.structs import replace

from ci_toolkit.devices import vendor_of
from ci_toolkit.devices.host_limits import cpu_count
from ci_toolkit.inside import FOLLOW, START_SCRIPT
from ci_toolkit.inside.frameworks import DEVICE_COUNT, FREE_MEMORY, jax
from ci_toolkit.inside.probing.settings import ProbeSettings
from ci_toolkit.lanes.steps import LaneRun, LaneSteps
from ci_toolkit.model.config import A_YEAR, Config
from ci_toolkit.model.job import Job, Pool, Step, WarmStart
from ci_toolkit.model.memory import CONTEXT_MB, Packing
from ci_toolkit.workers.placement import Placement
from ci_toolkit.workers.requirements import Mode, WorkerRequirements

#: Where a container sees the pipes.
_PIPES = "/tmp/ci-workers"
#: Without these, the first process on a device would take the memory that the others need.
_NO_PREALLOCATION = {**jax.NO_PREALLOCATION, "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
#: Each of these pools would otherwise have as many threads or compilers as the host has cores.
_THREAD_POOLS = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"),
    *("PJRT_NPROC", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"),
)
_COMPILER_POOLS = ("TORCHINDUCTOR_COMPILE_THREADS", "MAX_JOBS")
#: With one thread, a race between threads could not show.
_FEWEST_THREADS = 2
#: An idle thread would otherwise spin on a neighbour's core. OpenBLAS waits for 2**4 cycles.
_NO_SPINNING = {"OMP_WAIT_POLICY": "PASSIVE", "KMP_BLOCKTIME": "0", "OPENBLAS_THREAD_TIMEOUT": "4"}


class ControllerStart(StrEnum):
    USUAL = "with no device"
    #: The other ways are for conftests that did not load without a device.
    WITH_A_DEVICE = "with a worker's device"
    WITHOUT_CONFTESTS = "without conftests"


class ProcessJobs:
    def __init__(
        self,
        run: LaneRun,
        config: Config,
        steps: LaneSteps,
        placement: Placement,
        parts: tuple[str, ...],
        is_part: bool,
        checkout: str,
    ) -> None:
        """`parts` are the probe's settings for the files of this part, and of this chunk."""
        self._run, self._config, self._steps, self._placement = run, config, steps, placement
        lane = run.lane
        # With one seed, a set of parameters has the same order, and so the same ids, everywhere.
        seed = lane.env.get("PYTHONHASHSEED", os.environ.get("PYTHONHASHSEED", ""))
        drawn = 1 if lane.split_files and is_part else random.randrange(1, 2**32)
        self.hash_seed = seed if seed.isdigit() else str(drawn)
        self._env = {"PYTHONHASHSEED": self.hash_seed}
        task = None if steps.container else run.task
        if task:
            self._env["COVERAGE_FILE"] = str(task / ".coverage")
        self._vendor = vendor_of(config.settings.vendor(placement.backend))
        #: Each container has processes of its own.
        self.forks = not (placement.is_single or steps.container or lane.preload == ())
        self._settings = ProbeSettings(
            leads=self.forks,
            guarded=() if placement.backend == "cpu" else self._vendor.variables,
            our_flags=tuple(run.our_flags),
            interactive=run.interactive,
            task=str(task or ""),
            device_marks=tuple(lane.device_marks.items()),
            part=parts,
        )
        #: Where a container has the config's root, and nothing above it.
        self.workspace = self.seen_path(str(config.root)) if steps.container else ""
        if placement.isolates:
            self._settings.traced_root = f"{self.workspace or checkout}/"
        #: For the process that writes the run's reports.
        self._reporting = ProbeSettings(
            workers=placement.workers,
            arguments_given=len(run.pytest_args),
            is_part=is_part,
            is_task=bool(run.task),
            columns=shutil.get_terminal_size().columns if run.terminal else 0,
        )

    def worker(
        self, id: str, kind: WorkerRequirements, width: int, pipes: Path, crashes: Collection[str]
    ) -> Job:
        """A `width` of 0 is the usual one. `crashes` are the files not to import."""
        placement = self._placement
        shares = placement.shares and kind.is_usual
        settings = self._settings | ProbeSettings(
            role="worker",
            leads=self.forks and self.follows_workers and not kind.is_cold,
            pipes=self._seen_as(pipes),
            crashes=tuple(sorted(crashes)),
            ranks=self._run.lane.split_files,
            questions=self._questions(kind, shares),
            measures=placement.shares,
            defaults=tuple(self._defaults(kind, shares).items()),
        )
        if placement.is_single:
            root = "" if self._steps.container or "TMPDIR" in self._run.lane.env else gettempdir()
            settings |= self._reporting | ProbeSettings(role="session", temp_root=root)
        step = self._steps.pytest(width or placement.width, (), settings)
        step = self._placed(
            self._steps, replace(step, worker=True, traces_itself=placement.isolates), pipes
        )
        packing = self.packing if shares else None
        step = replace(step, packing=packing, only=kind.only, avoids=kind.avoids)
        if self.forks and not kind.is_cold:
            step = replace(step, warm=self._parent_of(step, settings))
        return Job(id=id, est_time=0, steps=(step,), locks=kind.locks, exclusive=kind.exclusive)

    def _parent_of(self, step: Step, worker: ProbeSettings) -> WarmStart:
        """It sees the whole pool, or a library could learn for good that there is no device."""
        pool, start = self._placement.pool, step.argv.index(START_SCRIPT)
        ids = [device.id for device in pool.devices] if pool else []
        devices = self._vendor.job_environment(ids, pool, os.environ) if pool else {}
        guarded = worker.guarded if len(ids) > 1 else ()
        settings = ProbeSettings(
            defaults=worker.defaults,
            questions=worker.questions,
            guarded=guarded,
            traced_root=worker.traced_root,
        )
        env = {"PYTHONUNBUFFERED": os.environ.get("PYTHONUNBUFFERED", "1"), **step.env, **devices}
        return WarmStart(
            python=step.argv[start - 1],
            modules=(FOLLOW, step.argv[start + 2]),
            cwd=step.cwd,
            env=tuple(sorted((env | settings.variable()).items())),
            launcher=step.argv[: start - 1],
        )

    @property
    def follows_workers(self) -> bool:
        """An import that takes a device which only one process can have would fail the worker."""
        pool = self._placement.pool
        return not pool or self._vendor.can_share(pool.devices)

    @property
    def packing(self) -> Packing | None:
        """A worker is admitted by its context alone. Each of its tests then waits for room."""
        sharers = self._placement.sharers
        return Packing(sharers=sharers, declared_mb=CONTEXT_MB) if sharers > 1 else None

    def _defaults(self, kind: WorkerRequirements, shares: bool) -> dict[str, str]:
        """The variables that make a worker a good neighbour. One that runs alone gets none."""
        placement = self._placement
        is_wide = kind.width > placement.width
        at_once = placement.workers_of(kind.width) if is_wide else placement.workers
        if at_once == 1 or not (kind.is_usual or is_wide):
            return {}
        cores = cpu_count() // at_once
        sizes = dict.fromkeys(_THREAD_POOLS, str(max(cores, _FEWEST_THREADS)))
        sizes |= dict.fromkeys(_COMPILER_POOLS, str(max(cores, 1)))
        return sizes | _NO_SPINNING | (_NO_PREALLOCATION if shares else {})

    def _questions(self, kind: WorkerRequirements, shares: bool) -> tuple[str, ...]:
        """The questions to which this worker would give another answer than plain pytest."""
        placement = self._placement
        has_fewer = placement.widths[-1] > placement.width and kind.mode in (Mode.USUAL, Mode.OWN)
        has_chosen = isinstance(self._run.lane.devices, int)
        return (DEVICE_COUNT,) * (has_fewer and not has_chosen) + (FREE_MEMORY,) * shares

    def controller(self, id: str, start: ControllerStart, pipes: Path) -> Job:
        run, (backend, pool, width, *_) = self._run, self._placement
        steps, is_hidden = self._steps, bool(pool) and start is not ControllerStart.WITH_A_DEVICE
        settings = self._settings | self._reporting
        settings |= ProbeSettings(
            role="controller",
            pipes=self._seen_as(pipes),
            part=(),
            devices_hidden=is_hidden,
            no_conftests=start is ControllerStart.WITHOUT_CONFTESTS,
            has_second_start=is_hidden and start is ControllerStart.USUAL,
        )
        if is_hidden:
            hidden = self._vendor.job_environment((), Pool(backend, ()), os.environ)
            on_cpu = replace(run, lane=replace(run.lane, allow_cpu=True))
            steps, width = LaneSteps(on_cpu, self._config, None, hidden), 1
            settings.guarded = tuple(hidden)
        step = steps.pytest(width, (), settings)
        env = step.env | (_NO_PREALLOCATION if start is ControllerStart.WITH_A_DEVICE else {})
        # This temporary folder holds the tests' `tmp_path`, which pytest keeps for some runs.
        own = {"timeout": A_YEAR, "private_tmp": False, "interactive": False, "artifacts": None}
        step = replace(step, env=env, controller=True, **own)
        return Job(id=id, est_time=0, steps=(self._placed(steps, step, pipes),))

    def second_start(self) -> ControllerStart | None:
        """What to try if the controller does not start in the usual way."""
        if not (pool := self._placement.pool):
            return None
        can_share = self._vendor.can_share(pool.devices)
        return ControllerStart.WITH_A_DEVICE if can_share else ControllerStart.WITHOUT_CONFTESTS

    def info_only(self) -> Step:
        """The one process of a command that only informs."""
        settings = self._settings | ProbeSettings(role="info_only", leads=False, traced_root="")
        return self._steps.placed(self._steps.pytest(self._placement.width, (), settings), ())

    def seen_path(self, path: str) -> str:
        return self._steps.container.path(path) if self._steps.container else path

    def _seen_as(self, pipes: Path) -> str:
        return f"{_PIPES}/{pipes.name}" if self._steps.container else str(pipes)

    def _placed(self, steps: LaneSteps, step: Step, pipes: Path) -> Step:
        step = replace(step, env=step.env | self._env)
        return steps.placed(step, (), [f"{pipes.parent}:{_PIPES}"])
