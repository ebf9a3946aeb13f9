"""A pytest plugin that keeps a suite's files from overwriting each other's data under pytest-cov.

Each writes beside the usual data file, where `coverage combine` looks.
"""

from __future__ import annotations

import os
from collections.abc import Generator
from typing import Any

import pytest


class CoverageFiles:
    def __init__(self, name: str) -> None:
        self._name = name

    # A wrapper, since pytest-cov starts measuring in this hook before any other plugin is called.
    @pytest.hookimpl(hookwrapper=True)
    def pytest_load_initial_conftests(self, early_config: Any) -> Generator[None, Any, None]:
        options = early_config.known_args_namespace
        if getattr(options, "cov_source", None) and not options.no_cov:
            import coverage

            usual = coverage.Coverage(config_file=options.cov_config).get_option("run:data_file")
            os.environ["COVERAGE_FILE"] = f"{os.path.abspath(str(usual))}.{self._name}"
        yield
