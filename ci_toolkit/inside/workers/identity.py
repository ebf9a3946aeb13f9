"""Makes a worker look like one of pytest-xdist's, to plugins, conftests and tests."""

from __future__ import annotations

import io
import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest

from ci_toolkit.inside.probing import record
from ci_toolkit.inside.workers import channel, messages, special_cases
from ci_toolkit.inside.workers.base_plugin import BasePlugin

_IDENTITY = {"WORKER": "workerid", "WORKER_COUNT": "workercount", "TESTRUNUID": "testrunuid"}
_BLAS_THREADS = ("MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class Identity(BasePlugin):
    """Waits until the controller has prepared this worker."""

    def __init__(self) -> None:
        # A collect-only check sends no messages.
        prefix, talks = record.settings.pipes, not record.settings.collects_only
        self.channel = channel.Channel(prefix)
        if talks and not isinstance(self.channel.receive(), messages.Begin):
            os._exit(0)
        super().__init__(self.channel if talks else None)
        self.given = channel.load(f"{prefix}.input")
        self.workerinput = self.given["workerinput"]
        self.is_alone = self.workerinput["workerid"] == "master"
        for name, key in _IDENTITY.items():
            os.environ.pop(f"PYTEST_XDIST_{name}", None)
            if not self.is_alone:
                os.environ[f"PYTEST_XDIST_{name}"] = str(self.workerinput[key])
        os.environ.update(self.given["env"])
        # Only here is it known what the user has set, be it in an image or in a set-up command.
        defaults = dict(record.settings.defaults)
        if "OMP_NUM_THREADS" in os.environ:  # The BLAS variables would override the user's.
            defaults = {k: v for k, v in defaults.items() if k not in _BLAS_THREADS}
        if "OMP_WAIT_POLICY" in os.environ:  # KMP_BLOCKTIME would override the user's.
            defaults.pop("KMP_BLOCKTIME", None)
        os.environ.update({k: v for k, v in defaults.items() if k not in os.environ})

    def before_conftests(self, config: Any, parser: Any, args: list[str]) -> None:
        config.workerinput, config.workeroutput = self.workerinput, {}
        # Otherwise pytest-cov would erase the data of the workers that have ended.
        config.known_args_namespace.cov_append = True
        special_cases.unbatch_testmon()

    def before_session(self, config: Any) -> None:
        super().before_session(config)
        config.option.store_durations = False  # pytest-split's file is written once, for all.
        if self.given["temp"]:
            own = f"popen-{self.workerinput['workerid']}"
            config.option.basetemp = os.path.join(self.given["temp"], own)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionstart(self, session: Any) -> Generator[None, Any, None]:
        config = session.config
        if self.is_alone and self.given["temp"]:
            config._tmp_path_factory._basetemp = Path(self.given["temp"])
        special_cases.save_early_coverage(config)
        special_cases.enable_benchmarks(config, is_worker=True)
        if not (reporter := config.pluginmanager.get_plugin("terminalreporter")):
            yield
            return
        with muted(reporter):
            yield
        config.pluginmanager.unregister(reporter)
        config.pluginmanager.register(_SilentReporter(reporter), "terminalreporter")

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: Any) -> Generator[None, Any, None]:
        config = session.config
        if self.is_alone and hasattr(config, "_syrupy"):  # syrupy knows a worker only by this.
            os.environ["PYTEST_XDIST_WORKER"] = "gw0"
        outcome = yield
        facts = {"shouldfail": session.shouldfail, "shouldstop": session.shouldstop}
        config.workeroutput.update(facts, exitstatus=int(session.exitstatus))
        output = (config.workeroutput, special_cases.measured_benchmarks(config))
        if self._channel:
            channel.save(f"{self.channel.prefix}.output", output)
        if not outcome.excinfo:
            self.send(messages.SessionEnded(int(session.exitstatus)))


@contextmanager
def muted(reporter: Any) -> Iterator[None]:
    file, reporter._tw._file = reporter._tw._file, io.StringIO()
    try:
        yield
    finally:
        reporter._tw._file = file


class _SilentReporter:
    """Has none of the terminal's hooks, but still writes for a debugger and for live logs."""

    def __init__(self, reporter: Any) -> None:
        self._reporter, self._has_subtests = reporter, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reporter, name)

    def pytest_runtest_logreport(self, report: Any) -> None:
        # pytest counts a test's failed subtests only when the terminal asks for their status.
        self._has_subtests |= hasattr(report, "context")
        if self._has_subtests:
            with muted(self._reporter):
                self._reporter.pytest_runtest_logreport(report=report)
        elif report.when == "call" and report.passed:
            # A conftest may count these. One report stands for all, since each holds its output.
            passed = self._reporter.stats.setdefault("passed", [])
            passed.append(passed[0] if passed else report)
        self._has_subtests &= report.when != "teardown"
