"""Records what any pytest session finds, through a plugin that every session is given."""

from __future__ import annotations

import re
from collections.abc import Generator
from functools import wraps
from typing import Any

import pytest  # Already imported by the test file: that is what loads this module.

from ci_toolkit.inside.probing import record

_BEST_TO_WORST = ("passed", "skipped", "failed", "error")


def watch(module: Any) -> None:
    from _pytest.config import PytestPluginManager

    construct, main = PytestPluginManager.__init__, module.main

    @wraps(construct)
    def with_plugin(manager: Any, *arguments: Any, **keywords: Any) -> None:
        construct(manager, *arguments, **keywords)
        if not record.depth:
            manager.register(_Plugin(), "ci-toolkit-probe")

    @wraps(main)
    def watched_main(*arguments: Any, **keywords: Any) -> Any:
        status = main(*arguments, **keywords)
        # Wrong usage and a broken conftest.py end before any session begins.
        if not record.depth:
            record.write("returned", int(status))
        return status

    PytestPluginManager.__init__ = with_plugin  # type: ignore[method-assign, assignment]
    module.main = watched_main


class _Plugin:
    def __init__(self) -> None:
        self._reports: dict[str, list[Any]] = {}
        self._kinds: dict[str, list[str]] = {}
        self._cut_short = False
        self._rootdir = ""
        self._paths: dict[str, str] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: Any) -> None:
        record.write("session", "pytest")
        self._rootdir = str(session.config.rootpath)
        record.depth += 1
        session.config.add_cleanup(self._leave)

    def _leave(self) -> None:
        record.depth -= 1

    def pytest_collectstart(self, collector: Any) -> None:
        # The id of a file outside the rootdir does not say where the file is.
        if isinstance(collector, pytest.File):
            self._paths[collector.nodeid] = str(
                getattr(collector, "path", None) or collector.fspath
            )

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self._write(report.nodeid, [report])

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        record.write("test", str(nodeid))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> None:
        if call.excinfo:
            self._kinds.setdefault(item.nodeid, record.kinds_of(call.excinfo.value))

    def pytest_runtest_logreport(self, report: Any) -> None:
        self._reports.setdefault(report.nodeid, []).append(report)
        if report.when == "teardown":
            self._write(report.nodeid, self._reports.pop(report.nodeid))

    def pytest_keyboard_interrupt(self, excinfo: Any) -> None:
        # pytest.exit(returncode=0) would pass off the tests that it left out.
        self._cut_short = isinstance(excinfo.value, pytest.exit.Exception)

    # First, because some conftest.py files leave with os._exit from this hook.
    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: Any, exitstatus: int) -> Generator[None, Any, None]:
        for nodeid, reports in self._reports.items():
            if any(report.failed for report in reports):
                self._write(nodeid, reports)
        if not self._cut_short:
            record.write("end", int(exitstatus))
        yield

    def _write(self, nodeid: str, reports: list[Any]) -> None:
        kinds = self._kinds.pop(nodeid, None)
        final = [report for report in reports if report.outcome != "rerun"]
        calls = [report for report in final if report.when == "call"]
        if len(calls) > 1 and any(hasattr(r, "context") and r.passed for r in calls):
            final = [report for report in final if not report.skipped]  # Other subtests ran.
        if not final or (not calls and all(report.passed for report in final)):
            return
        worst = max(final, key=lambda report: _BEST_TO_WORST.index(_status(report)))
        seconds = float(sum(getattr(r, "duration", 0) for r in final if not hasattr(r, "context")))
        path, separator, names = nodeid.partition("::")
        test = self._paths.get(path, f"{self._rootdir}/{path}") + separator + names
        record.write("case", str(nodeid), test, _status(worst), seconds, *_details(worst, kinds))


def _status(report: Any) -> str:
    if report.failed:
        return "failed" if report.when == "call" else "error"
    return "skipped" if report.skipped else "passed"


def _details(report: Any, kinds: list[str] | None) -> tuple[list[str], str, str, int]:
    if report.passed:
        return [], "", "", 0
    if report.skipped:
        skip = report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected failure"
        return [], record.message_of(skip).replace("Skipped: ", "", 1), "", 0
    crash = getattr(report.longrepr, "reprcrash", None)
    raised = re.findall(r"(?m)^E +(.*)", report.longreprtext) if not crash else []
    message = record.message_of(crash.message if crash else (raised or [report.longreprtext])[-1])
    if named := re.match(r"(?:\w+\.)*(\w+): ", message):
        kinds, message = kinds or [named[1]], message[named.end() :]
    elif message.startswith("assert "):
        kinds = kinds or ["AssertionError"]
    place = (str(crash.path), int(crash.lineno)) if crash else ("", 0)
    return kinds or [], message, *place
