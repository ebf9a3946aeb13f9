"""Writes to the console, so that users' text stays text: in a terminal, and in a workflow log."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import BinaryIO

from ci_toolkit.reports.text import one_line

_COLOURS = {"red": 31, "green": 32, "yellow": 33, "bold": 1}
#: Azure, TeamCity and older releases of Jenkins do not set `CI`.
_OF_CI, _NO = ("CI", "TF_BUILD", "TEAMCITY_VERSION", "JENKINS_URL"), ("", "0", "false")


class Screen:
    def __init__(self, stream: BinaryIO, env: Mapping[str, str], is_result: bool = False) -> None:
        """`is_result` means that this output is all that the command makes, so it must arrive."""
        self.stream = stream
        self._reader_left = BrokenPipeError if is_result else OSError
        self.github = env.get("GITHUB_ACTIONS") == "true"
        self.in_ci = self.github or any(env.get(name, "") not in _NO for name in _OF_CI)
        self.terminal = stream.isatty() and env.get("TERM") != "dumb" and not env.get("CI")
        self.colour = self.terminal and not env.get("NO_COLOR")
        #: Set while live progress owns the terminal; it puts each line above itself.
        self.divert: Callable[[str], None] | None = None
        self._token = os.urandom(16).hex()
        self._mid_line = False
        self._gone = False

    def line(self, text: str = "", style: str | None = None) -> None:
        text = one_line(text)
        if self.github:
            text = text.replace("##[", "## [")
            if text.lstrip().startswith("::"):
                text = f"| {text}"
        if style and self.colour:
            text = f"\x1b[{_COLOURS[style]}m{text}\x1b[0m"
        if self.divert:
            self.divert(text)
        else:
            self._own_line(text)

    def lines(self, texts: Iterable[str], indent: str = "") -> None:
        for text in texts:
            self.line(indent + text)

    def command(self, name: str, message: str = "", **properties: object) -> None:
        """Writes a workflow command under GitHub Actions, and nothing elsewhere."""
        if self.github:
            listed = ",".join(f"{key}={_escape(str(v), ':,')}" for key, v in properties.items())
            self._own_line(f"::{name}{' ' if listed else ''}{listed}::{_escape(message)}")

    def open_block(self, title: str, fold: bool = True) -> None:
        """Begin a test's own output, in which GitHub obeys no command."""
        if fold and self.github:
            self.command("group", one_line(title))
        else:
            self.line(f"--- {title}", "bold")
        self.command("stop-commands", self._token)

    def close_block(self, fold: bool = True) -> None:
        self.command(self._token)
        if fold:
            self.command("endgroup")

    @contextmanager
    def block(self, title: str, fold: bool = True) -> Iterator[None]:
        self.open_block(title, fold)
        try:
            yield
        finally:
            self.close_block(fold)

    def raw(self, data: bytes) -> None:
        if not data or self._gone:
            return
        self._mid_line = not data.endswith(b"\n")
        try:
            self.stream.write(data)
            self.stream.flush()
        except self._reader_left:
            self._gone = True  # A broken console must not stop the run.

    def _own_line(self, text: str) -> None:
        self.raw(f"{chr(10) if self._mid_line else ''}{text}\n".encode(errors="replace"))


def _escape(text: str, also: str = "") -> str:
    for character in f"%\r\n{also}":
        text = text.replace(character, f"%{ord(character):02X}")
    return text.replace("##[", "## [")
