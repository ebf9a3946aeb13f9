"""One attempt at one test, while it runs and once it has ended."""

from typing import NamedTuple

from msgspec import Struct, field

from ci_toolkit.inside.workers import messages
from ci_toolkit.lanes.commands import junit_id
from ci_toolkit.model.result import Case, Outcome
from ci_toolkit.model.test_ids import file_of, without_copy
from ci_toolkit.rules import quarantine
from ci_toolkit.rules.retry import AttemptEnd, Shortage, may_need_more_devices
from ci_toolkit.workers.requirements import WorkerRequirements

Report = messages.Reports | messages.Failure


#: In place of a question: the test has imported a library that was preloaded in another way.
COLD_START = "cold start"


class RunningTest(Struct):
    """What a worker has reported since it was given its test."""

    cases: list[Case] = []
    #: The exceptions of each failing case, and pytest's account of those failures.
    failures: list[list[str]] = []
    failure_text: str = ""
    session_failed: bool = False
    usage: messages.Usage | None = None
    ended: messages.TestEnded = messages.TestEnded()
    #: Every exception that the test raised, whatever its outcome was.
    raised: list[str] = []
    #: The output since the process began to log its stack, as it does when it dies.
    held_back: bytearray = field(default_factory=bytearray)
    #: The last exception so far, and the reruns that pytest-rerunfailures allows.
    last_raised: messages.TestRaised | None = None
    reruns: int = 0
    #: The verdict waits until the device has given this many readings, or until this time.
    awaited: tuple[int, float] | None = None


class TestAttempt(NamedTuple):
    test: str
    kind: WorkerRequirements
    cases: list[Case]
    report: Report
    #: None unless the test failed.
    end: AttemptEnd | None = None
    #: The session failed during the test, so no other attempt can clear the failure.
    is_final: bool = False
    shortage: Shortage | None = None
    devices: tuple[str, ...] = ()
    #: A subtest skipped itself, or an expected failure may have come from a lack of memory.
    is_incomplete: bool = False
    #: The question about the devices to which this worker has another answer than plain pytest.
    asks: str = ""
    #: After a shortage, the wide fixtures that the test's neighbours in its file should not reload.
    fixtures: frozenset[str] = frozenset()
    #: Notes for the result of the test's file.
    notes: tuple[str, ...] = ()

    @property
    def is_red(self) -> bool:
        return any(case.red for case in self.cases)

    @property
    def has_passed(self) -> bool:
        return not self.end and any(case.status == "passed" for case in self.cases)

    @property
    def should_rerun_with_all_devices(self) -> bool:
        return not self.end and (self.is_incomplete or may_need_more_devices(self.cases))


def new_case(
    test: str, status: Outcome, message: str, quarantined: tuple[str, ...], seconds: float = 0
) -> Case:
    """A case for an outcome that pytest has not reported."""
    name = without_copy(test)
    case = Case(junit_id(name), status, round(seconds, 4), message, file_of(test), 0, name)
    return quarantine.marked([case], quarantined)[0]
