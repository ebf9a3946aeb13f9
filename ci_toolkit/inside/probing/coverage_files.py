"""A pytest plugin that keeps processes under pytest-cov from overwriting each other's data.

A suite's file writes beside the usual data file, where `coverage combine` looks. A spread lane's
workers write to the lane's folder and report nothing; one more process then reports on them all.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import pytest

_SUFFIX = ".coverage"


def is_measured(options: Any) -> bool:
    return bool(getattr(options, "cov_source", None)) and not options.no_cov


class CoverageFiles:
    def __init__(self, settings: Mapping[str, Sequence[str]]) -> None:
        self._settings = settings
        #: Where the lane's workers have written, and where pytest-cov will look.
        self._to_combine: tuple[str, str] | None = None

    # A wrapper, since pytest-cov starts measuring in this hook before any other plugin is called.
    @pytest.hookimpl(hookwrapper=True)
    def pytest_load_initial_conftests(self, early_config: Any) -> Generator[None, Any, None]:
        options, settings = early_config.known_args_namespace, self._settings
        if is_measured(options):
            if "combine" in settings:
                self._to_combine = (os.path.dirname(settings["worker"][0]), _data_file(options))
            elif "worker" in settings:
                os.environ["COVERAGE_FILE"] = settings["worker"][0] + _SUFFIX
                options.cov_report, options.cov_fail_under = {"": None}, 0
            elif "data_name" in settings:
                os.environ["COVERAGE_FILE"] = f"{_data_file(options)}.{settings['data_name'][0]}"
        yield

    def pytest_sessionstart(self) -> None:
        if self._to_combine:
            folder, data_file = self._to_combine
            for name in os.listdir(folder):
                if _SUFFIX in name:
                    shutil.copyfile(f"{folder}/{name}", f"{data_file}.{name}")


def _data_file(options: Any) -> str:
    import coverage

    config = coverage.Coverage(config_file=options.cov_config)
    return os.path.abspath(str(config.get_option("run:data_file")))
