"""Puts pytest's reports where they are wanted, for a container, a Slurm task and triage."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from typing import Any

#: The options of pytest and its plugins that name a report's file.
_OPTIONS = (
    *("xmlpath", "htmlpath", "json_report_file", "report_log", "benchmark_json", "log_file"),
    *("allure_report_dir", "csv_path", "md_report_output", "nunit_xmlpath", "ctrf"),
)
_COVERAGE_OPTIONS = {
    "xml": "xml:output",
    "json": "json:output",
    "lcov": "lcov:output",
    "html": "html:directory",
}


def named_from(top: str, path: Any) -> str:
    """A path from the top of the checkout, if it lies in there."""
    whole = os.path.abspath(os.path.expanduser(os.path.expandvars(str(path))))
    return os.path.relpath(whole, top) if whole.startswith(f"{top}/") else whole


def place_in(folder: str, name: str) -> str:
    """Where a report of that name lies in a folder of reports."""
    return os.path.join(folder, os.path.basename(name) if os.path.isabs(name) else name)


def redirect(options: Any, top: str, folder: str) -> None:
    """Makes this session write its reports under `folder`, and not in the checkout."""
    for option, path in _reports(options):
        moved = place_in(folder, named_from(top, path))
        os.makedirs(os.path.dirname(moved), exist_ok=True)
        setattr(options, option, type(path)(moved))


def coverage_plugin(config: Any) -> Any:
    plugin = config.pluginmanager.get_plugin("_cov")
    return plugin if plugin and plugin.cov_controller else None


def coverage_data(config: Any) -> str:
    """The path of pytest-cov's data file, if it measures."""
    plugin = coverage_plugin(config)
    return os.path.abspath(plugin.cov_controller.cov.get_option("run:data_file")) if plugin else ""


def drop_coverage_reports(config: Any) -> None:
    """pytest-cov still measures, but writes no report and applies no limit."""
    if plugin := coverage_plugin(config):
        plugin.options.cov_report = plugin.cov_controller.cov_report = {}
        plugin.options.cov_fail_under = 0


def coverage_reports(plugin: Any) -> dict[str, str]:
    """The file or folder of each report that pytest-cov writes."""
    asked, coverage = plugin.options.cov_report, plugin.cov_controller.cov
    return {
        kind: (isinstance(asked, dict) and asked[kind]) or coverage.get_option(option)
        for kind, option in _COVERAGE_OPTIONS.items()
        if kind in asked
    }


def coverage_settings(plugin: Any, top: str) -> dict[str, Any]:
    """What pytest-cov was asked for, as the fields of a `PartCoverage`."""
    options = plugin.options
    return {
        "limit": options.cov_fail_under or 0,
        "precision": options.cov_precision or 0,
        "top": top,
        "cwd": os.path.relpath(os.getcwd(), top),
        "config": options.cov_config,
        "reports": coverage_reports(plugin),
    }


def copy_out(options: Any, more: list[str], top: str, folder: str) -> None:
    """A container has a copy of the checkout, so its reports must be taken out of that."""
    paths = [*(path for _, path in _reports(options)), *more]
    if html := getattr(options, "htmlpath", None):
        paths.append(os.path.join(os.path.dirname(html), "assets", "style.css"))
    for name in (named_from(top, path) for path in paths):
        source, target = os.path.join(top, name), os.path.join(folder, name)
        if not os.path.isabs(name) and os.path.exists(source):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            (shutil.copytree if os.path.isdir(source) else shutil.copyfile)(source, target)
    # The toolkit must be able to read and remove them, whoever we are.
    for parent, _, files in os.walk(folder):
        for path in (parent, *(os.path.join(parent, file) for file in files)):
            os.chmod(path, 0o777)


def _reports(options: Any) -> Iterator[tuple[str, Any]]:
    for option in _OPTIONS:
        path = getattr(options, option, None)
        is_used = option != "json_report_file" or getattr(options, "json_report", False)
        if is_used and isinstance(path, (str, os.PathLike)) and str(path) != "none":
            yield option, path
