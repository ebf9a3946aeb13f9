"""Records a run in the history as it goes on, so that a killed run is not taken for a pass."""

from ci_toolkit.history.store import History
from ci_toolkit.model import events
from ci_toolkit.model.result import Run


class HistoryListener:
    def __init__(self, history: History) -> None:
        self._history = history
        #: Set while jobs can be recorded. After trouble, only the end of the run is tried again.
        self._run: Run | None = None

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.RunStarted(run):
                # Every job is pending until it has ended.
                self._run = run if self._history.note(run, run.results) else None
            case events.JobsFound(_, _, pending) if self._run:
                if not self._history.note(self._run, pending):
                    self._run = None
            case events.JobEnded(result, is_setup=False) if self._run:
                if not self._history.note(self._run, [result]):
                    self._run = None
            case events.RunEnded(run):
                self._history.add(run)

    def close(self) -> None:
        self._history.close()
