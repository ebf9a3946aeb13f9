"""What an experiment can show, and what triage concludes."""

from enum import Enum
from typing import Literal, NamedTuple

from msgspec import Struct

Cause = Literal["flaky", "device", "order", "base", "commit", "unknown"]
#: In place of a commit: the newest one, with the edits that are not yet committed.
EDITS = "edits"


class Seen(Enum):
    """Each value says so to the user."""

    PASS = "passed"
    FAILURE = "failed"
    ABSENT = "did not exist"
    OTHER_FAILURE = "failed in another way"
    NO_OUTCOME = "could not run"
    OTHER_PACKAGES = "needs other packages than are installed"

    @property
    def is_good(self) -> bool:
        return self in (Seen.PASS, Seen.ABSENT)


class Outcome(NamedTuple):
    seen: Seen
    #: That of a failure.
    message: str = ""


class Setting(NamedTuple):
    """How a test is run."""

    #: None stands for the user's checkout.
    commit: str | None
    devices: tuple[str, ...]
    #: The tests that run before it. None means that no other file is even imported.
    after: tuple[str, ...] | None = None


class TriageFinding(Struct, omit_defaults=True, kw_only=True):
    test: str
    cause: Cause
    evidence: list[str]
    device: str | None = None
    after: str | None = None
    commit: str | None = None


class Untrusted(Exception):
    """No further experiment of this kind can be made or believed. The text says why."""


class OutOfTime(Untrusted):
    """No further experiment can be made at all."""
