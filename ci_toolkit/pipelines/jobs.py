"""Builds the jobs and pools that run a plan's cells."""

import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from ci_toolkit.devices.host_limits import cpu_count
from ci_toolkit.devices.pools import DevicePools
from ci_toolkit.model.config import Config, Pipeline, PipelineStep
from ci_toolkit.model.item import Item
from ci_toolkit.model.job import Cell, Job, Pool, Step, Work, exporting
from ci_toolkit.pipelines.cell import RESTORE_VARIABLE, CellHooks
from ci_toolkit.pipelines.feed_order import feed_first
from ci_toolkit.pipelines.items import LaidOutCell
from ci_toolkit.plan import RunPlan
from ci_toolkit.quoting import fill_shell
from ci_toolkit.repo.git import head_commit
from ci_toolkit.repo.paths import STATE_FOLDER, slug
from ci_toolkit.runner.execute import new_run_id
from ci_toolkit.shell import failing_before_tee

if TYPE_CHECKING:
    from ci_toolkit.services.containers.steps import ContainerRunner

#: Every other mode is the name of a backend.
HOST_MODES = ("cpu", "sim")
_STAGES = {"run": "run", "package_run": "run", "verify": "verify"}
_OUT_OF_SOURCE = ("cmake", "make", "package_run")
#: By default, this many built cells may wait for each device or slot that runs them.
_QUEUED_PER_RUNNER = 8
#: Without measured times the order cannot keep that queue level, so it needs more room.
_QUEUED_WITHOUT_TIMES = 20
PLACEHOLDER = r"(?<!\$)\{(arch|mode|source|build)\}"


class _Backlog(NamedTuple):
    """How much built work may wait."""

    per_runner: int
    defer_checks_above: int | None = None


