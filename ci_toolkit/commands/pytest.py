import os
import shutil
import sys
from typing import Any

import click

from ci_toolkit.commands import options
from ci_toolkit.commands.options.lanes import LaneFlags, configured, lane_flags
from ci_toolkit.commands.options.pytest_words import INFORMING, PytestCommand, has_any
from ci_toolkit.commands.output import stdout_screen
from ci_toolkit.commands.running.execution import Destination, with_destination
from ci_toolkit.commands.running.lanes import run_lane
from ci_toolkit.config import load_config
from ci_toolkit.lanes.plain import PLAIN_NAME, plain_lane
from ci_toolkit.lanes.steps import LaneRun


class _Command(PytestCommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # As a flag of ours, -h would also be found inside words such as -pno:cacheprovider.
        ctx.help_option_names = ["--help"]
        return super().parse_args(ctx, ["--help"] if args == ["-h"] else args)


@click.command("pytest", cls=_Command, context_settings={"ignore_unknown_options": True})
@click.argument("passed_on", nargs=-1, type=click.UNPROCESSED, metavar="[PYTEST ARGS]")
@click.option(
    "--backend",
    help="The kind of device, such as cuda, amd, tpu or cpu.  [default: what the host has]",
)
@options.setting("--python", help="The interpreter that runs pytest.")
@lane_flags
@with_destination
def command(passed_on: tuple[str, ...], to: Destination, **flags: Any) -> int:
    """Run pytest on every device at once, with no config. Other arguments go to pytest.

    \b
    Example:
      ci-toolkit pytest -n auto --reuse traced tests -m "not slow"
    """
    config, own = load_config(), LaneFlags.taken_from(flags)
    lane, source = plain_lane(config)
    if source and not has_any(passed_on, INFORMING):
        stdout_screen().line(source)
    if "/" in (flags["python"] or ""):
        flags["python"] = os.path.abspath(flags["python"])
    if not (lane.python or lane.uv or lane.container):
        flags["python"] = flags["python"] or _default_python()
    run = LaneRun(
        name=PLAIN_NAME,
        lane=lane,
        pytest_args=passed_on,
        rerun=["ci-toolkit", "pytest", *options.rerun_flags()],
        as_program=True,
    )
    return run_lane(configured(run, flags, config.root), config, own, to)


def _default_python() -> str:
    """The interpreter for pytest, if the user names none.

    A `ci-toolkit` that was found on PATH may have an environment of its own, as under pipx. One
    that was called by its path is taken to be in the project's environment.
    """
    return "python3" if shutil.which("ci-toolkit") == sys.argv[0] else sys.executable
