"""The messages between the toolkit and the pytest processes of a spread lane.

Each is a line of JSON that names its type. The bytes of a field called `data` follow that line.
"""

from __future__ import annotations

import json
from typing import Any, NamedTuple

# The encoder and decoder are made once, since some tests patch the functions of `json`.
_encode, _decode = json.JSONEncoder().encode, json.JSONDecoder().decode

BACKLOG = "backlog"
#: The name of a wide fixture begins with its scope. Such a one lasts until the worker exits.
OF_THE_SESSION = "session "
#: The `Stage` between one import and the next.
COLLECTION = "the hooks of collection"
#: For each exception of a chain, the names of its class and bases, and its message.
Exceptions = list[tuple[list[str], str]]


# From a worker or the controller.


class Note(NamedTuple):
    text: str


class SessionStopped(NamedTuple):
    """A plugin has ended the session."""

    reason: str


class SessionFailed(NamedTuple):
    """No test's retry, rerun or quarantine can clear this."""

    reason: str
    #: What a teardown has raised.
    raised: Exceptions = []


class Stage(NamedTuple):
    """What the process does next, outside any test, in words that follow "waiting for"."""

    what: str


class WrongUsage(NamedTuple):
    text: str


class FlagsKnown(NamedTuple):
    """These flags were taken for ours, but this pytest knows them too."""

    flags: list[str]


# From a worker.


class Importing(NamedTuple):
    #: Empty once the file has been imported.
    path: str = ""


class LibraryImport(NamedTuple):
    """The process begins to import a library. `follower.py` reads the request."""

    request: dict[str, Any]


class NeedsColdStart(NamedTuple):
    """A forked worker would differ from one that started cold."""

    why: str


class SecretsSeen(NamedTuple):
    """The secrets among its variables, some of which a set-up or a conftest may have set."""

    values: list[str]


class WantsFiles(NamedTuple):
    """A worker of a traced run is about to collect, and waits for a `Collect`."""

    #: Why it cannot do so in a fork, and then ask again. It is empty if it can.
    obstacle: str = ""


class ModulesTried(NamedTuple):
    #: For each module of `TryModules`, what went wrong, or "".
    errors: list[str]
    #: The conftests with hooks that act on the tests of other folders too.
    conftests: list[str]
    #: The folder of each top-level module that only the collection has put on the import path.
    folders: dict[str, str]


class Collected(NamedTuple):
    #: Each is PATH::NAMES, and is called by its position from now on.
    tests: list[str]
    runs_tests: bool = True
    #: For each test, a name that it shares with those that must run on its worker, or "".
    groups: list[str] = []
    #: For each test, its position before any plugin reordered them.
    ranks: list[int] = []
    #: For the tests whose marks ask for it: the position, the devices, and whether it is serial.
    needs: list[tuple[int, int, bool]] = []
    #: For each test, a name for the parameters of its session's and package's fixtures, or "".
    parameters: list[str] = []
    #: Each set of wide fixtures, with the positions of the tests that use it.
    fixtures: list[tuple[list[str], list[int]]] = []
    #: The positions of the tests that have a plain `skip` mark.
    skipped: list[int] = []


class CaseEnded(NamedTuple):
    """The probe's `case` record has these fields, as far as `off_device`."""

    id: str
    test: str
    status: Any
    seconds: float = 0
    exceptions: Exceptions = []
    file: str = ""
    line: int = 0
    flaky: bool = False
    statements: str = ""
    off_device: bool = False
    #: A fixture failed in its teardown, after the test had been reported.
    late: bool = False
    #: pytest's reports, where they do not come with a `TestEnded`.
    data: bytes = b""


class FailureText(NamedTuple):
    """pytest's account of a failure, whose case follows."""

    text: str


class TestRaised(NamedTuple):
    """Sent at once, since a conftest may end the process before pytest has reported the test."""

    raised: Exceptions
    traceback: str


class MayRerun(NamedTuple):
    """pytest-rerunfailures allows the test this many reruns, and no controller knows that."""

    times: int


class FixtureUsage(NamedTuple):
    """A wide fixture has been set up, and holds this much of the device. None once it has ended."""

    name: str
    megabytes: float | None


class Usage(NamedTuple):
    """What the frameworks' counters say before a `WantsTest`, in megabytes."""

    #: How far the test went above what was in use before it. None if that cannot be told.
    peak: float | None
    #: What the process still needs, and what it keeps from others.
    live: float
    held: float
    #: What was free on the device when the test failed.
    free: float | None = None


class TestEnded(NamedTuple):
    #: pytest's reports of the test.
    data: bytes = b""
    #: Every exception that the test raised, whatever its outcome was.
    raised: Exceptions = []
    #: One of its subtests skipped itself.
    partly_skipped: bool = False
    #: The question about the devices that the test asks. Its outcome here does not count.
    asks: str = ""
    #: torch ran out of memory during the test.
    ran_out: bool = False
    #: The device's context is spoilt.
    faulted: bool = False


class WantsTest(NamedTuple):
    """The worker waits for a `RunTest` or an `Exit`."""

    #: It does not wait, and has begun the next test of `RunTest.upcoming`.
    is_ahead: bool = False


class TornDown(NamedTuple):
    """The worker's fixtures have ended."""


class SessionEnded(NamedTuple):
    """Every plugin has had its say about the exit status."""

    status: int


