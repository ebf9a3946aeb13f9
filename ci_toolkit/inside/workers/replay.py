"""Calls the controller's reporting hooks, as if the workers' tests had run in its own process."""

from __future__ import annotations

import os
import platform
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import pytest

from ci_toolkit.inside.masking.mask import Mask
from ci_toolkit.inside.workers import channel, messages, report_data


class Node:
    """What xdist's hooks get for a worker. It has `workeroutput` once that has ended cleanly."""

    workeroutput: dict[str, Any]

    def __init__(self, config: Any, id: str, count: int, uid: str) -> None:
        self.config = config
        self.workerinput = {
            "workerid": id,
            "workercount": count,
            "testrunuid": uid,
            "mainargv": sys.argv,
        }
        host = {"version_info": sys.version_info, "executable": sys.executable, "cwd": os.getcwd()}
        spec = SimpleNamespace(id=id, popen=True, chdir=None)
        facts = SimpleNamespace(platform=sys.platform, **host)
        self.gateway = SimpleNamespace(id=id, spec=spec, _rinfo=lambda: facts)
        self.nodemanager = SimpleNamespace(roots=[], testrunuid=uid)
        system = {
            "version": sys.version,
            "sysplatform": sys.platform,
            "platform": platform.system(),
        }
        self.workerinfo = dict(id=id, spec=spec, **host, **system)


class Replayer:
    def __init__(self, session: Any, top: str) -> None:
        self._config, self._hook, self._top = session.config, session.config.hook, top
        self.mask = Mask()
        self._warned: set[tuple[Any, ...]] = set()
        self.collection_errors = 0
        session.config.pluginmanager.register(self, "ci-toolkit-replay")

    def pytest_warning_recorded(self, warning_message: Any, when: str) -> None:
        if when != "runtest":
            found = warning_message
            self._warned.add((str(found.message), found.filename, found.lineno))

    def replay_packed(self, data: bytes, node: Node | None, quarantined: bool) -> None:
        """Most reports have no secret, which shows far sooner in their bytes."""
        self.replay(channel.unpacked(data), node, quarantined, self.mask.whole(data) != data)

    def replay(
        self,
        events: list[tuple[str, Any]],
        node: Node | None,
        quarantined: bool,
        masks: bool = True,
    ) -> None:
        for kind, data in events:
            if masks:
                data = report_data.masked(data, self.mask, is_id=kind in ("start", "finish"))
            if kind == "start":
                self._hook.pytest_runtest_logstart(nodeid=data[0], location=data[1])
            elif kind == "finish":
                self._hook.pytest_runtest_logfinish(nodeid=data[0], location=data[1])
            elif kind == "warning":
                self._warn(*data)
            else:
                report = self._hook.pytest_report_from_serializable(config=self._config, data=data)
                self._log(report, node, quarantined)

    def report_failure(self, failure: messages.Failure, node: Node | None) -> bool:
        """Returns whether a plugin wants the test to run again."""
        file, separator, names = failure.test.partition("\0")[0].partition("::")
        path = os.path.relpath(os.path.join(self._top, file), self._config.rootpath)
        sections = [("The worker's last output", failure.output)] if failure.output.strip() else []
        if not separator:
            report = pytest.CollectReport(path, "failed", failure.text, [], sections)
            self._log(report, node, failure.quarantined)
            return False
        nodeid, location = f"{path}::{names}", (path, None, names.replace("::", "."))
        phases = [
            pytest.TestReport(nodeid, location, {}, "passed", None, "setup"),
            pytest.TestReport(
                nodeid, location, {}, "failed", failure.text, "call", sections, failure.seconds
            ),
            pytest.TestReport(nodeid, location, {}, "passed", None, "teardown"),
        ]
        pending: list[str] = []
        if failure.ask:
            vars(phases[1])["node"] = node
            scheduler = SimpleNamespace(config=self._config, mark_test_pending=pending.append)
            self._hook.pytest_handlecrashitem(crashitem=nodeid, report=phases[1], sched=scheduler)
            if not pending:
                return False
        if pending or failure.reruns:  # The test's next attempt gives the outcome.
            vars(phases[1])["outcome"], phases = "rerun", phases[:2]
        self._hook.pytest_runtest_logstart(nodeid=nodeid, location=location)
        for phase in phases:
            self._log(phase, node, failure.quarantined)
        self._hook.pytest_runtest_logfinish(nodeid=nodeid, location=location)
        return bool(pending)

    @contextmanager
    def writing_in_batches(self) -> Iterator[Callable[[], None]]:
        """A write for each test's dot would wake the toolkit each time."""
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        if not terminal:
            yield lambda: None
            return
        writer = terminal._tw
        with suppress(AttributeError):
            sys.stdout.reconfigure(write_through=False)  # type: ignore[union-attr]
        flush, writer.flush = writer.flush, lambda: None
        try:
            yield flush
        finally:
            del writer.flush
            flush()
            with suppress(AttributeError):
                sys.stdout.reconfigure(write_through=True)  # type: ignore[union-attr]

    def _log(self, report: Any, node: Node | None, quarantined: bool) -> None:
        if quarantined and report.failed:
            vars(report).update(report_data.excusing(report))
        if isinstance(report, pytest.CollectReport):
            self.collection_errors += report.failed
            self._hook.pytest_collectreport(report=report)
            return
        if node:
            report.node = node
        self._hook.pytest_runtest_logreport(report=report)

    def _warn(
        self, text: str, module: str, name: str, file: str, line: int, when: str, nodeid: str
    ) -> None:
        if when != "runtest" and (text, file, line) in self._warned:
            return  # Every process meets the warnings of its start and of collection.
        # The class is not imported, since its module may be a test file.
        category = type(name, (Warning,), {"__module__": module})
        message = warnings.WarningMessage(category(text), category, file, line)
        given = {"warning_message": message, "when": when, "nodeid": nodeid, "location": None}
        self._hook.pytest_warning_recorded.call_historic(kwargs=given)
