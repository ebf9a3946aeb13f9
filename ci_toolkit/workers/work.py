"""Builds the work of a spread lane: its pools, its set-up and its coordinator."""

import os
import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ci_toolkit.devices.pools import DevicePools
from ci_toolkit.history import History, Records
from ci_toolkit.inside import ASIDE_VARIABLE
from ci_toolkit.inside.probing.part import part_setting
from ci_toolkit.inside.probing.settings import ProbeSettings
from ci_toolkit.lanes.items import expected_files, maybe_named
from ci_toolkit.lanes.jobs import draft_work, other_files
from ci_toolkit.lanes.steps import LaneRun, LaneSteps
from ci_toolkit.model.config import Config, Lane
from ci_toolkit.model.job import Job, Pool, Step, Work
from ci_toolkit.model.test_ids import function_of
from ci_toolkit.partition import Part
from ci_toolkit.plan import PlanRequest, RunPlan, plan, split
from ci_toolkit.plan.order import RECENT_PASSES
from ci_toolkit.repo.durations import located, read_durations, read_peaks
from ci_toolkit.repo.paths import shown, state_folder
from ci_toolkit.repo.reading import read_bytes
from ci_toolkit.runner.mask import mask_of
from ci_toolkit.runner.probe_report import RootNames
from ci_toolkit.workers.collection import items_of
from ci_toolkit.workers.coordinator import WorkerCoordinator
from ci_toolkit.workers.jobs import ProcessJobs
from ci_toolkit.workers.placement import could_gain, place
from ci_toolkit.workers.rerun import RerunLines
from ci_toolkit.workers.settings import Spread

if TYPE_CHECKING:
    from ci_toolkit.reuse.session import ReuseSession

_COLD = "workers start cold, since each has a container of its own"


