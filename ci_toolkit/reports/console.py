"""Tells the person, or the CI log, what is happening while a run goes on."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ci_toolkit.model import events
from ci_toolkit.model.job import Work
from ci_toolkit.model.result import Result, Status
from ci_toolkit.repo.reading import tail
from ci_toolkit.reports.recap import show_recap, style_of
from ci_toolkit.reports.screen import Screen
from ci_toolkit.reports.text import duration, printable

if TYPE_CHECKING:
    from ci_toolkit.reports.live import LiveProgress

HEARTBEAT = 60.0
#: When steps run side by side, each log is shown as its step ends, but at most this much of it.
_MOST_REPLAYED = 4 * 2**20
#: A stop shows this many of each step's last lines, and then this many bytes of what follows.
_LINES_ON_STOP, _MOST_AFTER_STOP = 100, 2**14


class Console:
    def __init__(self, screen: Screen, work: Work, root: Path, out: Path, heartbeat: float) -> None:
        self._screen = screen
        self._work = work
        self._root = root
        self._out = out
        self._heartbeat = heartbeat
        self._beat_at = time.monotonic() + heartbeat
        self._ids = {job.id for job in work.jobs}
        self._done: set[str] = set()
        self._run_id = ""
        self._serial = True
        self._stopping = False
        #: By its log, each running step, when it began, and where its unshown output starts.
        self._running: dict[str, tuple[events.StepStarted, float, int]] = {}
        self._live: LiveProgress | None = None

    def __call__(self, event: events.Event) -> None:
        if self._live:
            self._live(event)
        match event:
            case events.Output(_, data) if self._serial:
                self._screen.raw(data)
            case events.RunStarted(run, serial):
                self._begin(run.run_id, serial)
            case events.StepStarted():
                self._step_started(event)
            case events.StepEnded():
                self._step_ended(event)
            case events.JobEnded(result):
                self._job_ended(result)
            case events.Notice(text, True):
                self._screen.line(f"warning: {text}", "yellow")
            case events.Notice(text):
                self._screen.line(text)
            case events.Tick() if time.monotonic() >= self._beat_at:
                self._beat()
            case events.Stopping(reason):
                self._stop(reason)
            case events.RunEnded(run):
                self.close()
                block = self._work.summary_block
                show_recap(run, self._screen, self._root, self._out, block, is_live=True)

    def close(self) -> None:
        if self._live:
            self._live.close()
            self._live = None

    def _begin(self, run_id: str, serial: bool) -> None:
        self._run_id, self._serial = run_id, serial
        if self._screen.terminal and not serial:
            from ci_toolkit.reports.live import LiveProgress

            self._live = LiveProgress(self._screen, self._work)

    def _note_running(self, started: events.StepStarted) -> None:
        offset = 0
        with suppress(OSError):
            offset = (self._out / started.log).stat().st_size
        self._running[started.log] = (started, time.monotonic(), offset)

    def _step_started(self, started: events.StepStarted) -> None:
        self._note_running(started)
        if self._serial:
            self._screen.open_block(_title(started))
        elif not self._live:
            self._screen.line(f"started   {_title(started)}")

    def _step_ended(self, ended: events.StepEnded) -> None:
        started, _, offset = self._running.pop(ended.result.log)
        if self._serial:
            self._screen.close_block()
        elif not self._live:
            most = _MOST_AFTER_STOP if self._stopping else _MOST_REPLAYED
            with suppress(OSError), (self._out / started.log).open("rb") as log:
                end = log.seek(0, os.SEEK_END)
                if end > offset:
                    with self._screen.block(_title(started)):
                        if (cut := log.seek(max(offset, end - most)) - offset) > 0:
                            self._screen.line(f"(the first {cut} bytes are only in {started.log})")
                        self._screen.raw(log.read(most))

    def _job_ended(self, result: Result) -> None:
        counted = result.id in self._ids
        self._done.update([result.id] if counted else ())
        if not result.attempts and not result.status.at_fault:
            return  # The plan has shown what is skipped; the ending shows what was not run.
        place = f"[{len(self._done)}/{len(self._ids)}] " if counted else ""
        reason = f": {result.reason}" if result.reason else ""
        text = f"{result.status:<9} {place}{result.id} ({duration(result.duration_s)}){reason}"
        self._screen.line(text, style_of(result.status))
        self._show_timing(result)

    def _show_timing(self, result: Result) -> None:
        timed = result.file and result.attempts and not result.narrowed
        if timed and result.status is not Status.CANCELLED:
            self._screen.line(timing_line(result, self._root, self._run_id))

    def _beat(self) -> None:
        self._beat_at = time.monotonic() + self._heartbeat
        if self._serial or self._live:
            return
        for started, began, _ in self._running.values():
            last = tail(self._out / started.log, 1, most_bytes=2048)[-200:]
            age = duration(time.monotonic() - began)
            self._screen.line(f"running   {_title(started)}, for {age}: {last or '(no output)'}")

    def _stop(self, reason: str) -> None:
        self._stopping = True
        self.close()
        self._screen.line(reason, "red")
        for started, _, _ in () if self._serial else list(self._running.values()):
            self._note_running(started)
            with self._screen.block(f"last lines of {_title(started)}", fold=False):
                self._screen.raw(printable(tail(self._out / started.log, _LINES_ON_STOP)).encode())


def timing_line(result: Result, root: Path, run_id: str) -> str:
    """The line that log scrapers read. Its first three fields are the old runners' own.

    A time from a shared device has another name, so that their scrapers pass it over.
    """

    def quoted(text: str) -> str:
        return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"

    estimate = int(result.est_time) if result.est_time == int(result.est_time) else result.est_time
    elapsed = f"{'shared_' if result.shared else ''}elapsed={round(result.duration_s)}"
    return (
        f"filename={quoted(str(root / result.file))}, {elapsed}, estimated_time={estimate}, "
        f"suite={quoted(result.suite)}, backend={quoted(result.measured_on)}, "
        f"status='{result.timing_status}', run={quoted(run_id)}"
    )


def _title(started: events.StepStarted) -> str:
    job, step = started.job, started.step
    name = f" [{step.name}]" if len(job.steps) > 1 else ""
    attempt = f", attempt {started.attempt}" if started.attempt > 1 else ""
    return f"{job.id}{name} on {step.pool} {','.join(started.slots)}{attempt}"
