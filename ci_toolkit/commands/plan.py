import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click

from ci_toolkit.commands import options
from ci_toolkit.commands.output import print_json, stdout_screen, warn
from ci_toolkit.config import load_config
from ci_toolkit.lanes.items import lane_items, parts_for, workers_on
from ci_toolkit.model.config import Config
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.item import Item
from ci_toolkit.partition import Plan
from ci_toolkit.pipelines.items import cell_items, lay_out
from ci_toolkit.plan import split
from ci_toolkit.registry.configured import scan_configured
from ci_toolkit.repo.writing import writing
from ci_toolkit.reports.text import columns, duration
from ci_toolkit.services.github import MATRIX_LIMIT
from ci_toolkit.suites.items import Targets, find_files
from ci_toolkit.suites.sizing import fewest_parts, files_at_once, seconds_in, wall_time


class _Split(NamedTuple):
    name: str
    plan: Plan
    items: list[Item]
    notes: tuple[str, ...] = ()
    #: How many items a host runs at once, and the time that it then takes for some ids.
    at_once: int = 1
    wall_time: Callable[[Sequence[str]], float] = lambda ids: 0


@click.command("plan")
@click.argument("suite", metavar="SUITE|LANE|PIPELINE", shell_complete=options.complete_suite)
@click.option("--parts", type=int, help="The number of parts.")
@click.option(
    "--target-time", metavar="20m", help="Make the fewest parts that each end in this time."
)
@click.option(
    "--devices-per-host", type=int, help="Each host's devices, for --target-time.  [default: 1]"
)
@click.option("--github-output", is_flag=True, help="Write the matrix to $GITHUB_OUTPUT.")
@options.suite_selection
@options.durations_file
@options.as_json
def command(
    suite: str,
    backend: str | None,
    nightly: bool,
    with_nightly: bool,
    labels: str | None,
    strict: bool,
    durations_file: Path | None,
    github_output: bool,
    as_json: bool,
    **flags: Any,
) -> int:
    """Show how a suite, lane or pipeline splits into parts. The split is the same on every host.

    \b
    Example:
      ci-toolkit plan runtime-1gpu --parts 4
    """
    if flags["parts"] is not None and flags["target_time"]:
        raise InputError("give --parts or --target-time, not both.")
    config = options.with_durations_file(load_config(), durations_file, [suite])
    targets = Targets(
        suites=[suite],
        backend=backend,
        nightly=nightly,
        with_nightly=with_nightly,
        labels=options.labels_asked_for(labels, config),
        strict=strict,
    )
    settings = config.settings
    is_suite = suite in settings.suites or suite not in {*settings.lanes, *settings.pipelines}
    if is_suite or any(r.suite == suite for r in scan_configured(config).registrations):
        found = _of_suite(config, targets, flags)
    else:
        found = (_of_lane if suite in settings.lanes else _of_pipeline)(config, suite, flags)
    name, plan, items, notes, at_once, wall = found
    if github_output:
        _write_matrix(plan)
    if as_json:
        listed = [
            {"part": name, "est_time": plan.est_times[name], "files": ids}
            for name, ids in plan.parts.items()
        ]
        print_json({"plan": plan.fingerprint, "parts": listed})
        return 0
    screen, by_id = stdout_screen(is_result=True), {item.id: item for item in items}
    screen.line(f"{name}, plan {plan.fingerprint}", "bold")
    for part, ids in plan.parts.items():
        line = f"part {part}: {len(ids)} file(s), {duration(plan.est_times[part])} estimated"
        if at_once > 1:
            line += f" in all; wall time {duration(wall(ids))}, with {at_once} at a time"
        screen.line(line)
        rows = [
            (
                f"{i.est_time:g}s",
                i.id if i.id.startswith(f"{i.path}:") else i.path,
                i.skip.text if i.skip else "",
            )
            for i in map(by_id.__getitem__, ids)
        ]
        screen.lines(columns(rows, "><<"), "  ")
    screen.lines(notes)
    return 0


def _of_suite(config: Config, targets: Targets, flags: dict[str, Any]) -> _Split:
    found = find_files(config, targets)
    for warning in found.warnings:
        warn(warning)
    settings = options.override(config.settings.suite(found.name), flags)
    if settings.target_time and flags["parts"] is None:
        plan, warnings = fewest_parts(found, settings, seconds_in(settings.target_time))
        for warning in warnings:
            warn(warning)
    else:
        plan = split(found.items(), settings.parts or 1)
    notes, at_once = (*found.notes, *filter(None, [found.why_none])), files_at_once(settings)

    def wall(ids: Sequence[str]) -> float:
        files = (r for r in map(found.by_id.__getitem__, ids) if r.disabled is None)
        return wall_time(sorted(files, key=lambda r: -r.est_time), settings, at_once)

    return _Split(found.name, plan, found.items(), notes, at_once, wall)


def _of_pipeline(config: Config, name: str, flags: dict[str, Any]) -> _Split:
    if flags["target_time"]:
        raise InputError(f"{name} is a pipeline, which has no target time. Give --parts.")
    pipeline = options.override(config.settings.pipelines[name], {"parts": flags["parts"]})
    items = cell_items(name, pipeline, config.root, lay_out(name, pipeline, config.root), None)
    return _Split(name, split(items, pipeline.parts or 1), items)


def _of_lane(config: Config, name: str, flags: dict[str, Any]) -> _Split:
    lane = options.override(
        config.settings.lanes[name],
        {"parts": flags["parts"], "durations": config.durations and str(config.durations)},
    )
    count = lane.parts or 1
    if flags["target_time"]:
        files = lane_items(name, lane, config.root, 1, listed=True)
        count = parts_for(
            files, lane, seconds_in(flags["target_time"]), flags["devices_per_host"] or 1
        )
    items = lane_items(name, lane, config.root, count, listed=True)
    advice = (
        f"There is no {lane.durations}, so every file counts as 1 s and the parts may be uneven. "
        f"Run `ci-toolkit lane {name} --store-durations`, and commit that file."
    )
    is_measured = (config.root / lane.cwd / lane.durations).exists()
    workers = workers_on(lane, flags["devices_per_host"] or 1)
    seconds = {item.id: item.est_time for item in items}

    def wall(ids: Sequence[str]) -> float:
        return sum(map(seconds.__getitem__, ids)) / workers

    return _Split(name, split(items, count), items, () if is_measured else (advice,), workers, wall)


def _write_matrix(plan: Plan) -> None:
    if len(plan.parts) > MATRIX_LIMIT:
        raise InputError(f"a GitHub matrix holds {MATRIX_LIMIT} jobs at most. Ask for fewer parts.")
    if not (path := os.environ.get("GITHUB_OUTPUT")):
        raise InputError("--github-output writes to the file in GITHUB_OUTPUT, which is not set.")
    matrix = json.dumps({"part": list(plan.parts)})
    with writing(Path(path)), open(path, "a") as output:
        output.write(f"matrix={matrix}\nparts={len(plan.parts)}\nplan={plan.fingerprint}\n")
