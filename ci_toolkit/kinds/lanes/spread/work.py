"""Builds the work of a spread lane: its pool, its set-up, and the job of each worker."""

import os
import random
import statistics
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from ci_toolkit.devices.pools import DevicePools, cpu_count
from ci_toolkit.history import Records
from ci_toolkit.inside.probing.part import part_setting
from ci_toolkit.kinds.lanes.items import expected_files
from ci_toolkit.kinds.lanes.jobs import draft_work, other_files
from ci_toolkit.kinds.lanes.spread.coordinator import SpreadCoordinator
from ci_toolkit.kinds.lanes.spread.settings import Spread
from ci_toolkit.kinds.lanes.spread.worker import WorkerRequirements
from ci_toolkit.kinds.lanes.steps import LaneRun, LaneSteps, container_of
from ci_toolkit.model.config import Config, Lane
from ci_toolkit.model.job import Job, Pool, Step, Work
from ci_toolkit.plan import PlanRequest, RunPlan, plan, split
from ci_toolkit.plan.order import RECENT_PASSES
from ci_toolkit.repo.durations import located, read_durations
from ci_toolkit.repo.paths import shown, state_folder
from ci_toolkit.runner.mask import Mask
from ci_toolkit.runner.probe_report import RootNames

#: Where a container sees the pipes.
_PIPES = "/tmp/ci-workers"