# To a worker.


class Begin(NamedTuple):
    """The worker's session may start. The fields are for a worker that has no controller."""

    #: An earlier process has begun this run, and its plugins have drawn these seeds.
    follows: bool = False
    seeds: list[str] = []
    #: A failure may not be final, so only the toolkit can count towards --maxfail.
    may_run_again: bool = False
    #: The toolkit may leave out tests that pytest has selected.
    may_leave_out: bool = False


class Collect(NamedTuple):
    #: None stands for all that the arguments select. With no file, the worker ends.
    files: list[str] | None = None
    conftests: list[str] = []
    #: The number of its trace.
    number: int = 0
    #: The worker runs no test, and gets a `TryModules` in answer to `Collected`.
    surveys: bool = False
    folders: dict[str, str] = {}


class TryModules(NamedTuple):
    modules: list[list[str]] = []


class RunTest(NamedTuple):
    position: int
    #: The test that will probably follow, whose fixtures are kept.
    following: int | None = None
    #: The test runs in this worker, whatever it asks about the devices.
    stays: bool = False
    #: How often the test has crashed its process.
    crashes: int = 0
    #: The tests that come next, for as long as each passes. Quick ones need not be waited for.
    upcoming: list[int] = []


class Exit(NamedTuple):
    #: None of its failures is final, so its exit status must tell only about the session.
    excused: bool = False
    #: The worker is the run's only process, so it writes the reports.
    ends_run: bool = False
    #: Why the run ends early, if it does.
    stopped: str = ""


# From the controller, or from a worker that has none.


class Ready(NamedTuple):
    """The session has started. The fields are what pytest's options and plugins say."""

    dist: str = "no"
    maxfail: int = 0
    quiet: bool = False
    #: What a conftest's `pytest_xdist_auto_num_workers` allows, or 0.
    most_workers: int = 0
    #: What --max-worker-restart allows.
    most_restarts: int | None = None
    handles_crashes: bool = False
    measures_coverage: bool = False
    #: The places of the paths among the user's arguments, and the arguments that fix the seeds.
    paths: list[int] = []
    seeds: list[str] = []
    #: The fields of the results' `PytestSession`.
    facts: dict[str, Any] = {}


class Configured(NamedTuple):
    worker: str


class CrashHandled(NamedTuple):
    test: str
    runs_again: bool


class Finished(NamedTuple):
    #: Why its status is red although no test may be, where that is known.
    why_red: str = ""
    #: Why it is right that no test ran.
    why_empty: str = ""


# To the controller. Each worker is called by the name of its pipes.


class HideSecrets(NamedTuple):
    """The arguments of a `Mask`."""

    declared: list[str]
    inferred: list[str]


class AddWorker(NamedTuple):
    worker: str
    workers: int


class WorkerCollected(NamedTuple):
    worker: str


class Planned(NamedTuple):
    """A worker that has no controller gets this too, in answer to `Collected`."""

    tests: int
    #: The tests that we leave out, beside those that pytest has deselected.
    left_out: int = 0
    #: The tests that earlier processes have finished.
    done: int = 0
    #: The files that need not run, each with the number of its tests, and the reason.
    reused: list[tuple[str, int, str]] = []


class Backlog(NamedTuple):
    """The workers ran before the controller started. Their messages are in the file `BACKLOG`."""

    seconds: float


class Reports(NamedTuple):
    worker: str
    data: bytes
    quarantined: bool = False


class Failure(NamedTuple):
    """A failure that pytest could not report itself, such as a crash."""

    worker: str
    test: str
    text: str
    output: str = ""
    seconds: float = 0
    quarantined: bool = False
    #: Plugins are to say whether it runs again. It is reported only if it does.
    ask: bool = False
    #: The test runs again, as `MayRerun` has allowed.
    reruns: bool = False


class WorkerDown(NamedTuple):
    worker: str
    error: str = ""


class Finish(NamedTuple):
    #: Every test that pytest selected has run, and every worker has said what it used.
    complete: bool
    stopped: str = ""


_TYPES: dict[str, Any] = {name: kind for name, kind in vars().items() if hasattr(kind, "_fields")}


def encode(message: Any) -> tuple[bytes, bytes]:
    """The line, and the bytes that follow it. They are not joined, since those may be many."""
    fields = {"type": type(message).__name__, **message._asdict()}
    data = fields.get("data", b"")
    if "data" in fields:
        fields["data"] = len(data)
    return f"{_encode(fields)}\n".encode(), data


class Decoder:
    """Turns the blocks that a pipe gives into messages."""

    def __init__(self) -> None:
        self._unread = bytearray()
        self._searched = 0
        #: The fields of a message whose `data` has not all arrived.
        self._fields: dict[str, Any] | None = None

    def feed(self, block: bytes) -> list[Any]:
        unread, found = self._unread, list[Any]()
        unread += block
        while True:
            if (fields := self._fields) is None:
                if (end := unread.find(b"\n", self._searched)) < 0:
                    self._searched = len(unread)
                    return found
                fields = self._fields = _decode(unread[:end].decode())
                del unread[: end + 1]
                self._searched = 0
            if "data" in fields:
                if len(unread) < (size := fields["data"]):
                    return found
                fields["data"] = bytes(memoryview(unread)[:size])
                del unread[:size]
            self._fields = None
            found.append(_TYPES[fields.pop("type")](**fields))
