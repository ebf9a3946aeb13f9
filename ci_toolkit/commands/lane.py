import os
import sys
from contextlib import ExitStack
from typing import Any

import click
from msgspec.structs import replace

from ci_toolkit.commands import options
from ci_toolkit.commands.options.lanes import LaneFlags, configured, lane_flags
from ci_toolkit.commands.options.pytest_words import PytestCommand
from ci_toolkit.commands.output import warn
from ci_toolkit.commands.running.execution import Destination, with_destination
from ci_toolkit.commands.running.lanes import run_lane
from ci_toolkit.config import load_config
from ci_toolkit.config.named_files import named_files
from ci_toolkit.lanes.steps import LaneRun
from ci_toolkit.model.errors import InputError, named
from ci_toolkit.repo.changes import Changes
from ci_toolkit.services.containers.shell import shell_in


@click.command("lane", cls=PytestCommand, context_settings={"ignore_unknown_options": True})
@click.argument("name")
@click.argument("passed_on", nargs=-1, type=click.UNPROCESSED, metavar="[-- PYTEST ARGS]")
@options.changed_since
@options.allow_cpu
@options.container
@click.option("--image", help="Use this image for the container.")
@click.option("--shell", is_flag=True, help="Open a shell in the container instead.")
@options.setting("--timeout", type=float, help="Seconds for the tests.  [default: 1800]")
@options.setting("--spread/--no-spread", help="Keep a pytest worker on each device.")
@lane_flags
@with_destination
def command(
    name: str,
    passed_on: tuple[str, ...],
    changed_since: str | None,
    image: str | None,
    shell: bool,
    to: Destination,
    **flags: Any,
) -> int:
    """Run one pytest invocation, on the host or in a container.

    \b
    Example:
      ci-toolkit lane tpu-tests -- -k attention
    """
    config, own = load_config(), LaneFlags.taken_from(flags)
    keys = flags | {"spread": False} if shell else flags
    declared = named("lane", name, config.settings.lanes)
    # On the host, it still needs the kind of device that its container is for.
    if (
        flags["container"] == ""
        and not declared.backend
        and (usual := config.container_of(declared))
    ):
        declared = replace(declared, backend=usual.backend)
    run = configured(LaneRun(name=name, lane=declared, pytest_args=passed_on), keys, config.root)
    lane = run.lane
    if (shell or image) and not lane.container:
        raise InputError(f"lane {name} runs on the host. Add --container NAME.")
    if image and (chosen := config.container_of(lane)):
        containers = {str(lane.container): replace(chosen, image=image, dockerfile=None)}
        config = replace(config, settings=replace(config.settings, containers=containers))
    run = replace(
        run,
        by_test=run.by_test and not shell,
        skip=Changes(config.root, changed_since, warn).why_skip(
            lane.paths, named_files(config, lane)
        ),
        shell_name=f"ci-toolkit-{os.urandom(8).hex()}" if shell else None,
        rerun=["ci-toolkit", "lane", name, *options.rerun_flags()],
    )
    with ExitStack() as stack:
        if run.shell_name and not to.dry_run:
            stack.enter_context(shell_in(run.shell_name, sys.stdin.isatty()))
        return run_lane(run, config, own, to)
