"""What the coordinator knows about one worker. Only the coordinator changes it."""

from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct, field

from ci_toolkit.inside.workers.messages import WantsTest
from ci_toolkit.model.events import StepStarted
from ci_toolkit.model.result import Case, Reason
from ci_toolkit.workers.crashes import STACK_START
from ci_toolkit.workers.pipes import Pipes

_OUTPUT_KEPT = 1 << 18


class WorkerRequirements(NamedTuple):
    """What a worker must be or hold to run a test. Each value has a queue of its own."""

    locks: tuple[str, ...] = ()
    exclusive: bool = False
    whole_pool: bool = False
    attempt: int = 1
    #: If it is not 0, the worker has this many devices, and has them to itself.
    width: int = 0
    #: The devices of a trial, which it has to itself, and the devices that a retry should avoid.
    only: tuple[str, ...] = ()
    avoids: tuple[str, ...] = ()

    @property
    def is_usual(self) -> bool:
        """Whether it has the usual devices, which it shares if the lane's workers do."""
        return not (self.alone or self.width or self.only)

    @property
    def alone(self) -> bool:
        """Whether it cannot run beside another worker."""
        return self.exclusive or self.whole_pool


WHOLE_POOL = WorkerRequirements(whole_pool=True)


class Phase(Enum):
    #: It waits for devices.
    QUEUED = auto()
    #: It waits until the controller has prepared it.
    STARTING = auto()
    COLLECTING = auto()
    TESTING = auto()
    #: It has asked for a test, and has no answer yet.
    IDLE = auto()
    EXITING = auto()


BEFORE_TESTS = (Phase.STARTING, Phase.COLLECTING)


class Undecided(NamedTuple):
    """A test has failed, and its verdict waits until the device has given this many readings."""

    message: WantsTest
    readings: int
    at_the_latest: float


class Worker(Struct, eq=False):
    id: str
    requirements: WorkerRequirements
    pipes: Pipes
    phase: Phase = Phase.QUEUED
    #: When the phase began, and the seconds that it may last.
    began: float = 0
    limit: float | None = None
    #: What it has printed in this phase.
    output: bytearray = field(default_factory=bytearray)
    #: It has begun to log its stack in this phase.
    is_dying: bool = False
    started: StepStarted | None = None
    #: The position of each test that it has collected. None until it has.
    collected: dict[str, int] | None = None
    #: The file that it is importing, as it names it.
    importing: str = ""
    #: The files and folders that skipped themselves when it collected them.
    skipped: list[tuple[Case, bytes]] = []
    #: The tests that it has been given, in order, and those of them that failed.
    tests: list[str] = []
    failed: list[str] = []
    #: How many of `tests` are known to have run before a failure.
    before_failure: int = 0
    #: The test that it runs, or ran last.
    test: str = ""
    #: The test whose fixtures it may still have to tear down.
    earlier_test: str = ""
    #: The cases of the running test, the texts of their failures, and pytest's account of those.
    cases: list[Case] = []
    failures: list[list[str]] = []
    failure_text: str = ""
    #: The session has failed during the running test.
    session_failed: bool = False
    #: The controller knows it.
    is_node: bool = False
    #: None of its failures is final, so they do not explain its exit status.
    excused: bool = False
    #: It was stopped before its session began.
    dismissed: bool = False
    #: Why we ended it, if we did.
    expired: Reason | None = None
    exited: bool = False
    #: It has met a lasting device fault, which may also spoil its teardown and its exit.
    faulted: bool = False
    #: The exit status that its session has ended with.
    session_status: int | None = None
    has_passed: bool = False
    #: It ran short of something, which may have left it in any state, so it gets no other test.
    ran_short: bool = False
    undecided: Undecided | None = None

    @property
    def devices(self) -> tuple[str, ...]:
        started = self.started
        return started.slots if started and started.step.pool != "cpu" else ()

    @property
    def printed(self) -> str:
        return self.output.decode(errors="replace")

    def begin(self, phase: Phase, now: float, limit: float | None = None) -> None:
        if phase is not self.phase:
            self.output.clear()
        self.is_dying = False
        self.phase, self.began, self.limit = phase, now, limit

    def is_late(self, now: float) -> bool:
        return bool(self.limit and now > self.began + self.limit)

    def add_output(self, data: bytes) -> None:
        self.output += data
        self.is_dying |= bool(STACK_START.search(self.output, len(self.output) - len(data) - 20))
        del self.output[:-_OUTPUT_KEPT]


class Workers(dict[str, Worker]):
    """The workers whose processes have not ended, by id."""

    def having(self, *phases: Phase, kind: WorkerRequirements | None = None) -> list[Worker]:
        return [w for w in self.values() if w.phase in phases and kind in (None, w.requirements)]
