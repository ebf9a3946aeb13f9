"""What is known about each worker, as plain values.

    QUEUED ──▶ STARTING ──▶ COLLECTING ──▶ IDLE ◀──▶ TESTING
       StepStarted      Begin       WantsTest │   RunTest, WantsTest
                                              ▼ Exit
                                           EXITING

A worker's process can end in any phase, and `exits.py` says what that means.
"""

import re
from collections.abc import Sequence
from enum import Enum, auto

from msgspec import Struct, field

from ci_toolkit.inside.workers.messages import Finished
from ci_toolkit.model.events import StepStarted
from ci_toolkit.model.result import Case, Reason
from ci_toolkit.workers.attempt import RunningTest
from ci_toolkit.workers.requirements import WorkerRequirements

_OUTPUT_KEPT = 1 << 18
#: How Python begins the stacks that it logs as it dies.
_STACK_START = re.compile(rb"Fatal Python error|(?:Current t|T)hread 0x|Stack \(most recent call f")


class Phase(Enum):
    #: The worker waits for devices.
    QUEUED = auto()
    #: The worker waits until the controller has prepared it.
    STARTING = auto()
    COLLECTING = auto()
    TESTING = auto()
    #: The worker has asked for a test, and has no answer yet.
    IDLE = auto()
    EXITING = auto()


BEFORE_TESTS = (Phase.STARTING, Phase.COLLECTING)


class WorkerState(Struct, eq=False):
    #: The id of its job, and the name by which the controller knows it.
    id: str
    name: str
    kind: WorkerRequirements
    phase: Phase = Phase.QUEUED
    #: When the phase began, and the seconds that it may last.
    began: float = 0
    limit: float | None = None
    #: The output of this phase, and whether Python has begun to log its stack there.
    output: bytearray = field(default_factory=bytearray)
    is_dying: bool = False
    started: StepStarted | None = None
    #: The position of each collected test. None until collection has ended.
    collected: dict[str, int] | None = None
    #: The file being imported, as the worker names it.
    importing: str = ""
    #: The files and folders that skipped themselves during collection, with pytest's reports.
    skipped: list[tuple[Case, bytes]] = []
    #: The tests that the worker has been given, in order, and those that failed.
    tests: list[str] = []
    failed: list[str] = []
    #: How many of `tests` are known to have run before a failure.
    before_failure: int = 0
    #: The running test, or else the last one.
    test: str = ""
    running: RunningTest = field(default_factory=RunningTest)
    #: The test whose fixtures may still have to be torn down.
    earlier_test: str = ""
    is_known_to_controller: bool = False
    #: None of its failures is final, so they do not explain its exit status.
    excused: bool = False
    #: The worker was told to end the run early, which pytest's exit status shows.
    was_stopped: bool = False
    #: Set once a worker that has no controller begins to write the run's reports.
    finished: Finished | None = None
    #: The worker was stopped before its session began.
    dismissed: bool = False
    #: Why we ended the process, if we did.
    expired: Reason | None = None
    exited: bool = False
    #: The worker has met a lasting device fault, which may also spoil its teardown and its exit.
    faulted: bool = False
    #: The exit status that its session has ended with.
    session_status: int | None = None
    has_passed: bool = False
    #: A shortage may have left the process in any state, so it gets no other test.
    ran_short: bool = False
    #: It was forked, and an import has not been what it would be after a cold start.
    needs_cold_start: bool = False
    #: When its session began, and the seconds that the warm parent had spent importing by then.
    started_at: tuple[float, float] = (0, 0)

    # In a traced run.
    #: It waits to be told what to collect, and has been told that so many times.
    wants_files: bool = False
    collections: int = 0
    #: The only files that it collects. None stands for all, and with `surveys` it runs none.
    files: Sequence[str] | None = None
    surveys: bool = False
    #: It collects and runs them in a fork, and then asks for more.
    forks: bool = False
    #: The seconds until it first asked, and the libraries that its forks have imported since.
    start_seconds: float = 0
    late_imports: list[str] = []

    @property
    def is_unfit(self) -> bool:
        return self.faulted or self.ran_short or self.needs_cold_start

    @property
    def comes_back(self) -> bool:
        return self.phase is Phase.EXITING and self.forks and bool(self.files or self.surveys)

    @property
    def devices(self) -> tuple[str, ...]:
        started = self.started
        return started.slots if started and started.step.pool != "cpu" else ()

    @property
    def printed(self) -> str:
        return self.output.decode(errors="replace")

    @property
    def printed_before_stack(self) -> str:
        found = _STACK_START.search(self.output)
        return self.output[: found.start() if found else None].decode(errors="replace")

    @property
    def ran_short_at_start(self) -> bool:
        """Nothing that such a worker has collected counts."""
        return self.ran_short and self.collected is None

    def begin(self, phase: Phase, now: float, limit: float | None = None) -> None:
        if phase is not self.phase:
            self.output.clear()
        self.is_dying = False
        self.phase, self.began, self.limit = phase, now, limit

    def is_late(self, now: float) -> bool:
        return bool(self.limit and now > self.began + self.limit)

    def add_output(self, data: bytes) -> None:
        self.output += data
        self.is_dying |= bool(_STACK_START.search(self.output, len(self.output) - len(data) - 30))
        del self.output[:-_OUTPUT_KEPT]


class Workers(dict[str, WorkerState]):
    """The workers whose processes have not ended, by id."""

    def having(self, *phases: Phase, kind: WorkerRequirements | None = None) -> list[WorkerState]:
        return [w for w in self.values() if w.phase in phases and kind in (None, w.kind)]
