import os
import shlex
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from ci_toolkit.commands.wiring import options
from ci_toolkit.commands.wiring.execution import run_work
from ci_toolkit.commands.wiring.out_folder import RunCommand
from ci_toolkit.commands.wiring.output import say, warn
from ci_toolkit.config import load_config
from ci_toolkit.devices.pools import DevicePools
from ci_toolkit.kinds.lanes.durations import store_durations
from ci_toolkit.kinds.lanes.items import expected_files, lane_items
from ci_toolkit.kinds.lanes.jobs import LaneRun, lane_work
from ci_toolkit.model.errors import InputError, named
from ci_toolkit.model.result import Cause, Run
from ci_toolkit.partition import Part
from ci_toolkit.plan import PlanRequest, plan
from ci_toolkit.repo.changes import Changes
from ci_toolkit.services.containers.shell import shell_in

#: With these, pytest runs only some of a file's tests.
_NARROWING = ("-k", "-m", "--deselect", "--lf", "--last-failed")


@click.command("lane", cls=RunCommand, context_settings={"ignore_unknown_options": True})
@click.argument("name")
@click.argument("passed_on", nargs=-1, type=click.UNPROCESSED, metavar="[-- PYTEST ARGS]")
@options.part
@options.changed_since
@options.device_ids
@options.allow_cpu
@options.container
@click.option("--image", help="Use this image for the container.")
@click.option("--shell", is_flag=True, help="Open a shell in the container instead.")
@click.option(
    "--store-durations", "store", is_flag=True, help="Update the file that --part splits by."
)
@options.setting("--timeout", type=float, help="Seconds for the tests.  [default: 1800]")
@options.lease_timeout
@options.unrun_and_exit_wait
@options.out
@options.dry_run
def command(
    name: str,
    passed_on: tuple[str, ...],
    part: str | None,
    changed_since: str | None,
    device_ids: str | None,
    image: str | None,
    shell: bool,
    store: bool,
    out: Path | None,
    dry_run: bool,
    **flags: Any,
) -> int:
    """Run one pytest invocation, on the host or in a container.

    \b
    Example:
      ci-toolkit lane tpu-tests -- -k attention
    """
    config = load_config()
    lane = options.override(named("lane", name, config.settings.lanes), flags)
    if (shell or image) and not lane.container:
        raise InputError(f"lane {name} runs on the host. Add --container NAME.")
    if image and lane.container:
        own = named("container", lane.container, config.settings.containers)
        containers = {lane.container: replace(own, image=image, dockerfile=None)}
        config = replace(config, settings=replace(config.settings, containers=containers))
    given = {
        "--part": part,
        "--devices": device_ids,
        "--container": flags["container"],
        "--image": image,
    }
    again = [
        *options.repeated(given, flags["allow_cpu"]),
        *(["--", *passed_on] if passed_on else []),
    ]
    run = LaneRun(
        name=name,
        lane=lane,
        pytest_args=passed_on,
        skip=Changes(config.root, changed_since, warn).why_skip(lane.paths),
        shell_name=f"ci-toolkit-{os.urandom(8).hex()}" if shell else None,
        rerun=shlex.join(["ci-toolkit", "lane", name, *again]),
    )
    request = PlanRequest(part=Part.parse(part))
    planned = plan(lane_items(name, lane, config.root, request.part.count), request)
    work = lane_work(run, planned, config, DevicePools(device_ids, os.environ, dry_run))

    def keep_durations(ended: Run) -> None:
        if store and any(
            result.cases or result.cause is Cause.DESELECTED for result in ended.results
        ):
            narrowed = any(word.startswith(_NARROWING) or "::" in word for word in passed_on)
            files = set(expected_files(lane, config.root))
            say(store_durations(lane, config.root, files, ended, narrowed))

    with ExitStack() as stack:
        if run.shell_name and not dry_run:
            stack.enter_context(shell_in(run.shell_name, sys.stdin.isatty()))
        return run_work(work, config.root, out, dry_run, keep_durations)
