"""The messages between a worker and its coordinator. Each is a line of JSON that names its type."""

from __future__ import annotations

import json
from typing import Any, NamedTuple, Union, get_args

# These are made once, since some tests patch the functions of `json`.
_encode, _decode = json.JSONEncoder().encode, json.JSONDecoder().decode

#: For each exception of a chain, the names of its class and bases, and its message.
Exceptions = list[tuple[list[str], str]]


class Importing(NamedTuple):
    #: Empty once the file has been imported.
    path: str = ""


class Collected(NamedTuple):
    """The worker's tests, and what pytest's own options say."""

    #: Each is PATH::NAMES, and is called by its position from now on.
    tests: list[str]
    runs_tests: bool = True
    maxfail: int = 0
    junit_file: str | None = None
    coverage: bool = False


class CaseEnded(NamedTuple):
    """The probe's `case` record has these fields too, except for the last."""

    id: str
    test: str
    status: Any
    seconds: float = 0
    exceptions: Exceptions = []  # noqa: RUF012
    file: str = ""
    line: int = 0
    flaky: bool = False
    #: A fixture failed in its teardown, after the test had been reported.
    late: bool = False


class FailureText(NamedTuple):
    """pytest's account of a failure, whose case follows."""

    text: str


class SessionStopped(NamedTuple):
    """A plugin has ended the session."""

    reason: str


class WantsTest(NamedTuple):
    """The worker waits for a `RunTest`."""

    #: All that its last test raised, whatever that test's outcome was.
    raised: Exceptions = []  # noqa: RUF012


class TornDown(NamedTuple):
    """The worker's fixtures have ended."""


class RunTest(NamedTuple):
    """The coordinator's only message. With no test, the worker exits."""

    position: int | None = None
    #: The test that will probably follow, whose fixtures are kept.
    following: int | None = None


Message = Union[
    Importing, Collected, CaseEnded, FailureText, SessionStopped, WantsTest, TornDown, RunTest
]
_TYPES = {kind.__name__: kind for kind in get_args(Message)}


def encode(message: Message) -> bytes:
    return f"{_encode({'type': type(message).__name__, **message._asdict()})}\n".encode()


def decode(line: bytes) -> Any:
    fields = _decode(line.decode())
    return _TYPES[fields.pop("type")](**fields)
