"""The way from a lane to its verdict, for `lane` and `pytest`: plan, build the work, and run it."""

import os
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ci_toolkit.commands import options
from ci_toolkit.commands.options.lanes import LaneFlags
from ci_toolkit.commands.options.pytest_words import (
    INFORMING,
    NEED_NO_DEVICE,
    command_line,
    has_any,
)
from ci_toolkit.commands.output import say, stdout_screen
from ci_toolkit.commands.running import caches, reuse
from ci_toolkit.commands.running.execution import Destination, inform, run_work
from ci_toolkit.commands.running.history import RECENT_RUNS, earlier_run, history_of
from ci_toolkit.config.no_effect import without_effect
from ci_toolkit.devices.pools import DevicePools
from ci_toolkit.history import Records, Unsettled
from ci_toolkit.lanes.commands import asks_for_single_tests, narrows
from ci_toolkit.lanes.durations import store_durations
from ci_toolkit.lanes.items import expected_files, lane_items, names_only_some, narrowed_to_paths
from ci_toolkit.lanes.jobs import draft_work, lane_work
from ci_toolkit.lanes.steps import LaneRun
from ci_toolkit.model.config import A_YEAR, Config
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.job import Work
from ci_toolkit.model.result import Cause, Reason, Run
from ci_toolkit.partition import Part
from ci_toolkit.plan import PlanRequest, RunPlan, plan
from ci_toolkit.plan.failed import failed_tests, failed_tests_in

if TYPE_CHECKING:
    from ci_toolkit.reuse.session import ReuseSession


def run_lane(run: LaneRun, config: Config, own: LaneFlags, to: Destination) -> int:
    run = _with_arguments(run, config, own, to)
    lane, part = run.lane, Part.parse(own.part)
    is_listed = lane.spread and (to.submits or bool(to.task))
    selected = narrowed_to_paths(run, config.root)
    items = lane_items(run.name, selected, config.root, part.count, is_listed)
    planned = plan(items, PlanRequest(part=part))
    pools = DevicePools(own.device_ids, os.environ, to.only_plans, config.settings)
    pools.warnings += without_effect(config, {run.name: lane}, options.typed_flags())
    pools.warnings += _warnings_about_coverage()
    in_chunks = passes = None
    if run.by_test:
        from ci_toolkit.workers.work import split_for_slurm

        work, passes = _spread_work(run, planned, config, pools, own, to)
        in_chunks = partial(split_for_slurm, planned, lane.split_files) if lane.spread else None
        if run.info_only and not to.dry_run and any(job.skip is None for job in work.jobs):
            return inform(work, config.root)
    else:
        work = lane_work(run, planned, config, pools)
        if chunk := to.chunk:
            work = replace(work, part=chunk.part, planned={chunk.part: chunk.ids})

    def afterwards(ended: Run, folder: Path) -> None:
        if own.store and any(r.cases or r.cause is Cause.DESELECTED for r in ended.results):
            files = set(expected_files(lane, config.root))
            say(store_durations(lane, config.root, files, ended, run.narrowed))

    if to.dry_run:
        work = replace(work, notes=(*work.notes, _time_limits(run)))
    work = replace(work, narrowed=run.narrowed or names_only_some(run, config.root))
    work = caches.added_to(work, config, {run.name: lane}, pools, to.out, passes)
    return run_work(work, config, to, afterwards, lane.width, in_chunks)


def _time_limits(run: LaneRun) -> str:
    lane = run.lane
    whole = "none" if lane.timeout == A_YEAR else f"{lane.timeout:g} s"
    each = f", and {lane.test_timeout:g} s for each test" if lane.test_timeout else ""
    return f"time limit: {whole} for all tests{each}"


