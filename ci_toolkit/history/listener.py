"""Records a run in the history as it goes on, so that a killed run is not taken for a pass."""

from collections.abc import Callable, Sequence

from ci_toolkit.history.store import History
from ci_toolkit.model import events
from ci_toolkit.model.result import Result, Run


class HistoryListener:
    def __init__(self, history: History, exists: Callable[[str], bool]) -> None:
        """`exists` says whether the checkout has a path."""
        self._history, self._exists = history, exists
        #: Set while jobs can be recorded. After trouble, only the end of the run is tried again.
        self._run: Run | None = None

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.RunStarted(run):
                self._run = run
                self._note(run.results)  # Every job is pending until it has ended.
            case events.JobsFound(_, _, pending):
                self._note(pending)
            case events.JobEnded(result, is_setup=False):
                self._note([result])
            case events.RunEnded(run):
                self.add(run)

    def add(self, run: Run) -> None:
        self._history.doubts.settle(run, self._history.add(run, self._exists), self._exists)

    def close(self) -> None:
        self._history.close()

    def _note(self, results: Sequence[Result]) -> None:
        if self._run and not self._history.note(self._run, results):
            self._history.doubts.note(self._run)
            self._run = None
