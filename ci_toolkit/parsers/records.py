"""What a parser yields."""

from datetime import UTC, datetime

from msgspec import Struct

from ci_toolkit.model.errors import InputError
from ci_toolkit.model.memory import MemoryProfile
from ci_toolkit.model.result import Case, Counts, Outcome

_BEST_TO_WORST: tuple[Outcome, ...] = ("passed", "skipped", "failed", "error")


class Timing(Struct, frozen=True):
    """How long one file took. Old logs give only the first two."""

    file: str
    elapsed: float
    estimated_time: float | None = None
    suite: str | None = None
    backend: str | None = None
    status: str | None = None
    run: str | None = None
    #: The CI job whose log held it.
    job: str | None = None
    #: Seconds since the epoch.
    at: float | None = None
    #: When the file that held it was last changed, which orders lines that have no time.
    modified: float = 0.0
    #: What the run has learnt about the device memory of the file, or of some of its tests.
    memory: MemoryProfile | None = None
    peaks: dict[str, float | None] | None = None


#: Counts stand for the tests that a report counts and does not name.
Record = Case | Counts | Timing


class ForeignFile(InputError):
    """It is not a report at all, as against a damaged one."""


def worst(one: Outcome, other: Outcome) -> Outcome:
    return max(one, other, key=_BEST_TO_WORST.index)


def epoch(text: str | None) -> float | None:
    """An ISO 8601 time, UTC unless it says otherwise."""
    try:
        moment = datetime.fromisoformat(text or "")
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except ValueError:
        return None