def _warnings_about_coverage() -> list[str]:
    """`coverage run -m ci_toolkit pytest` is what becomes of `coverage run -m pytest`."""
    follows_children = {"COVERAGE_PROCESS_START", "COVERAGE_PROCESS_CONFIG"} & os.environ.keys()
    if follows_children or not ("coverage" in sys.modules and os.environ.get("COVERAGE_RUN")):
        return []
    fix = "Drop it, install pytest-cov, and pass --cov."
    return [f"`coverage run` measures only ci-toolkit, and none of the tests. {fix}"]


def _with_arguments(run: LaneRun, config: Config, own: LaneFlags, to: Destination) -> LaneRun:
    """Applies what pytest's arguments and our flags ask of the lane."""
    lane, words, line = run.lane, run.pytest_args, command_line()
    if run.by_test:
        from ci_toolkit.workers.rerun import REPLAY_SUFFIX

        if is_replay := bool(own.failed_from and own.failed_from.suffix == REPLAY_SUFFIX):
            lane = replace(lane, enable_retry=False, split_files=False)
        if has_any(words, NEED_NO_DEVICE) and not lane.container:
            lane = replace(lane, backend="cpu", devices=None)
        run = replace(
            run,
            info_only=has_any(words, INFORMING) and not to.submits,
            is_replay=is_replay,
            terminal=stdout_screen().terminal,
            task=to.task,
            our_flags=line.our_flags,
            flag_clash=line.clash,
        )
    if interactive := own.interactive or options.opens_a_debugger(words):
        if lane.container or to.submits:
            raise InputError(
                "a test in a container or under Slurm cannot have this terminal. Run it on this "
                "host, or use --shell."
            )
        lane = replace(lane, jobs=1, timeout=A_YEAR, test_timeout=None, exit_wait=0)
    if path := options.with_durations_file(config, own.durations_file, [None]).durations:
        lane = replace(lane, durations=str(path))
    return replace(run, lane=lane, interactive=interactive, narrowed=narrows(lane, words))


def _spread_work(
    run: LaneRun,
    planned: RunPlan,
    config: Config,
    pools: DevicePools,
    own: LaneFlags,
    to: Destination,
) -> "tuple[Work, ReuseSession | None]":
    from ci_toolkit.workers.work import spread_work

    history, tables = history_of(config.root), {run.name: run.lane}
    records = history.records([run.name], newest=RECENT_RUNS)
    is_single = run.is_replay or asks_for_single_tests(run.pytest_args)
    applies = not (is_single or run.interactive or run.info_only or to.submits)
    passes = reuse.session(
        config, "lane", tables, pools, to.out, own.reuse_audit, applies, run.pytest_args
    )
    if to.submits and own.failed and not own.failed_from:
        raise InputError("the tasks of --slurm cannot share one history. Use --failed-from DIR.")
    failed = _failed(run, planned, config, own, records)
    request = PlanRequest(
        failed_tests=failed, chunk=to.chunk, decide=passes.decide if passes else None
    )
    if failed == {}:
        run = replace(run, skip=Reason(Cause.DESELECTED, "no test failed last time"))
    work = spread_work(run, planned, config, pools, history, records, request, to.dry_run, passes)
    if failed is None and (own.failed or own.failed_from):
        why = "the earlier run was cut short, or failed outside its tests"
        work = replace(work, notes=(*work.notes, f"every test runs, since {why}"))
    return reuse.listening(work, passes), passes


def _failed(
    run: LaneRun, planned: RunPlan, config: Config, own: LaneFlags, records: Records
) -> Unsettled | None:
    """The tests that --failed, --failed-from or a replay keeps. None stands for all."""
    from ci_toolkit.workers.rerun import read_replay

    if own.failed_from and run.is_replay:
        return Unsettled(dict.fromkeys(read_replay(own.failed_from), "absent"))
    if own.failed_from:
        return failed_tests_in(earlier_run(own.failed_from, run.name))
    if not own.failed or not (jobs := draft_work(run, planned, config).jobs):
        return None
    history = history_of(config.root)
    unsettled = history.unsettled_tests(run.name)
    if history.doubts_about([run.name]):
        return None
    return failed_tests(jobs[0].id, records, unsettled)
