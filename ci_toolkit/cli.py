"""The `ci-toolkit` program. nox sessions and invoke tasks come through `dispatch` too."""

import gc
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from ci_toolkit import __version__, commands
from ci_toolkit.model.errors import HostError, InputError, Interrupted, ToolkitError, nearest
from ci_toolkit.stop import on_stop_signal


class _Program(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(commands.SUMMARIES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in commands.SUMMARIES:
            return commands.load(cmd_name)
        if not ctx.resilient_parsing and not cmd_name.startswith("-"):
            advice = nearest(cmd_name, commands.SUMMARIES)
            raise InputError(f"there is no command {cmd_name!r}. {advice}")
        return None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(commands.SUMMARIES.items()))


@click.group(cls=_Program, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="ci-toolkit")
def program() -> None:
    """CI for accelerator monorepos. Commands work from any folder of the repository."""


def dispatch(arguments: Sequence[str]) -> int:
    """Run a command in this process, and return its exit status."""
    try:
        with on_stop_signal(_interrupt):
            return int(
                program.main(list(arguments), "ci-toolkit", standalone_mode=False, obj=arguments)
                or 0
            )
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except ToolkitError as error:
        click.echo(f"error: {error}", err=True)
        return error.exit_status
    except OSError as error:
        click.echo(f"error: {error}. Check the path, its permissions and the free space.", err=True)
        return HostError.exit_status
    except Interrupted as stop:
        return 128 + stop.number


def main() -> NoReturn:
    # We make many objects and hardly any cycle, so most collections would only cost time.
    gc.set_threshold(100_000)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # It was closed for us.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    status = dispatch(sys.argv[1:])
    gc.freeze()
    try:
        sys.stdout.flush()
    except OSError:
        # The reader has left. Python would complain of it at exit, and change the status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)


def _interrupt(number: int) -> NoReturn:
    raise Interrupted(number)
