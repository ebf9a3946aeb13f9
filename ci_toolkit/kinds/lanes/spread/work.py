"""Builds the work of a spread lane: its pool, its set-up, and the job of each worker."""

import os
import random
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ci_toolkit.devices.pools import DevicePools, cpu_count
from ci_toolkit.history import Records
from ci_toolkit.inside.probing.part import share_setting
from ci_toolkit.kinds.lanes.items import expected_files
from ci_toolkit.kinds.lanes.jobs import other_files, outline
from ci_toolkit.kinds.lanes.spread.coordinator import SpreadCoordinator
from ci_toolkit.kinds.lanes.spread.outcomes import Needs
from ci_toolkit.kinds.lanes.spread.settings import Spread
from ci_toolkit.kinds.lanes.steps import LaneRun, LaneSteps, container_of
from ci_toolkit.model.config import Config, Lane
from ci_toolkit.model.item import Decision, Item
from ci_toolkit.model.job import Job, Pool, Step, Work
from ci_toolkit.plan import RunPlan, Share, split
from ci_toolkit.plan.order import RECENT_PASSES
from ci_toolkit.repo.durations import located, read_durations
from ci_toolkit.repo.paths import shown, state_folder
from ci_toolkit.runner.mask import Mask
from ci_toolkit.runner.probe_report import RootNames

#: Where a container sees the pipes.
_PIPES = "/tmp/ci-workers"


class Earlier(NamedTuple):
    """What is known from earlier runs."""

    records: Records
    #: The tests to run, if not all.
    only: Collection[str] | None = None
    #: Says whether a stored pass holds for a file.
    decide: Callable[[Item], Decision | None] | None = None
    #: The plan is to say that for each file that is expected.
    explains: bool = False


def spread_work(
    run: LaneRun,
    plan: RunPlan,
    config: Config,
    pools: DevicePools,
    earlier: Earlier,
    share: Share | None = None,
) -> Work:
    """`share` is the chunk that this process runs, if it is a Slurm task."""
    work, lane = outline(run, plan, config), run.lane
    if not work.jobs or run.skip:
        return work
    backend, pool, width = _devices(run, config, pools)
    workers = (
        min(len(pool.devices) // width, lane.jobs or 4096) if pool else lane.jobs or cpu_count()
    )
    hidden = {} if lane.container else pools.hidden(backend)
    steps = LaneSteps(run, config, pool, hidden)
    parts, planned = steps.share_of(plan), work.jobs[0]
    if share:
        index, count = map(int, share.part.split("/"))
        parts.append(
            share_setting(list(split(plan.items, count).parts.values()), index - 1, steps.cwd)
        )
        planned = replace(planned, id=share.ids[0])
        work = replace(work, part=share.part, planned={share.part: share.ids})
    builder = _WorkerJobs(run, steps, width, parts)
    sample = steps.placed(steps.pytest(width, other_files(plan)), ())
    planned = replace(
        planned,
        backend=backend,
        steps=(sample,),
        rerun=steps.rerun(),
        narrowed=run.narrowed or bool(earlier.only),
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
    expected = expected_files(lane, config.root) if lane.locks or lane.exclusive else ()
    others = other_files(plan)

    def decide(file: str) -> Decision | None:
        item = Item(id=file, path=file, est_time=0, suite=run.name, backend=backend)
        return earlier.decide(item) if earlier.decide else None

    if earlier.explains and earlier.decide:
        own = (f for f in expected_files(lane, config.root) if f not in others)
        decisions = {file: decide(shown(Path(steps.cwd, file), config.root)) for file in own}
        lines = (
            f"{f}: {'' if d.reusable else 'not '}reused: {d.why}" for f, d in decisions.items() if d
        )
        work = replace(work, notes=(*work.notes, *lines))
    spread = Spread(
        lane=lane,
        planned=planned,
        workers=workers,
        widens=bool(widens),
        worker_job=builder.job,
        # The Docker engine is known to see the checkout, but not our temporary folder.
        pipes_under=state_folder(config.root) if steps.container else None,
        names=RootNames(replace(sample, cwd=steps.cwd), config.root),
        mask=Mask.of(work, os.environ),
        estimates=_Estimates(lane, config.root, earlier.records, backend),
        expected_files=[
            shown(Path(steps.cwd, f), config.root) for f in expected if f not in others
        ],
        quarantine=steps.quarantine,
        rerun=steps.rerun,
        only=earlier.only,
        decide=decide,
        narrowed=run.narrowed,
    )
    return replace(work, coordinator=SpreadCoordinator(spread))


def in_chunks(work: Work, plan: RunPlan, count: int) -> Work:
    """The work with a job for each Slurm task, which spreads its own files over its own devices."""
    chunks, (job,) = split(plan.items, min(count, len(plan.items))), work.jobs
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
        self, id: str, needs: Needs, width: int | None, pipes: Path, crashes: Collection[str]
    ) -> Job:
        step = self._steps.pytest(
            width or self._width,
            (),
            worker=f"{_PIPES}/{pipes.name}" if self._steps.container else pipes,
            crashes=sorted(crashes),
            part=() if needs.reports else self._parts,
            combine=[True] if needs.reports else (),
        )
        step = self._steps.placed(
            replace(step, env=step.env | self._env), (), [f"{pipes.parent}:{_PIPES}"]
        )
        return Job(id=id, est_time=0, steps=(step,), locks=needs.locks, exclusive=needs.exclusive)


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
