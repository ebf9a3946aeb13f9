"""All that we do to pytest's terminal reporter. Each function allows for `-p no:terminal`."""

from __future__ import annotations

import io
import os
from typing import Any

from ci_toolkit.inside.probing import record
from ci_toolkit.inside.workers import messages

_LEFT_OUT = type("LeftOut", (), {"nodeid": ""})()


class Terminal:
    def __init__(self, config: Any) -> None:
        self._config = config
        self.reporter = config.pluginmanager.get_plugin("terminalreporter")
        self._file: Any = None

    def match_screen(self) -> None:
        """The output is a pipe, but it may be on its way to the user's terminal.

        COLUMNS and PY_COLORS would do the same, but the tests would see those.
        """
        if self.reporter and (columns := record.settings.columns):
            self.reporter._screen_width = self.reporter._tw.fullwidth = columns
            is_chosen = {"PY_COLORS", "NO_COLOR"} & os.environ.keys()
            if self._config.option.color == "auto" and not is_chosen:
                self.reporter._tw.hasmarkup = True

    def mute(self) -> None:
        if self.reporter and not self._file:
            self._file, self.reporter._tw._file = self.reporter._tw._file, _Discarding()

    def unmute(self) -> None:
        if self._file:
            self.reporter._tw._file, self._file = self._file, None
            self.reporter._tw._current_line, self.reporter.currentfspath = "", None

    def end_line(self) -> None:
        if self.reporter and self.reporter._tw.width_of_current_line:
            self.reporter._tw.line()
            self.reporter._tw.flush()

    def remove(self) -> None:
        """From now on, the reporter hears nothing, and so shows no progress and no summary."""
        if self.reporter:
            manager = self._config.pluginmanager
            manager.unregister(self.reporter)
            manager.register(_SilentReporter(self), "terminalreporter")

    def hold_count(self) -> None:
        """Keeps back the line that says how many tests were collected, until `show_count`."""
        if self.reporter:
            self.reporter.report_collect = lambda final=False: None

    def show_count(self, planned: messages.Planned, deselected: int) -> None:
        """`deselected` counts the tests that pytest has left out in another process."""
        if not (reporter := self.reporter):
            return
        reused = sum(count for _, count, _ in planned.reused)
        if left_out := deselected + planned.left_out - reused:
            reporter._add_stats("deselected", [_LEFT_OUT] * left_out)
        if reused:
            reporter._add_stats("reused", [_LEFT_OUT] * reused)
        reporter._numcollected = planned.tests + reused + len(reporter.stats.get("deselected", ()))
        reporter._progress_nodeids_reported.update(map(str, range(planned.done)))
        vars(reporter).pop("report_collect", None)
        reporter.report_collect(True)


class _Discarding(io.StringIO):
    def write(self, text: str) -> int:
        return len(text)


class _SilentReporter:
    """Has none of the terminal's hooks, but still writes for a debugger and for live logs."""

    def __init__(self, terminal: Terminal) -> None:
        self._reporter, self._has_subtests = terminal.reporter, False
        self._terminal = terminal

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reporter, name)

    def pytest_runtest_logreport(self, report: Any) -> None:
        # pytest counts a test's failed subtests only when the terminal asks for their status.
        self._has_subtests |= hasattr(report, "context")
        if self._has_subtests:
            self._terminal.mute()
            self._reporter.pytest_runtest_logreport(report=report)
            self._terminal.unmute()
        elif report.when == "call" and report.passed:
            # A conftest may count these. One report stands for all, since each holds its output.
            passed = self._reporter.stats.setdefault("passed", [])
            passed.append(passed[0] if passed else report)
        self._has_subtests &= report.when != "teardown"
