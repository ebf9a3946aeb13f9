"""What `lane` and `pytest` share: their flags, and the way from a lane to its verdict."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
from msgspec.structs import replace

from ci_toolkit.commands import options
from ci_toolkit.commands.options.pytest_words import (
    INFORMING,
    NEED_NO_DEVICE,
    FlagIsTheirs,
    command_line,
    has_any,
)
from ci_toolkit.commands.output import say, stdout_screen
from ci_toolkit.commands.running import caches, execution, reuse, slurm
from ci_toolkit.commands.running.history import RECENT_RUNS, earlier_run, history_of
from ci_toolkit.config.no_effect import without_effect
from ci_toolkit.devices.pools import DevicePools
from ci_toolkit.history import Records, Unsettled
from ci_toolkit.lanes.durations import store_durations
from ci_toolkit.lanes.items import (
    expected_files,
    lane_items,
    names_only_some,
    narrowed_to_paths,
)
from ci_toolkit.lanes.jobs import draft_work, lane_work
from ci_toolkit.lanes.steps import LaneRun
from ci_toolkit.model.config import A_YEAR, Config, Lane
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.result import Cause, Reason, Run
from ci_toolkit.partition import Part
from ci_toolkit.plan import PlanRequest, RunPlan, plan
from ci_toolkit.plan.failed import failed_tests, failed_tests_in

#: With these, pytest runs only some of a file's tests.
NARROWING = ("-k", "--deselect", "--lf", "--last-failed", "--sw", "--stepwise")
_SPREAD_KEYS = (
    "jobs",
    "test_timeout",
    "enable_retry",
    "locks",
    "exclusive",
    "reuse",
    "split_files",
)
_SPREAD_FLAGS = (*_SPREAD_KEYS, "devices_per_worker", "failed", "failed_from", "reuse_audit")


class LaneFlags(NamedTuple):
    """The flags of `lane` and `pytest` that do not stand for a config key."""

    part: str | None
    device_ids: str | None
    failed: bool
    failed_from: Path | None
    interactive: bool
    durations_file: Path | None
    store: bool
    cluster: slurm.SlurmOptions
    out: Path | None
    dry_run: bool
    reuse_audit: bool

    @classmethod
    def taken_from(cls, flags: dict[str, Any]) -> "LaneFlags":
        return cls(*map(flags.pop, cls._fields))


flags = options.together(
    options.part,
    options.setting(
        "--split-files/--no-split-files", help="Cut a file that is longer than a part, by test."
    ),
    options.device_ids,
    options.setting(
        "--devices-per-worker", type=int, help="The devices for each pytest worker.  [default: 1]"
    ),
    options.setting("--jobs", type=int, help="Start at most this many pytest workers."),
    options.setting("--test-timeout", type=float, help="The time limit for each test, in seconds."),
    options.retry,
    reuse.flags,
    caches.flag,
    options.failed,
    options.failed_from,
    options.interactive,
    options.durations_file,
    click.option(
        *("--store-durations", "store"),
        is_flag=True,
        help="Write the measured times to the durations file, which balances the parts.",
    ),
    options.lease_timeout,
    options.unrun_and_exit_wait,
    slurm.flags,
    options.out,
    options.dry_run,
)


def configured(name: str, lane: Lane, flags: Mapping[str, Any]) -> Lane:
    """The lane with the flags in place of its keys."""
    keys = dict(flags, devices=flags["devices_per_worker"])
    del keys["devices_per_worker"]
    if lane.spread if keys.get("spread") is None else keys["spread"]:
        return options.override(lane, keys)
    # A variable such as CI_TOOLKIT_JOBS may be set for a whole workflow, and meant for its suites.
    typed = [name for name in _SPREAD_FLAGS if name in options.typed_flags()]
    if keys.get("spread") is None:
        typed += (key for key in _SPREAD_KEYS if getattr(lane, key) != getattr(Lane(), key))
    if typed:
        raise InputError(
            f"lane {name} is one pytest process, so {typed[0]} would do nothing. "
            "Add --spread, or set spread = true."
        )
    return options.override(
        lane, {key: keys[key] for key in keys if key not in (*_SPREAD_FLAGS, "devices")}
    )


def is_narrowed(words: Sequence[str], by: tuple[str, ...] = NARROWING) -> bool:
    return any(word.startswith(by) or "::" in word for word in words)


def run_lane(run: LaneRun, config: Config, own: LaneFlags) -> int:
    line = command_line()
    try:
        return _run(replace(run, our_flags=line.our_flags, flag_clash=line.clash), config, own)
    except FlagIsTheirs as theirs:
        keys = {
            flag.removeprefix("--").removeprefix("no-").replace("-", "_") for flag in theirs.flags
        }
        run = replace(
            run,
            lane=replace(run.lane, **dict.fromkeys(keys, False)),
            pytest_args=theirs.pytest_args,
            rerun=[word for word in run.rerun if word not in theirs.flags],
        )
        return _run(run, config, own)


def _run(run: LaneRun, config: Config, own: LaneFlags) -> int:
    replayed = None
    if run.lane.spread:
        run, replayed = _for_spreading(run, own)
    if own.interactive or options.opens_a_debugger(run.pytest_args):
        run = _for_debugging(run, own)
    if path := options.with_durations_file(config, own.durations_file, [None]).durations:
        run = replace(run, lane=replace(run.lane, durations=str(path)))
    lane, cluster, part = run.lane, own.cluster, Part.parse(own.part)
    in_slurm = cluster.submitting or bool(cluster.task)
    items = lane_items(
        run.name,
        narrowed_to_paths(run, config.root),
        config.root,
        part.count,
        listed=lane.spread and in_slurm,
    )
    planned = plan(items, PlanRequest(part=part))
    only_plans = own.dry_run or cluster.submitting
    pools = DevicePools(own.device_ids, os.environ, only_plans, config.settings)
    pools.warnings += without_effect(config, {run.name: lane}, options.typed_flags())
    in_chunks = passes = None
    if lane.spread:
        from ci_toolkit.workers import work as spread

        records = history_of(config.root).records([run.name], newest=RECENT_RUNS)
        is_whole = not (
            run.narrowed or run.interactive or cluster.submitting or run.informs or replayed
        )
        passes = reuse.session(
            config,
            "lane",
            {run.name: lane},
            pools,
            own.out,
            own.reuse_audit,
            is_whole,
            run.pytest_args,
        )
        request = PlanRequest(
            failed_tests=replayed or _failed(run, planned, config, own, records),
            chunk=cluster.chunk,
            decide=passes.decide if passes else None,
        )
        if request.failed_tests == {}:
            run = replace(run, skip=Reason(Cause.DESELECTED, "no test failed last time"))
        known = spread.Known(records, history_of(config.root).test_peaks)
        work = spread.spread_work(run, planned, config, pools, known, request, own.dry_run)
        work = reuse.listening(work, passes)
        if run.informs and work.jobs and not (own.dry_run or run.skip):
            return execution.inform(work, config.root)
        in_chunks = partial(spread.in_chunks, work, planned, lane.split_files)
    else:
        work = lane_work(run, planned, config, pools)
        if chunk := cluster.chunk:
            work = replace(work, part=chunk.part, planned={chunk.part: chunk.ids})

    def afterwards(ended: Run, folder: Path) -> None:
        if own.store and any(r.cases or r.cause is Cause.DESELECTED for r in ended.results):
            files = set(expected_files(lane, config.root))
            say(store_durations(lane, config.root, files, ended, run.narrowed))

    work = replace(work, narrowed=run.narrowed or names_only_some(run, config.root))
    work = caches.added_to(work, config, {run.name: lane}, pools, own.out, passes)
    width = lane.devices if isinstance(lane.devices, int) else 1
    status = cluster.run_work(work, config, own.out, own.dry_run, width, afterwards, in_chunks)
    if work.coordinator and work.coordinator.wrong_usage:
        raise work.coordinator.wrong_usage
    return status


def _for_spreading(run: LaneRun, own: LaneFlags) -> tuple[LaneRun, Unsettled | None]:
    """Applies what pytest's arguments ask of us. It also returns a replay's tests."""
    from ci_toolkit.workers.rerun import REPLAY_SUFFIX, read_replay

    lane, replayed = run.lane, None
    if own.failed_from and own.failed_from.suffix == REPLAY_SUFFIX:
        replayed = Unsettled(dict.fromkeys(read_replay(own.failed_from), "absent"))
        lane = replace(lane, jobs=1, enable_retry=False, split_files=False)
    if has_any(run.pytest_args, NEED_NO_DEVICE) and not lane.container:
        lane = replace(lane, backend="cpu", devices=None)
    changed = replace(
        run,
        lane=lane,
        informs=has_any(run.pytest_args, INFORMING) and not own.cluster.submitting,
        is_replay=bool(replayed),
        terminal=stdout_screen().terminal,
        task=own.cluster.task,
    )
    return changed, replayed


def _for_debugging(run: LaneRun, own: LaneFlags) -> LaneRun:
    """Changes the lane for a debugger: one process, and no time limits."""
    if run.lane.container or own.cluster.submitting:
        raise InputError(
            "a test in a container or under Slurm cannot have this terminal. Run it on this host, "
            "or use --shell."
        )
    lane = replace(run.lane, jobs=1, timeout=A_YEAR, test_timeout=None, exit_wait=0)
    return replace(run, lane=lane, interactive=True)


def _failed(
    run: LaneRun, planned: RunPlan, config: Config, own: LaneFlags, records: Records
) -> Unsettled | None:
    if own.failed_from:
        return failed_tests_in(earlier_run(own.failed_from, run.name))
    if not own.failed or not (jobs := draft_work(run, planned, config).jobs):
        return None
    if own.cluster.submitting:
        raise InputError("the tasks of --slurm cannot share one history. Use --failed-from DIR.")
    history = history_of(config.root)
    unsettled = history.unsettled_tests(run.name)
    if history.doubts_about([run.name]):
        return None
    return failed_tests(jobs[0].id, records, unsettled)
