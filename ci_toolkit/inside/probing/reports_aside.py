"""A pytest plugin for triage's runs, which must not replace what the user's own run has written.

It works on the parsed options, so it also covers those from `addopts` and PYTEST_ADDOPTS.
"""

from __future__ import annotations

import os
from typing import Any

import pytest

from ci_toolkit.inside.probing import report_files

#: These options store something in the checkout.
_STORING = ("store_durations", "benchmark_save", "benchmark_autosave", "debug")


class ReportsAside:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        os.makedirs(folder, exist_ok=True)

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: Any) -> None:
        options = config.option
        if hasattr(options, "log_file"):
            options.log_file = options.log_file or config.getini("log_file") or None
        report_files.redirect(options, os.getcwd(), self._folder)
        vars(options).update({name: None for name in _STORING if getattr(options, name, None)})
        if options.basetemp and not hasattr(config, "workerinput"):  # pytest empties that folder.
            options.basetemp = f"{self._folder}/tmp"

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self, session: Any) -> None:
        """Coverage is still measured, since a failure may depend on that."""
        report_files.drop_coverage_reports(session.config)
