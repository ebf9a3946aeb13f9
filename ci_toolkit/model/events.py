"""The events that the engine sends to its listeners."""

from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec import Struct

from ci_toolkit.model.caches import Offer
from ci_toolkit.model.item import Item
from ci_toolkit.model.job import Job, Step
from ci_toolkit.model.result import CacheUse, Result, Run, StepResult


class Event(Struct, frozen=True):
    """Something that has happened in a run."""


class RunStarted(Event, frozen=True):
    run: Run
    #: Whether at most one step can run at a time.
    serial: bool


class JobsFound(Event, frozen=True):
    """A planned job has turned out to be these, which are reported in its place."""

    parent: str
    jobs: tuple[Job, ...]
    pending: tuple[Result, ...]


class StepStarted(Event, frozen=True):
    job: Job
    step: Step
    slots: tuple[str, ...]
    attempt: int
    log: str


class Output(Event, frozen=True):
    """A piece of a step's output, with secrets masked."""

    job: Job
    data: bytes


class StepEnded(Event, frozen=True):
    job: Job
    result: StepResult


class JobEnded(Event, frozen=True):
    result: Result
    #: It only prepared the run, so it is not among the run's results.
    is_setup: bool = False


class Notice(Event, frozen=True):
    text: str
    warning: bool = False


class Quiet(Event, frozen=True):
    """The user has asked pytest for little output."""


class RanBeforeFailure(Event, frozen=True):
    """These files ran before a failure in the same process, so they may have caused it."""

    files: Sequence[Item]


class Tick(Event, frozen=True):
    """Time has passed; sent a few times a second."""


class Stopping(Event, frozen=True):
    reason: str


class RunEnded(Event, frozen=True):
    run: Run


Emit = Callable[[Event], None]


class Observer(Protocol):
    """Follows a run, and may add to what it says at the end."""

    def on_event(self, event: Event) -> None: ...

    def finish(self, run: Run, interrupted: bool) -> Sequence[Notice]: ...

    def spared_seconds(self, results: Sequence[Result]) -> float: ...


class Caches(Protocol):
    """The compile caches of one run."""

    def offer(self, job: Job, step: Step) -> Offer: ...

    def close(self, interrupted: bool, warn: Callable[[str], None]) -> CacheUse | None: ...
