"""Lends our terminal to an interactive step, whose output still passes the mask and the log."""

import os
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def output_terminal() -> tuple[int, int]:
    """The two ends for a step's output. Where ours is a terminal, the step's is one like it."""
    if not os.isatty(1):
        return os.pipe()
    ours, theirs = os.openpty()
    modes = termios.tcgetattr(theirs)
    modes[1] &= ~termios.OPOST  # The real terminal translates line ends, so this one must not.
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    termios.tcsetwinsize(theirs, termios.tcgetwinsize(1))
    return ours, theirs


@contextmanager
def terminal_restored() -> Iterator[None]:
    """A debugger that is killed at its prompt leaves the terminal without echo."""
    modes = termios.tcgetattr(0) if os.isatty(0) else None
    try:
        yield
    finally:
        if modes:
            with suppress(termios.error):
                termios.tcsetattr(0, termios.TCSANOW, modes)
