"""A worker of a spread lane: pytest collects as usual, and then asks which test to run next.

It talks to the coordinator through two named pipes, which also work in a container.
"""

from __future__ import annotations

import os
from collections.abc import Generator
from typing import Any

import pytest

from ci_toolkit.inside.probing import failures, messages, record
from ci_toolkit.inside.probing.coverage_files import is_measured
from ci_toolkit.inside.probing.probe_pytest import Recorder
from ci_toolkit.inside.probing.record import Os
from ci_toolkit.inside.probing.selection import Selection, path_of


class Worker(Recorder):
    def __init__(self, selection: Selection) -> None:
        super().__init__(selection)
        self._pipes = record.settings["worker"][0]
        self._pid = Os.getpid()
        self._unsent: list[bytes] = []
        self._raised: messages.Exceptions = []
        self._junit_file: str | None = None
        self._late = False

    @pytest.hookimpl(hookwrapper=True)
    def pytest_load_initial_conftests(self, early_config: Any) -> Generator[None, Any, None]:
        _without_xdist(early_config.known_args_namespace)
        yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_main(self, config: Any) -> Generator[None, Any, None]:
        options = config.option
        _without_xdist(options)
        # Each worker would overwrite the others' report, and empty their temporary folder.
        self._junit_file, options.xmlpath = getattr(options, "xmlpath", None), None
        if getattr(options, "basetemp", None):
            os.makedirs(options.basetemp, exist_ok=True)
            options.basetemp = os.path.join(options.basetemp, os.path.basename(self._pipes))
        yield

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: Any) -> bool | None:
        # A percentage would count the tests of all workers.
        if reporter := session.config.pluginmanager.get_plugin("terminalreporter"):
            reporter._show_progress_info = False
        return True if "combine" in record.settings else None

    def pytest_collectstart(self, collector: Any) -> None:
        super().pytest_collectstart(collector)
        if isinstance(collector, pytest.File):
            self._send(messages.Importing(path_of(collector)))

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self._send_details(report)
        super().pytest_collectreport(report)
        self._send(messages.Importing())

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: Any) -> bool | None:
        options, items = session.config.option, list(session.items)
        broken = bool(session.testsfailed and not options.continue_on_collection_errors)
        junit_file = self._junit_file and os.path.expanduser(os.path.expandvars(self._junit_file))
        collected = messages.Collected(
            tests=[self._test_of(path_of(item), item.nodeid) for item in items],
            runs_tests=not (broken or options.collectonly),
            maxfail=options.maxfail or 0,
            junit_file=junit_file,
            coverage=is_measured(options),
        )
        self._send(collected)
        if not collected.runs_tests:
            return None
        options.maxfail = 0  # The coordinator counts the failures of all workers.
        self._run(session, items)
        self._trim_summary(session.config)
        return True

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Generator[None, Any, None]:
        # A device fault harms the process even if the test expects to fail, or passes on a rerun.
        if call.excinfo:
            self._raised += failures.described(failures.chain_of(call.excinfo.value))
        yield from super().pytest_runtest_makereport(item, call)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed:
            self._send_details(report)
        super().pytest_runtest_logreport(report)

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        if self._unsent:
            self._send(messages.Importing())

    def _run(self, session: Any, items: list[Any]) -> None:
        last = expected = None
        while True:
            if reason := session.shouldfail or session.shouldstop:
                self._send(messages.SessionStopped(str(reason)))
            item, following = (None if n is None else items[n] for n in self._ask())
            if expected is not None and item is not expected:
                self._tear_down(session, last, item)
            if item is None:
                return self._send(messages.TornDown())
            session.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
            if Os.getpid() != self._pid:
                os._exit(0)  # A test has forked, and its child has come back here.
            last, expected = item, following

    def _tear_down(self, session: Any, last: Any, following: Any) -> None:
        """End the fixtures that were kept for a test that went to another worker after all."""
        call = pytest.CallInfo.from_call(
            lambda: session._setupstate.teardown_exact(following), "teardown"
        )
        if call.excinfo:
            self._late = True
            report = pytest.TestReport.from_item_and_call(last, call)
            chain = failures.chain_of(call.excinfo.value)
            vars(report).update(
                ci_toolkit_path=path_of(last), ci_toolkit_exceptions=failures.described(chain)
            )
            last.ihook.pytest_runtest_logreport(report=report)
            self._late = False

    def _trim_summary(self, config: Any) -> None:
        """Failures and counts are shown for the whole lane, so a worker does not repeat them."""
        config.option.tbstyle = "no"
        if reporter := config.pluginmanager.get_plugin("terminalreporter"):
            reporter.reportchars = "".join(set(reporter.reportchars) - set("fE"))
            reporter.summary_stats = lambda: None

    def _record(self, kind: str, *fields: Any) -> None:
        if kind == "case":
            case = messages.CaseEnded(*fields)._replace(late=self._late)
            self._unsent.append(messages.encode(case))

    def _send_details(self, report: Any) -> None:
        shown = self._config.option.showcapture
        pieces = [f"\n{f' {report.head_line or report.nodeid} ':_^80}", report.longreprtext]
        for title, text in report.sections:
            if shown == "all" or shown in title:
                pieces += [f"{f' {title} ':-^80}", text.rstrip("\n")]
        self._send(messages.FailureText("\n".join(pieces)))

    def _send(self, message: messages.Message) -> None:
        data = b"".join([*self._unsent, messages.encode(message)])
        self._unsent.clear()
        # Opened each time, because some tests close every descriptor.
        descriptor = Os.open(f"{self._pipes}.up", os.O_WRONLY)
        try:
            while data:
                data = data[Os.write(descriptor, data) :]
        finally:
            Os.close(descriptor)

    def _ask(self) -> messages.RunTest:
        self._send(messages.WantsTest(self._raised))
        self._raised = []
        descriptor = Os.open(f"{self._pipes}.down", os.O_RDONLY)
        try:
            line = Os.read(descriptor, 256)
        finally:
            Os.close(descriptor)
        return messages.decode(line) if line else messages.RunTest()


def _without_xdist(options: Any) -> None:
    if hasattr(options, "numprocesses"):
        vars(options).update(numprocesses=0, dist="no", distload=False, tx=[])
