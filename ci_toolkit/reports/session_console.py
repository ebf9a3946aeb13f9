"""The console of a spread lane: pytest's own output, and then our notes and our closing line."""

import re
import time
from pathlib import Path

from ci_toolkit.model import events
from ci_toolkit.model.job import Work
from ci_toolkit.model.result import Cause, Result, Run
from ci_toolkit.reports import recap
from ci_toolkit.reports.console import Console
from ci_toolkit.reports.screen import Screen

#: The files beyond these have their commands in results.json.
_MOST_EXPLAINED, _MOST_KNOWN = 5, 50
#: What the controller or a run's only worker prints has been shown as it came.
_SHOWN_LOG = re.compile(r"_(controller|session)(_\d+)?-[0-9a-f]+\.log$")


class SessionConsole(Console):
    def __init__(self, screen: Screen, work: Work, root: Path, out: Path, heartbeat: float) -> None:
        super().__init__(screen, work, root, out, heartbeat)
        self._setup = {job.id for job in work.setup}
        self._is_quiet = self._is_open = False

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.Output(job, data) if job.id not in self._setup:
                self._show_output(data)
            case events.StepStarted(job) if job.id not in self._setup:
                self._running[event.log] = (event, time.monotonic(), 0)
            case events.StepEnded(job, result) if job.id not in self._setup:
                del self._running[result.log]
            case events.JobEnded(result) if result.id not in self._setup:
                pass
            case events.RunStarted(run):
                self._begin(run.run_id, serial=True)
            case events.Notice(_, True):
                pass  # The warnings follow pytest's summary.
            case events.Quiet():
                self._is_quiet = True
            case events.RunEnded(run):
                self._end(run)
            case _:
                super().__call__(event)

    def _show_output(self, data: bytes) -> None:
        if self._screen.github and not self._is_open:
            self._screen.open_block("pytest", fold=False)
        # From now on, a heartbeat says which files are running, if pytest has been silent.
        self._is_open, self._serial = True, False
        self._beat_at = time.monotonic() + self._heartbeat
        self._screen.raw(data)

    def _beat(self) -> None:
        if not self._screen.terminal:
            super()._beat()

    def _end(self, run: Run) -> None:
        screen = self._screen
        if self._is_open:
            screen.close_block(fold=False)
        if run.cause is Cause.WRONG_USAGE:
            return  # The command reports it as an error.
        # The lines are for scrapers, so they are left out on a terminal.
        for result in () if self._is_quiet or screen.terminal else run.results:
            self._show_timing(result)
        failures = [result for result in run.results if result.status.at_fault]
        of_files = [result for result in failures if result.by_test]
        most = 1 if self._is_quiet else _MOST_EXPLAINED
        for result in of_files[:most]:
            self._explain(run, result)
        for result in of_files[most:_MOST_KNOWN]:
            self._show_known(run, result)
        if more := len(of_files[most:]):
            screen.line(f"results.json has the rerun and replay lines of {more} more file(s)")
        for result in (result for result in failures if not result.by_test):
            self._explain(run, result)
        recap.annotate(failures, screen)
        recap.show_ending(run, screen, self._root, self._out, is_brief=self._is_quiet)

    def _explain(self, run: Run, result: Result) -> None:
        """pytest has shown the failures. Only a process that it never heard from needs its log."""
        is_ours = result.cause is not Cause.TESTS_FAILED
        if not result.by_test and result.log and not _SHOWN_LOG.search(result.log):
            recap.show_failure(run, result, self._screen, self._root, self._out)
            return
        if not self._is_quiet:
            self._screen.line()
        if is_ours or not self._is_quiet:
            self._screen.line(f"{result.status} {result.id}: {result.reason}", "red")
        self._show_known(run, result)
        recap.show_next_steps(result, self._screen, self._root, self._out, log=not self._is_quiet)

    def _show_known(self, run: Run, result: Result) -> None:
        if not self._is_quiet or result.known != "unknown":
            recap.show_known(run, result, self._screen)
