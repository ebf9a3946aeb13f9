import os
from pathlib import Path
from typing import Any

import click

from ci_toolkit.commands import options
from ci_toolkit.commands.options import setting
from ci_toolkit.commands.options.out_folder import RunCommand
from ci_toolkit.commands.output import say, warn
from ci_toolkit.commands.running import caches, reuse
from ci_toolkit.commands.running.execution import Destination, run_work, with_destination
from ci_toolkit.commands.running.history import history_of, recent_records
from ci_toolkit.config import load_config
from ci_toolkit.config.named_files import named_files
from ci_toolkit.config.no_effect import without_effect
from ci_toolkit.devices.pools import DevicePools
from ci_toolkit.model.errors import named
from ci_toolkit.model.result import Run
from ci_toolkit.partition import Part
from ci_toolkit.pipelines.durations import check_can_store, store_step_times
from ci_toolkit.pipelines.items import cell_items, lay_out
from ci_toolkit.pipelines.jobs import HOST_MODES, PipelineJobs
from ci_toolkit.plan import PlanRequest, plan
from ci_toolkit.repo.changes import Changes
from ci_toolkit.repo.paths import state_folder


@click.command("pipeline", cls=RunCommand)
@click.argument("name")
@click.option("--arch", "archs", multiple=True, help="Run only this arch.")
@click.option("--mode", "modes", multiple=True, help="Run only this mode.")
@click.option(
    "--example", "folders", multiple=True, metavar="FOLDER", help="Run only this example."
)
@options.keyword
@options.part
@options.failed
@options.changed_since
@options.device_ids
@click.option("--npu-slots", type=click.IntRange(1, 4096), help="Use this many devices.")
@options.allow_cpu
@options.container
@setting("--jobs", type=int, help="The most builds and checks at once. 1 runs one step at a time.")
@setting("--cpu-run-slots", type=int, help="The most runs at once that need no device.")
@setting("--timeout", type=float, help="Seconds for a device or simulator step.  [default: 1800]")
@setting("--cpu-run-timeout", type=float, help="Seconds for a run in cpu mode.  [default: 300]")
@setting("--build-timeout", type=float, help="Seconds for a build or a check.  [default: 1800]")
@setting("--keep-artifacts/--no-keep-artifacts", help="Keep the build folders of passing cells.")
@click.option(
    "--store-durations", "store", is_flag=True, help="Write the step times to its `durations` file."
)
@options.max_fail
@options.reuse
@options.compile_cache
@options.lease_timeout
@with_destination
def command(
    name: str,
    archs: tuple[str, ...],
    modes: tuple[str, ...],
    folders: tuple[str, ...],
    keyword: str | None,
    part: str | None,
    failed: bool,
    changed_since: str | None,
    device_ids: str | None,
    npu_slots: int | None,
    to: Destination,
    reuse_audit: bool,
    store: bool,
    **flags: Any,
) -> int:
    """Build, run and verify examples, with the three stages overlapping.

    \b
    Example:
      ci-toolkit pipeline presmoke --mode npu --jobs 16
    """
    config, own_part = load_config(), Part.parse(part)
    pipeline = options.override(named("pipeline", name, config.settings.pipelines), flags)
    if store:
        check_can_store(name, pipeline, config.root, own_part)
    cells = lay_out(name, pipeline, config.root, archs, modes)
    unchanged = Changes(config.root, changed_since, warn).why_skip(
        pipeline.paths, named_files(config, pipeline)
    )
    items = cell_items(name, pipeline, config.root, cells, unchanged)
    pools = DevicePools(device_ids, os.environ, to.only_plans, config.settings)
    pools.warnings += without_effect(config, {name: pipeline}, options.typed_flags())
    for mode in set(modes or pipeline.modes) - set(HOST_MODES):
        if npu_slots:
            pools.limit(mode, npu_slots)
    applies = not (to.submits or pipeline.keep_artifacts)
    passes = reuse.session(
        config, "pipeline", {name: pipeline}, pools, to.out, reuse_audit, applies
    )
    request = PlanRequest(
        keyword=keyword,
        paths={os.path.normpath(folder) for folder in folders},
        if_none=f"no cell of {name} matches -k or --example. --dry-run lists them all.",
        part=own_part,
        failed=failed,
        doubts=history_of(config.root).doubts_about([name]) if failed else (),
        chunk=to.chunk,
        decide=passes.decide if passes else None,
    )
    again = options.rerun_flags("archs", "modes", "folders", "keyword", "part")
    jobs = PipelineJobs(name, pipeline, cells, config, pools)
    work = jobs.work(plan(items, request, recent_records(config.root, items), jobs.order), again)
    if not to.dry_run:
        state_folder(config.root)

    def afterwards(ended: Run, folder: Path) -> None:
        if store:
            say(store_step_times(pipeline, config.root, ended))

    work = reuse.listening(work, passes)
    work = caches.added_to(work, config, {name: pipeline}, pools, to.out, passes)
    return run_work(work, config, to, afterwards, npu_slots or 1)
