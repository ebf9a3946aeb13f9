"""Divides a command line between the toolkit and pytest."""

import shlex
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import click

from ci_toolkit.commands.options.out_folder import RunCommand
from ci_toolkit.model.errors import HostError, InputError, ToolkitError

#: With these flags, pytest only informs. For those of the first set, it imports no test file.
NEED_NO_DEVICE = {"--version", "-V", "-VV", "--help", "-h", "--markers", "--cache-show"}
INFORMING = {
    *NEED_NO_DEVICE,
    *("--co", "--collect-only", "--collectonly", "--setup-plan", "--setup-only"),
    *("--fixtures", "--funcargs", "--fixtures-per-test"),
}
#: pytest-split has this flag too, and we write that plugin's format.
_SHARED = {"--store-durations"}
_LINE = "ci_toolkit.command_line"


class CommandLine(NamedTuple):
    #: Such as `ci-toolkit pytest`.
    start: list[str]
    #: Each piece is a flag of ours with its value, or else one word.
    pieces: list[tuple[str, list[str]]]

    @property
    def our_flags(self) -> list[str]:
        return [flag for flag, _ in self.pieces if flag and flag not in _SHARED]

    def clash(self, flags: Sequence[str]) -> InputError:
        """The error for flags of ours that pytest knows too."""

        def form(given_away: Collection[str]) -> str:
            ours, theirs = list[str](), list[str]()
            for flag, words in self.pieces:
                (ours if flag and flag not in given_away else theirs).extend(words)
            return shlex.join([*self.start, *ours, "--", *theirs])

        return InputError(
            f"both ci-toolkit and this pytest have {' and '.join(flags)}. Say whose it is:\n"
            f"  pytest's:     {form(flags)}\n  ci-toolkit's: {form(())}"
        )

    def with_advice(self, error: ToolkitError) -> ToolkitError:
        """A value that means nothing to us may have been meant for pytest."""
        said = {word.strip("'\".,:") for word in str(error).split()}
        values = ((flag, words[-1].rpartition("=")[2]) for flag, words in self.pieces if flag)
        flags = [flag for flag, value in values if value != flag and value in said]
        if not flags or type(error) not in (InputError, HostError) or " -- " in str(error):
            return error
        return type(error)(f"{error} If {flags[0]} is pytest's, put it after --.")


class PytestCommand(RunCommand):
    """A command whose other arguments go to pytest."""

    passed_flags = (("-n auto|N", "Share each device among as many workers as fit, or among N."),)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:
            ctx.meta[_LINE] = self._divided([] if "--" in args else args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (InputError, HostError) as error:
            raise command_line().with_advice(error) from error.__cause__

    def _divided(self, args: list[str]) -> CommandLine:
        options = (option for option in self.params if isinstance(option, click.Option))
        known = {flag: o for o in options for flag in (*o.opts, *o.secondary_opts)}
        names = sum(isinstance(p, click.Argument) and p.nargs == 1 for p in self.params)
        line, words = CommandLine(["ci-toolkit", str(self.name)], []), iter(args)
        for word in words:
            flag, equals, _ = word.partition("=")
            if option := known.get(flag):
                value = [] if option.is_flag or equals else [next(words, "")]
                line.pieces.append((flag, [word, *value]))
            elif len(line.start) < 2 + names:
                line.start.append(word)
            else:
                line.pieces.append(("", [word]))
        return line


def command_line() -> CommandLine:
    """The running command's. With a `--`, nothing is in doubt, so it has no pieces."""
    line: CommandLine = click.get_current_context().meta[_LINE]
    return line


def has_any(words: Sequence[str], flags: Collection[str]) -> bool:
    return any(word.partition("=")[0] in flags for word in words)
