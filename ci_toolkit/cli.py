"""Runs a command line. The program, nox sessions and invoke tasks all come through `dispatch`."""

from collections.abc import Sequence
from typing import NoReturn

import click

from ci_toolkit import __version__, commands
from ci_toolkit.model.errors import HostError, InputError, Interrupted, ToolkitError, nearest
from ci_toolkit.repo.git import without_hook_variables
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

    def get_help(self, ctx: click.Context) -> str:
        return commands.overview()


@click.group(cls=_Program, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="ci-toolkit")
def program() -> None:
    pass


def dispatch(arguments: Sequence[str]) -> int:
    """Run a command in this process, and return its exit status."""
    try:
        with on_stop_signal(_interrupt), without_hook_variables():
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


def _interrupt(number: int) -> NoReturn:
    raise Interrupted(number)
