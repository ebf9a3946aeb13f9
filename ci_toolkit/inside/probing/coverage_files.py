"""A pytest plugin that makes pytest-cov treat a suite's file as one piece of the whole.

Each file writes beside the usual data file, where `coverage combine` looks. The limit is left to
the toolkit, which gets a copy of the data among the file's artifacts.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Generator
from contextlib import suppress
from typing import Any

import pytest

from ci_toolkit.inside import COVERAGE_ARTIFACT
from ci_toolkit.inside.probing import record
from ci_toolkit.inside.probing.report_files import coverage_data, coverage_plugin, coverage_settings


class CoverageFiles:
    def __init__(self, name: str) -> None:
        self._name = name
        self._artifacts = os.environ.get("CI_ARTIFACT_DIR")
        self._data = ""

    # A wrapper, since pytest-cov starts measuring in this hook before any other plugin is called.
    @pytest.hookimpl(hookwrapper=True)
    def pytest_load_initial_conftests(self, early_config: Any) -> Generator[None, Any, None]:
        options = early_config.known_args_namespace
        if getattr(options, "cov_source", None) and not options.no_cov:
            import coverage

            usual = coverage.Coverage(config_file=options.cov_config).get_option("run:data_file")
            os.environ["COVERAGE_FILE"] = f"{os.path.abspath(str(usual))}.{self._name}"
        yield

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self, session: Any) -> None:
        plugin = coverage_plugin(session.config)
        if plugin and plugin.options.cov_fail_under and not hasattr(session.config, "workerinput"):
            record.write("coverage", coverage_settings(plugin, record.settings.top))
            plugin.options.cov_fail_under = 0
            self._data = coverage_data(session.config)

    def pytest_unconfigure(self) -> None:
        if self._data and self._artifacts:
            with suppress(OSError):
                shutil.copyfile(self._data, f"{self._artifacts}/{COVERAGE_ARTIFACT}")
