"""Stands in for the controller of a run with one worker, whose first process reports for itself.

The controller's messages wait in a file. Only if that process could not end the run does a
controller start, after the last worker, to read them and write the summary.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ci_toolkit.inside.workers import messages
from ci_toolkit.model.coordination import JobControl
from ci_toolkit.repo.writing import writing
from ci_toolkit.workers.controller_link import ControllerLink
from ci_toolkit.workers.exits import WorkerExit
from ci_toolkit.workers.jobs import ControllerStart
from ci_toolkit.workers.settings import Spread
from ci_toolkit.workers.state import WorkerState


class SessionLink(ControllerLink):
    def __init__(
        self, spread: Spread, control: JobControl, folder: Path, read: Callable[[], None]
    ) -> None:
        super().__init__(spread, control, folder, read)
        self.next_start = None
        self._path = folder / messages.BACKLOG
        with writing(self._path):
            self._backlog = self._path.open("wb")
            self._path.chmod(0o644)  # The controller may be a container's user.
        self._sessions, self._has_reports, self._began = 0, False, 0.0
        self._finish: messages.Finish | None = None

    @property
    def is_serving(self) -> bool:
        return not self.state.is_finishing

    @property
    def lets_worker_report(self) -> bool:
        return self._sessions == 1

    def introduce(self, worker: WorkerState, workers: int) -> list[Any]:
        spread, follows = self._spread, self._sessions > 0
        self._began = self._began if follows else self._control.now()
        self._sessions += 1
        worker.is_known_to_controller = True
        begin = messages.Begin(follows, self.options.seeds, spread.may_run_again, spread.selects)
        return [self._secrets(), begin]

    def note_exit(self, worker: WorkerState, ending: WorkerExit) -> None:
        super().note_exit(worker, ending)
        if self.lets_worker_report:
            self.state = self.state._replace(finished=worker.finished)
            self._take_files()

    def report(self, message: Any) -> None:
        if self._pipes:
            super().report(message)
        elif not (isinstance(message, messages.HideSecrets) or self._backlog.closed):
            self._has_reports |= isinstance(message, messages.Reports | messages.Failure)
            try:
                self._backlog.writelines(messages.encode(message))
            except OSError:
                with writing(self._path):
                    raise

    def finish(self, has_run_all: bool, why_stopped: str) -> None:
        has_reported = self.state.finished and self.lets_worker_report
        self.state = self.state._replace(is_finishing=True)
        if not has_reported and (self._has_reports or self._sessions > 1):
            with writing(self._path):
                self._backlog.close()
            self.state = self.state._replace(is_ready=False, finished=None)
            self._finish = messages.Finish(has_run_all, why_stopped)
            self.next_start = ControllerStart.USUAL
            self.start()

    def start(self) -> None:
        super().start()
        self.send(messages.Backlog(self._control.now() - self._began))
        self.send(self._finish)

    def close(self) -> None:
        super().close()
        self._backlog.close()