def spread_work(
    run: LaneRun,
    part: RunPlan,
    config: Config,
    pools: DevicePools,
    records: Records,
    request: PlanRequest,
    dry_run: bool,
) -> Work:
    """`part` has the lane's files. `request` is for what can be decided only after collection."""
    work, lane = draft_work(run, part, config), run.lane
    if not work.jobs or run.skip:
        return work
    backend, pool, width = _devices(run, config, pools)
    workers = (
        min(len(pool.devices) // width, lane.jobs or 4096) if pool else lane.jobs or cpu_count()
    )
    steps = LaneSteps(run, config, pool, {} if lane.container else pools.hidden(backend))
    parts, planned, others = steps.part_of(part), work.jobs[0], other_files(part)
    if chunk := request.chunk:
        index, count = map(int, chunk.part.split("/"))
        chunks = list(split(part.items, count).parts.values())
        parts.append(part_setting(chunks, index - 1, steps.cwd))
        planned = replace(planned, id=chunk.ids[0])
        work = replace(work, part=chunk.part, planned={chunk.part: chunk.ids})
    sample = steps.placed(steps.pytest(width, others), ())
    narrowed = run.narrowed or bool(request.failed_tests)
    planned = replace(
        planned, backend=backend, steps=(sample,), rerun=steps.rerun(), narrowed=narrowed
    )
    where = (
        f"with {width} {backend} device(s) each" if pool else "on the cores, with no accelerator"
    )
    work = replace(
        work,
        jobs=(planned,),
        pools=(*([pool] if pool else []), Pool.of_slots("cpu", 1 if pool else workers)),
        setup=_setup(steps, pool),
        rules=steps.rules,
        limit=workers,
        notes=(f"{workers} pytest worker(s) {where}",),
        warnings=tuple(pools.warnings),
    )
    # A process can use only one MIG instance.
    widens = pool and len(pool.devices) > width and not pool.devices[-1].id.startswith("MIG-")
    explains_reuse = dry_run and request.decide
    is_listed = lane.locks or lane.exclusive or explains_reuse
    expected = expected_files(lane, config.root) if is_listed else ()
    spread = Spread(
        lane=lane,
        planned=planned,
        workers=workers,
        widens=bool(widens),
        worker_job=_WorkerJobs(run, steps, width, parts).job,
        # The Docker engine is known to see the checkout, but not our temporary folder.
        pipes_under=state_folder(config.root) if steps.container else None,
        names=RootNames(replace(sample, cwd=steps.cwd), config.root),
        mask=Mask.of(work, os.environ),
        estimates=_Estimates(lane, config.root, records, backend),
        expected_files=[
            shown(Path(steps.cwd, file), config.root) for file in expected if file not in others
        ],
        quarantine=steps.quarantine,
        rerun=steps.rerun,
        request=replace(request, chunk=None),
        narrowed=run.narrowed,
    )
    if explains_reuse:
        files = plan(spread.items(spread.expected_files), PlanRequest(decide=request.decide)).items
        said = ((f.id, [f"reused: {f.skip.text}"] if f.skip else f.notes) for f in files)
        lines = sorted(f"{file}: {note}" for file, notes in said for note in notes)
        work = replace(work, notes=(*work.notes, *lines))
    return replace(work, coordinator=SpreadCoordinator(spread))


def in_chunks(work: Work, part: RunPlan, count: int) -> Work:
    """The work with a job for each Slurm task, which spreads its own files over its own devices."""
    chunks, (job,) = split(part.items, min(count, len(part.items))), work.jobs
    times = chunks.est_times.items()
    return replace(
        work, jobs=tuple(replace(job, id=f"{job.id}[{c}]", est_time=s) for c, s in times)
    )


def _devices(run: LaneRun, config: Config, pools: DevicePools) -> tuple[str, Pool | None, int]:
    """The backend, its pool unless the workers run on the cores, and each worker's width."""
    lane, container = run.lane, container_of(run.lane, config)
    backend = lane.backend or (container and container.backend)
    if not backend:
        backend = "cpu" if container and not lane.devices else pools.accelerator(lane.env)
        if backend == "cpu" and lane.devices:
            backend = "cuda"  # It has asked for devices, so their absence is an error.
    elif backend != "cpu":
        pools.check_tool(backend)
    width = lane.devices if isinstance(lane.devices, int) else 1
    pool = pools.devices(backend, width, lane.allow_cpu, f"lane {run.name}")
    return backend, pool, width if pool else 1


def _setup(steps: LaneSteps, pool: Pool | None) -> tuple[Job, ...]:
    def job(number: int, step: Step) -> Job:
        if steps.container and pool:  # It may reset the devices, so it must hold them all.
            step = replace(step, pool=pool.name, width=len(pool.devices))
        return Job(id=f"setup {number}: {step.argv[-1]}", est_time=0, steps=(step,))

    images = [steps.container.image_job()] if steps.container else []
    return (*images, *(job(n + 1, step) for n, step in enumerate(steps.preparations())))


class _WorkerJobs:
    def __init__(self, run: LaneRun, steps: LaneSteps, width: int, parts: Sequence[str]) -> None:
        self._steps, self._width, self._parts = steps, width, parts
        # With one seed, a set of parameters has the same order, and so the same ids, everywhere.
        seed = run.lane.env.get("PYTHONHASHSEED", os.environ.get("PYTHONHASHSEED", ""))
        self._env = {"PYTHONHASHSEED": seed if seed.isdigit() else str(random.randrange(1, 2**32))}

    def job(
        self,
        id: str,
        kind: WorkerRequirements,
        width: int | None,
        pipes: Path,
        crashes: Collection[str],
    ) -> Job:
        step = self._steps.pytest(
            width or self._width,
            (),
            worker=f"{_PIPES}/{pipes.name}" if self._steps.container else pipes,
            crashes=sorted(crashes),
            part=() if kind.reports else self._parts,
            combine=[True] if kind.reports else (),
        )
        step = replace(step, env=step.env | self._env, worker=True)
        step = self._steps.placed(step, (), [f"{pipes.parent}:{_PIPES}"])
        return Job(id=id, est_time=0, steps=(step,), locks=kind.locks, exclusive=kind.exclusive)


class _Estimates:
    """The expected times of files. The history is from this host, so it wins over `durations`."""

    def __init__(self, lane: Lane, root: Path, records: Records, backend: str) -> None:
        self._root, self._folder = root, root / lane.cwd
        self._durations = read_durations(self._folder / lane.durations)
        self._measured = {
            key.job: statistics.median(passes[:RECENT_PASSES])
            for key, own in records.items()
            if key.backend == backend
            and (passes := [r.duration_s for r in own if r.status.succeeded])
        }

    def __call__(self, tests: Mapping[str, Sequence[str]]) -> dict[str, float]:
        from_folder = {os.path.relpath(self._root / file, self._folder): file for file in tests}
        seconds: dict[str, float] = {}
        for file, names, time in located(self._durations.items(), from_folder):
            name = from_folder[file]
            seconds[name] = seconds.get(name, 0) + time
            if names:
                seconds[f"{name}::{names}"] = time
        return seconds | {file: self._measured[file] for file in tests if file in self._measured}
