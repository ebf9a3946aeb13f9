"""Names what each pytest process is doing outside its tests, and ends one that hangs there."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from ci_toolkit.inside.workers import messages
from ci_toolkit.model import events
from ci_toolkit.model.coordination import JobControl
from ci_toolkit.model.result import Cause, Reason
from ci_toolkit.workers.controller_link import ControllerLink
from ci_toolkit.workers.settings import Spread
from ci_toolkit.workers.state import Phase, WorkerState
from ci_toolkit.workers.worker_links import WorkerLinks

#: A wait is named on the console after this many seconds.
_PATIENCE = 30
#: The processor time is read this often. A process that has used this share of it is at work.
_SAMPLE_SECONDS, _BUSY_SHARE = 5, 0.05


class _Wait(Struct):
    what: str
    began: float
    has_limit: bool
    #: When the process last printed or was seen to compute.
    active_at: float
    #: When its processor time was last read, and what that was.
    sampled_at: float
    cpu_seconds: float | None = None


class WaitWatch:
    def __init__(
        self,
        spread: Spread,
        control: JobControl,
        folder: Path,
        controller: ControllerLink,
        links: WorkerLinks,
    ) -> None:
        self._spread, self._control, self._folder = spread, control, folder
        self._controller, self._links = controller, links
        #: By the id of each process's job.
        self._waits: dict[str, _Wait] = {}
        self._named: set[str] = set()

    def on_event(self, event: events.Event) -> None:
        match event:
            case events.Output(job) if job.id in self._waits:
                self._waits[job.id].active_at = self._control.now()
            # One of several workers first waits for the controller.
            case events.StepStarted(job, step) if (
                step.controller or self._spread.placement.is_single
            ):
                self._begin(job.id, "pytest to start", has_limit=False)
            case events.JobEnded(result):
                self._waits.pop(result.id, None)

    def on_controller_message(self, message: Any) -> None:
        controller = self._controller
        match message:
            case messages.Stage(what):
                self._begin(controller.id, what, has_limit=not controller.state.is_ready)
            case messages.Ready():
                self._waits.pop(controller.id, None)

    def on_worker_message(self, worker: WorkerState, message: Any) -> None:
        match message:
            case _ if worker.exited or worker.phase is Phase.TESTING:
                pass
            case messages.Stage(what):
                self._begin(worker.id, what, has_limit=worker.phase is Phase.COLLECTING)
            case messages.Importing(""):
                self._begin(worker.id, messages.COLLECTION, has_limit=True)
            case messages.Importing(path):  # A test file's import has a fixed limit of its own.
                what = f"the import of {self._spread.names.file(path)}"
                self._begin(worker.id, what, has_limit=False)
            case messages.Collected() | messages.WantsFiles():
                self._waits.pop(worker.id, None)

    def note_teardown(self, worker: WorkerState) -> None:
        self._begin(worker.id, "the teardown of the fixtures", has_limit=False)

    def on_tick(self) -> None:
        now, limit = self._control.now(), self._spread.import_limit
        for id, wait in list(self._waits.items()):
            if now > wait.began + _PATIENCE and wait.what not in self._named:
                self._named.add(wait.what)
                text = f"still waiting for {wait.what}, after {_PATIENCE} s"
                self._control.emit(events.Notice(self._spread.mask.text(text)))
            if limit and wait.has_limit and now > wait.sampled_at + _SAMPLE_SECONDS:
                self._sample(id, wait, now)
                if now > wait.active_at + limit:
                    idle = "with no output and no use of the CPU"
                    self._end(id, f"timed out after {limit:g} s in {wait.what}, {idle}")

    def _begin(self, id: str, what: str, has_limit: bool) -> None:
        now = self._control.now()
        self._waits[id] = _Wait(what, now, has_limit, now, now)

    def _sample(self, id: str, wait: _Wait, now: float) -> None:
        """A project may build in its conftest, so a time that cannot be read counts as work."""
        in_containers = self._spread.container_cpu
        total = in_containers(self._folder) if in_containers else self._control.cpu_seconds(id)
        used = 0 if total is None or wait.cpu_seconds is None else abs(total - wait.cpu_seconds)
        if total is None or used > _BUSY_SHARE * (now - wait.sampled_at):
            wait.active_at = now
        wait.sampled_at, wait.cpu_seconds = now, total

    def _end(self, id: str, why: str) -> None:
        del self._waits[id]
        if id == self._controller.id:
            self._controller.expire(why)
        else:
            self._links.expire(self._links.workers[id], Reason(Cause.TIME_LIMIT, why))
