"""What a device farm must do. A provider makes single calls; `RemoteJob` waits and retries."""

from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from ci_toolkit.model.errors import HostError

LogState = Literal["ready", "pending", "none", "failed"]


class TransientError(HostError):
    """A fault that may be gone on the next try."""

    def __init__(self, message: str, maybe_done: bool = True) -> None:
        super().__init__(message)
        #: The request may have taken effect all the same.
        self.maybe_done = maybe_done


class QueueFull(HostError):
    """A submit was turned down for now."""


class JobState(NamedTuple):
    text: str
    ended: bool
    #: What the farm itself holds against an ended job.
    fault: Literal["failed", "error"] | None = None


class Provider(Protocol):
    def find_target(self, device: str) -> str | None: ...
    def upload(self, bundle: Path) -> str: ...
    def active_jobs(self) -> int: ...
    def submit(self, target: str, artifact: str, token: str) -> str: ...
    def find_submitted(self, token: str) -> str | None: ...
    def state(self, job: str) -> JobState: ...
    def abort(self, job: str) -> None: ...
    def log_state(self, job: str) -> LogState: ...
    def log_files(self, job: str) -> list[str]: ...
    def download(self, name: str, target: Path) -> None: ...
