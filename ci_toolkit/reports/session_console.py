"""The console of a spread lane: pytest's own output, and then our notes and our closing line."""

import re
import time
from pathlib import Path

from ci_toolkit.model import events
from ci_toolkit.model.job import Work
from ci_toolkit.model.result import Cause, Run
from ci_toolkit.reports import recap
from ci_toolkit.reports.console import Console
from ci_toolkit.reports.failures import FailureReport
from ci_toolkit.reports.screen import Screen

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
        for result in run.results if screen.in_ci and not self._is_quiet else ():
            self._show_timing(result)
        unseen = [
            result
            for result in run.results
            if result.status.at_fault and not result.by_test
            if result.log and not _SHOWN_LOG.search(result.log)
        ]
        FailureReport(run, screen, self._root, self._out).show_after_pytest(self._is_quiet, unseen)
        recap.show_ending(run, screen, self._root, self._out, is_brief=self._is_quiet)