class PipelineJobs:
    """Orders a part's cells for this host, and then builds their jobs."""

    def __init__(
        self,
        name: str,
        pipeline: Pipeline,
        cells: Mapping[str, LaidOutCell],
        config: Config,
        pools: DevicePools,
    ) -> None:
        self._name = name
        self._pipeline = pipeline
        self._cells = cells
        self._root = config.root
        self._device_pools = pools
        #: For each device mode that has a cell to run. None where CPU slots stand in.
        self._devices: dict[str, Pool | None] = {}
        self._build_root = config.root / STATE_FOLDER / "build" / new_run_id()
        self._builds = Pool.of_slots("build", pipeline.jobs or cpu_count())
        run_slots = pipeline.cpu_run_slots or len(self._builds.devices)
        self._host_runs = Pool.of_slots("cpu-run", run_slots)
        self._container = config.container_of(pipeline)
        self._secrets = (*pipeline.secrets, *(self._container.secrets if self._container else ()))
        self._runner = cache(self._new_runner)
        self._setup: list[Step] = []
        self._limit = 1 if pipeline.jobs == 1 else None

    def order(self, items: Sequence[Item]) -> list[str]:
        # Cells that are equally long go in the order of their names, as they are laid out.
        position = {id: number for number, id in enumerate(self._cells)}
        items = sorted(items, key=lambda item: position[item.id])
        pools, backlog = self._pools(items), self._backlog(items)
        drafts = [self._draft_job(item, backlog) for item in items]
        return [job.id for job in feed_first(drafts, pools, self._limit)]

    def work(self, plan: RunPlan, rerun_flags: Sequence[str]) -> Work:
        pools = self._pools(plan.items)
        backlog = self._backlog(plan.items)
        setup = self._setup_jobs() if any(not item.skip for item in plan.items) else ()
        return Work(
            setup=setup,
            name=self._name,
            kind="pipeline",
            root=str(self._root),
            jobs=tuple(self._job(item, backlog, rerun_flags) for item in plan.items),
            pools=pools,
            rules=replace(self._pipeline, secrets=self._secrets),
            limit=self._limit,
            max_fail=self._pipeline.max_fail or 1,
            part=plan.part,
            plan=plan.partition.fingerprint,
            planned=plan.planned,
            commit=head_commit(self._root),
            warnings=tuple(self._device_pools.warnings),
        )

    def _backlog(self, items: Sequence[Item]) -> _Backlog:
        """With few measured times, a long build may come last. So builds go first, and the checks
        are left to run beside it. That keeps more build folders, and finds failed checks later.
        """
        if 2 * sum(item.measured for item in items) >= sum(not item.skip for item in items):
            return _Backlog(_QUEUED_PER_RUNNER)
        if self._pipeline.build_ahead or self._pipeline.max_fail or self._limit:
            return _Backlog(_QUEUED_WITHOUT_TIMES)
        return _Backlog(_QUEUED_WITHOUT_TIMES, shutil.disk_usage(self._root).free // 2)

    def _pools(self, items: Sequence[Item]) -> tuple[Pool, ...]:
        for mode in (item.backend for item in items if not item.skip):
            if mode not in HOST_MODES and mode not in self._devices:
                self._devices[mode] = self._device_pools.devices(
                    mode, 1, self._pipeline.allow_cpu, f"pipeline {self._name}"
                )
        return (*filter(None, self._devices.values()), self._host_runs, self._builds)

    def _setup_jobs(self) -> tuple[Job, ...]:
        """In a container, set-up runs before every step instead, as each has a new container."""
        if self._container:
            return (self._runner(None).image_job(self._builds.name),)
        pipeline = self._pipeline
        env = {
            name: value for name, value in pipeline.env.items() if not re.search(PLACEHOLDER, value)
        }
        for mode in self._devices:
            env |= self._device_pools.hidden(mode)
        step = Step(
            name="setup",
            argv=(),
            cwd=str(self._root),
            env=env,
            timeout=pipeline.setup_timeout,
            pool=self._builds.name,
        )
        # The pipeline's own shell, since vendors' scripts often need bash.
        self._setup = exporting(
            [
                replace(step, argv=(*pipeline.shell, failing_before_tee(line)), shown=line)
                for line in pipeline.setup
            ]
        )
        return tuple(
            Job(id=f"setup {n + 1}: {s.shown}", est_time=0, steps=(s,))
            for n, s in enumerate(self._setup)
        )

    def _new_runner(self, pool: Pool | None) -> "ContainerRunner":
        """The container runner for the steps that hold a device of that pool, or that hold none."""
        from ci_toolkit.services.containers.steps import ContainerRunner

        assert self._container
        name = str(self._pipeline.container)
        return ContainerRunner(name, self._container, self._root, pool, not pool, in_place=True)

    def _draft_job(self, item: Item, backlog: _Backlog) -> Job:
        """The job with the pools, locks and times that the scheduler needs, and no command yet."""
        pipeline, cell = self._pipeline, self._cells[item.id]
        job = item.bare_job()
        if item.skip:
            return replace(job, hooks=CellHooks(Cell(cell.folder, cell.arch, cell.mode)))
        source = str(self._root / cell.folder)
        apart = not cell.example.in_source and any(s.kind in _OUT_OF_SOURCE for s in cell.steps)
        build = str(self._build_root / slug(item.id)) if apart else source
        timed = zip(cell.steps, item.step_times, strict=True)
        steps = tuple(self._draft_step(step, cell.mode, build, time) for step, time in timed)
        runners = len((self._devices.get(cell.mode) or self._host_runs).devices)
        queued = backlog.per_runner * runners
        own = Cell(
            example=cell.folder,
            arch=cell.arch,
            mode=cell.mode,
            build_folder=build if apart else None,
            keep=pipeline.keep_artifacts or cell.example.keep_artifacts,
            after=item.after,
            ahead=pipeline.build_ahead or len(self._builds.devices) + queued,
            defer_checks_above=backlog.defer_checks_above,
        )
        locks = () if apart else (f"folder {source}",)
        return own.applied_to(replace(job, steps=steps, locks=locks, hooks=CellHooks(own)))

    def _draft_step(self, step: PipelineStep, mode: str, cwd: str, seconds: float) -> Step:
        pipeline, stage = self._pipeline, _STAGES.get(step.kind, "build")
        if mode in self._devices and self._wants_device(step, stage):
            pool, limit = self._devices[mode] or self._host_runs, pipeline.timeout
        elif stage == "run":
            pool = self._host_runs
            limit = pipeline.timeout if mode == "sim" else pipeline.cpu_run_timeout
        else:
            pool, limit = self._builds, pipeline.build_timeout
        return Step(
            name=step.kind,
            argv=(),
            cwd=cwd,
            timeout=step.timeout or limit,
            pool=pool.name,
            est_time=seconds,
            stage=stage,
        )

    def _wants_device(self, step: PipelineStep, stage: str) -> bool:
        if step.device is not None:
            return step.device
        command = step.command.lstrip()
        return stage == "run" or any(re.search(p, command) for p in self._pipeline.device_commands)

    def _job(self, item: Item, backlog: _Backlog, rerun_flags: Sequence[str]) -> Job:
        job, cell = self._draft_job(item, backlog), self._cells[item.id]
        narrowing = ["--example", cell.folder, "--arch", cell.arch, "--mode", cell.mode]
        rerun = shlex.join(["ci-toolkit", "pipeline", self._name, *narrowing, *rerun_flags])
        steps = (self._step(draft, cell.steps[n], cell) for n, draft in enumerate(job.steps))
        return replace(job, steps=tuple(steps), rerun=rerun)

    def _step(self, draft: Step, step: PipelineStep, cell: LaidOutCell) -> Step:
        pipeline, source = self._pipeline, str(self._root / cell.folder)
        values = {"arch": cell.arch, "mode": cell.mode, "source": source, "build": draft.cwd}
        env = {
            name: re.sub(PLACEHOLDER, lambda found: values[found[1]], value)
            for name, value in (pipeline.env | cell.example.env | step.env).items()
        }
        devices = self._devices.get(cell.mode)
        held = devices if devices and draft.pool == devices.name else None
        command = fill_shell(step.command, PLACEHOLDER, values)
        if self._container:
            lines = map(failing_before_tee, pipeline.setup)
            setup = "".join(f"eval {shlex.quote(line)} || exit; " for line in lines)
            root, cwd = shlex.quote(str(self._root)), shlex.quote(draft.cwd)
            script = f"cd {root}; {setup}cd {cwd}; {failing_before_tee(command)}"
            inside = replace(draft, argv=(*pipeline.shell, script), env=env)
            return replace(
                self._runner(held).around(inside, self._secrets, pipeline.setup_timeout),
                shown=command,
            )
        if cell.mode in self._devices and not held:
            env |= self._device_pools.hidden(cell.mode)
        return replace(
            draft,
            argv=(*pipeline.shell, f'eval "${RESTORE_VARIABLE}"; {failing_before_tee(command)}'),
            env=env,
            private_tmp=pipeline.private_tmp and "TMPDIR" not in env,
            shown=command,
            imports=tuple(step.exports for step in self._setup),
        )
