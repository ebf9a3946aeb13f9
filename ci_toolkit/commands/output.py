"""A command's output: its result goes to stdout, and its remarks go to stderr."""

import os
import sys
from contextlib import suppress

import click
import msgspec

from ci_toolkit.reports.screen import Screen


def say(text: str) -> None:
    """A remark on stderr, which --json leaves free."""
    sys.stderr.flush()
    Screen(sys.stderr.buffer, os.environ).line(text)


def warn(text: str) -> None:
    say(f"warning: {text}")


def stdout_screen(is_result: bool = False) -> Screen:
    with suppress(OSError):  # The reader has closed the pipe, which Screen handles.
        sys.stdout.flush()
    return Screen(sys.stdout.buffer, os.environ, is_result)


def print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value, enc_hook=repr), indent=1))