def spread_work(
    run: LaneRun,
    part: RunPlan,
    config: Config,
    pools: DevicePools,
    history: History,
    records: Records,
    request: PlanRequest,
    dry_run: bool,
    passes: "ReuseSession | None",
) -> Work:
    """`part` has the lane's files. `request` is for what can be decided only after collection."""
    work, lane = draft_work(run, part, config), run.lane
    if not work.jobs or run.skip:
        return work
    traced = passes if passes and passes.traces(run.name) else None
    placement = place(run, config, pools)._replace(isolates=bool(traced))
    backend, pool, width, workers, *_ = placement
    steps = LaneSteps(run, config, pool, {} if lane.container else pools.hidden(backend))
    planned, others = work.jobs[0], other_files(part)
    names = [part.part, *([request.chunk.part] if request.chunk else [])]
    cuts = tuple(cut for cut in map(Part.parse, names) if cut.count > 1 and lane.split_files)
    parts = () if lane.split_files else steps.part_of(part)
    if chunk := request.chunk:
        own = Part.parse(chunk.part)
        chunks = list(split(part.items, own.count).parts.values())
        parts += () if lane.split_files else (part_setting(chunks, own.index - 1, steps.cwd),)
        planned = replace(planned, id=chunk.ids[0])
        work = replace(work, part=chunk.part, planned={chunk.part: chunk.ids})
    is_part = bool(chunk) or len(part.planned) > 1
    processes = ProcessJobs(
        run, config, steps, placement, parts, is_part, traced.top if traced else ""
    )
    rerun = RerunLines(steps.rerun_words, processes.hash_seed, steps.joined)
    sample = steps.placed(steps.pytest(width, others, ProbeSettings(role="lane")), ())
    sample = replace(sample, packing=processes.packing)
    narrowed = run.narrowed or bool(request.failed_tests)
    planned = replace(
        planned, backend=backend, steps=(sample,), rerun=rerun.rerun(), narrowed=narrowed
    )
    work = replace(
        work,
        jobs=(planned,),
        pools=(*([pool] if pool else []), Pool.of_slots("cpu", 1 if pool else workers)),
        setup=_setup(steps, pool, partial(traced.trace_of, run.name) if traced else None),
        rules=steps.rules,
        urls=steps.urls,
        limit=workers,
        notes=(placement.describe(), *[_COLD] * bool(steps.container and workers > 1)),
        warnings=tuple(pools.warnings),
    )
    if run.info_only:
        return replace(work, jobs=(replace(planned, steps=(processes.info_only(),)),))
    peaks = {}
    if placement.shares:  # The history is from this host, so it wins.
        peaks = read_peaks(config.root / lane.cwd / lane.durations)
        peaks |= {key.test: mb for key, mb in history.test_peaks().items() if key.suite == run.name}
    explains_reuse = dry_run and request.decide
    is_listed = lane.locks or lane.exclusive or explains_reuse
    expected = expected_files(lane, config.root) if is_listed else ()
    spread = Spread(
        run=run,
        planned=planned,
        placement=placement,
        processes=processes,
        # The Docker engine is known to see the checkout, but not our temporary folder.
        pipes_under=state_folder(config.root) if steps.container else None,
        reports_to=_reports_folder(run, config) if steps.container else None,
        names=RootNames(replace(sample, cwd=steps.cwd), config.root),
        mask=mask_of(work, os.environ),
        estimates=_Estimates(lane, config.root, records, backend),
        durations=_Estimates(lane, config.root, {}, backend),
        expected_files=[
            shown(Path(steps.cwd, file), config.root) for file in expected if file not in others
        ],
        quarantine=steps.quarantine,
        rerun=rerun,
        request=replace(request, chunk=None),
        passes=passes,
        is_part=is_part,
        cuts=cuts,
        selection=" --failed" * bool(request.failed_tests)
        + f" seed={processes.hash_seed}" * bool(cuts),
        peaks=peaks,
        could_gain=partial(could_gain, placement, run, pools),
        is_defined=partial(_is_defined, config.root),
        container_cpu=steps.container.cpu_seconds if steps.container else None,
    )
    if explains_reuse:
        items = items_of(maybe_named(spread.expected_files, run, config.root), planned)
        files = plan(items, PlanRequest(decide=request.decide)).items
        said = ((f.id, [f"reused: {f.skip.text}"] if f.skip else f.notes) for f in files)
        lines = sorted(f"{file}: {note}" for file, notes in said for note in notes)
        work = replace(work, notes=(*work.notes, *lines))
    return replace(work, coordinator=partial(WorkerCoordinator, spread))


def split_for_slurm(part: RunPlan, split_files: bool, work: Work, count: int) -> Work:
    """The work with a job for each Slurm task, which spreads its own files over its own devices."""
    (job,) = work.jobs
    times = split(part.items, min(count, len(part.items))).est_times.items()
    if split_files:
        times = {f"{n + 1}/{count}": job.est_time / count for n in range(count)}.items()
    return replace(
        work, jobs=tuple(replace(job, id=f"{job.id}[{c}]", est_time=s) for c, s in times)
    )


def _is_defined(root: Path, test: str) -> bool:
    file, *names = function_of(test).split("::")
    if not (names and (root / file).is_file()):
        return (root / file).exists()
    source = read_bytes(root / file)
    return all(re.search(rb"\b%s\b" % re.escape(name.encode()), source) for name in names)


def _reports_folder(run: LaneRun, config: Config) -> Path:
    aside = run.task or os.environ.get(ASIDE_VARIABLE)
    return Path(aside, "reports") if aside else config.root


def _setup(
    steps: LaneSteps, pool: Pool | None, trace_of: Callable[[str], str] | None
) -> tuple[Job, ...]:
    def job(number: int, step: Step) -> Job:
        if steps.container and pool:  # A set-up may reset the devices, so it holds them all.
            step = replace(step, pool=pool.name, width=len(pool.devices))
        return Job(id=f"setup {number}: {step.shown}", est_time=0, steps=(step,))

    images = [steps.container.image_job()] if steps.container else []
    return (*images, *(job(n + 1, step) for n, step in enumerate(steps.preparations(trace_of))))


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
