"""The coordinator's view of one worker."""

from enum import Enum, auto

from msgspec import Struct, field

from ci_toolkit.kinds.lanes.spread.files import Visit
from ci_toolkit.kinds.lanes.spread.outcomes import Needs
from ci_toolkit.kinds.lanes.spread.pipes import Pipes
from ci_toolkit.model.events import StepStarted
from ci_toolkit.model.result import Case, Reason

_OUTPUT_KEPT = 1 << 18


class Phase(Enum):
    #: It waits for devices.
    QUEUED = auto()
    COLLECTING = auto()
    TESTING = auto()
    #: It has asked for a test, and has no answer yet.
    IDLE = auto()
    LEAVING = auto()


class Worker(Struct, eq=False):
    id: str
    needs: Needs
    pipes: Pipes
    phase: Phase = Phase.QUEUED
    started: StepStarted | None = None
    #: The position of each test that it has collected. None until it has.
    collected: dict[str, int] | None = None
    #: The file that it is importing, as it names it.
    importing: str = ""
    #: The files and folders that skipped themselves when it collected them.
    skipped: list[Case] = []
    #: The test that it runs, or ran last.
    test: str = ""
    #: The test whose fixtures it may still have to end.
    earlier_test: str = ""
    began: float = 0
    visit: Visit | None = None
    cases: list[Case] = []
    failures: list[list[str]] = []
    #: pytest's account of failures whose cases have not arrived.
    details: str = ""
    #: What it has printed in this phase.
    output: bytearray = field(default_factory=bytearray)
    #: The seconds that it has from `began`, if there is a limit.
    limit: float | None = None
    #: Why we ended it, if we did.
    expired: Reason | None = None
    gone: bool = False
    saw_failure: bool = False
    #: A device fault has harmed it, so how it ends says nothing.
    poisoned: bool = False

    def begin(self, phase: Phase, now: float, limit: float | None = None) -> None:
        if phase is not self.phase:
            self.output.clear()
        self.phase, self.began, self.limit = phase, now, limit

    def is_late(self, now: float) -> bool:
        return bool(self.limit and now > self.began + self.limit)

    def keep(self, data: bytes) -> None:
        self.output += data
        del self.output[:-_OUTPUT_KEPT]

    def position(self, test: str | None) -> int:
        return (self.collected or {}).get(test or "", -1)
