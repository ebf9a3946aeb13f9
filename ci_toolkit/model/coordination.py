"""How a kind of work makes its jobs while the run goes on, when it cannot know them before."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from ci_toolkit.model.errors import HostError
from ci_toolkit.model.events import Emit, Event
from ci_toolkit.model.job import Job
from ci_toolkit.model.result import Reason, Result


class JobControl(Protocol):
    """What the engine lets a coordinator do."""

    #: Why no further job may start.
    halted: Reason | None

    def now(self) -> float: ...

    def add(self, job: Job) -> None: ...

    def withdraw(self, id: str) -> None:
        """Drop a job that has not started. It gets no result."""

    def expire(self, id: str) -> None:
        """End a running job as its time limit would."""

    def flush(self, id: str) -> None:
        """Deliver what a running job has printed so far."""

    def usable(self, pool: str) -> int:
        """How many of a pool's devices have not been set aside."""

    def watch(self, descriptor: int, on_readable: Callable[[], None]) -> None: ...

    def unwatch(self, descriptor: int) -> None: ...

    def fail(self, fault: HostError) -> None: ...


class Coordinator(Protocol):
    @property
    def junit_file(self) -> str | None:
        """Where its jobs would have written JUnit, which must now be written for them all."""

    def begin(self, control: JobControl, out: Path, emit: Emit) -> None:
        """Add the first jobs."""

    def expects_more(self) -> bool:
        """Whether the run must go on although no job is left."""

    def on_event(self, event: Event) -> None:
        """Gets the engine's events in place of the listeners, and decides which to pass on."""

    def finish(self) -> list[Result]:
        """The run's results, which need not be those of the jobs."""

    def close(self) -> None: ...
