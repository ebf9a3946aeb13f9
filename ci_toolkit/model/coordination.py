"""How a kind of work makes its jobs while the run goes on, when it cannot know them before."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ci_toolkit.model.errors import ToolkitError
from ci_toolkit.model.events import Emit, Event
from ci_toolkit.model.job import Job, WarmStart
from ci_toolkit.model.result import PytestSession, Reason, Result


class Preloaded(NamedTuple):
    """A warm parent's answer, once it has started and after each request."""

    #: The modules that each fork must import for itself, each with the reason.
    left_out: dict[str, str]
    seconds: float
    #: It has no other request.
    is_idle: bool


class JobControl(Protocol):
    """What the engine lets a coordinator do."""

    #: Why no further job may start.
    halted: Reason | None
    #: The folder for the results, and the way to the listeners.
    out: Path
    emit: Emit

    def now(self) -> float: ...

    def add(self, job: Job) -> None: ...

    def follow(self, job: Job, on_answer: Callable[[Preloaded | None], None]) -> None:
        """Starts the warm parent of the job's step, which then imports what `preload` asks for.

        Its jobs wait while it is busy. If it ends, the answer is None, and they start cold.
        """

    def preload(self, warm: WarmStart, request: dict[str, Any]) -> None: ...

    def withdraw(self, id: str) -> None:
        """Drop a job that has not started. It gets no result."""

    def expire(self, id: str) -> None:
        """End a running job as its time limit would."""

    def flush(self, id: str) -> None:
        """Deliver what a running job has printed so far."""

    def cpu_seconds(self, id: str) -> float | None:
        """The processor time of a running job's processes so far, if that can be read."""

    def usable(self, pool: str) -> int:
        """How many of a pool's devices have not been set aside."""

    def reserve(self, pool: str, ids: Collection[str]) -> None:
        """From now on, only a step that names them gets these devices. It undoes earlier calls."""

    def set_aside(self, pool: str, ids: Sequence[str]) -> None:
        """No step gets these devices any more."""

    def watch_memory(self, on_reading: Callable[[str, float], None]) -> None:
        """Gives each reading of a shared device from now on: its key, and the megabytes in use."""

    def watch(
        self, descriptor: int, on_ready: Callable[[], None], writable: bool = False
    ) -> None: ...

    def unwatch(self, descriptor: int) -> None: ...

    def stop(self, why: Reason) -> None:
        """Cancel the running jobs, and start no other."""

    def fail(self, fault: ToolkitError) -> None:
        """The same, where the host or the user's input is at fault."""


class Coordinator(Protocol):
    @property
    def session(self) -> PytestSession | None:
        """What `merge` must know about the run."""

    @property
    def is_waiting(self) -> bool:
        """Whether it may yet add a job although none is left, as before a retry."""

    def begin(self) -> None:
        """Add the first jobs."""

    def on_event(self, event: Event) -> None:
        """Gets the engine's events in place of the listeners, and decides which to pass on."""

    def finish(self) -> list[Result]:
        """The run's results, which need not be those of the jobs."""

    def close(self) -> None: ...
