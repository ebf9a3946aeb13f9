"""What the session that writes a run's reports does: the controller, or else the only worker."""

from __future__ import annotations

import os
import shutil
import sys
from contextlib import suppress
from functools import partial
from typing import Any

import pytest

from ci_toolkit.inside import PYTHON
from ci_toolkit.inside.probing import record, report_files
from ci_toolkit.inside.workers import command_line, messages
from ci_toolkit.inside.workers.base_plugin import BasePlugin
from ci_toolkit.inside.workers.channel import Channel
from ci_toolkit.inside.workers.terminal import Terminal
from ci_toolkit.inside.workers.xdist_face import others_implementing


class ReportingPlugin(BasePlugin):
    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self.channel = channel
        self._folder, self._top = os.path.dirname(channel.prefix), record.settings.top
        for name in ("WORKER", "WORKER_COUNT", "TESTRUNUID"):
            os.environ.pop(f"PYTEST_XDIST_{name}", None)

    def before_session(self, config: Any) -> None:
        options = config.option
        self._asked_workers = getattr(options, "numprocesses", None)
        self.asked_dist = getattr(options, "dist", None) or "no"
        self._junit = getattr(options, "xmlpath", None)
        super().before_session(config)
        if folder := record.settings.task:
            report_files.redirect(options, self._top, f"{folder}/reports")

    def before_start(self, session: Any) -> None:
        self._session, self._terminal = session, Terminal(session.config)
        self._terminal.match_screen()

    def show_plan(self, planned: messages.Planned, deselected: int) -> None:
        """JUnit has no word for a reused file, so each is one skipped case there."""
        self._terminal.show_count(planned, deselected)
        config = self._session.config
        writers = [
            one for one in config.pluginmanager.get_plugins() if type(one).__name__ == "LogXML"
        ]
        for file, count, why in planned.reused if writers else ():
            path = os.path.relpath(os.path.join(self._top, file), config.rootpath)
            report = partial(pytest.TestReport, f"{path}::reused", (path, 0, ""), {})
            skip = path, 0, f"{count} test(s) reused: {why}"
            writers[0].pytest_runtest_logreport(report("skipped", skip, "setup"))
            writers[0].pytest_runtest_logreport(report("passed", None, "teardown"))

    def hand_over_files(self, config: Any) -> None:
        """Puts a part's coverage data, and a container's reports, where the toolkit takes them."""
        data = report_files.coverage_data(config)
        if data and record.settings.is_part:
            share_file(data, f"{self._folder}/coverage")
        if record.settings.in_container:
            plugin = report_files.coverage_plugin(config)
            more = [data, *report_files.coverage_reports(plugin).values()] if data else []
            report_files.copy_out(config.option, more, self._top, f"{self._folder}/reports")

    def ready(self, config: Any) -> messages.Ready:
        options, most = config.option, 0
        is_automatic = self.is_distributed and self._asked_workers in ("auto", "logical")
        if is_automatic and others_implementing(config, "pytest_xdist_auto_num_workers"):
            options.numprocesses = self._asked_workers
            most = max(config.hook.pytest_xdist_auto_num_workers(config=config) or 0, 0)
            options.numprocesses = min(most or sys.maxsize, record.settings.workers)
        facts: dict[str, Any] = {
            "selection": command_line.selection(config, self._top, self.switches),
            "rootdir": os.path.relpath(config.rootpath, self._top),
            "python": PYTHON,
            "junit": report_files.named_from(self._top, self._junit) if self._junit else "",
            "coverage": self._leave_coverage_to_merge(config),
        }
        if path := getattr(options, "durations_path", None):
            facts["split_durations"] = report_files.named_from(self._top, path)
        return messages.Ready(
            dist=self.asked_dist,
            maxfail=options.maxfail or 0,
            quiet=options.verbose < 0,
            most_workers=most,
            most_restarts=command_line.most_restarts(options),
            handles_crashes=self.is_distributed
            and others_implementing(config, "pytest_handlecrashitem"),
            measures_coverage=bool(report_files.coverage_plugin(config)),
            paths=command_line.places_of_paths(config, record.settings.arguments_given),
            seeds=command_line.seeds(options),
            facts=facts,
        )

    def finished(self, session: Any) -> messages.Finished:
        """Sent before the session's last hooks too, since one of those may call os._exit."""
        plugin = report_files.coverage_plugin(session.config)
        total, limit = plugin and plugin.cov_total, plugin and plugin.options.cov_fail_under
        is_low = total is not None and limit and total < limit
        why_red = f"the coverage is {total:.2f}%, and its limit is {limit:g}%" if is_low else ""
        has_testmon = session.config.pluginmanager.has_plugin("TestmonSelect")
        why_empty = "pytest-testmon found no test that a change affects"
        return messages.Finished(why_red, why_empty * (has_testmon and not session.exitstatus))

    def _leave_coverage_to_merge(self, config: Any) -> dict[str, Any] | None:
        """A part has only some of the coverage, so no limit can be applied to it."""
        if not (record.settings.is_part and (plugin := report_files.coverage_plugin(config))):
            return None
        options, settings = plugin.options, report_files.coverage_settings(plugin, self._top)
        limit, options.cov_fail_under = settings["limit"], 0
        if limit:
            self.send(messages.Note(f"the coverage limit of {limit:g}% is left to `merge`."))
        if record.settings.is_task:  # The submitting process writes them, for all tasks.
            report_files.drop_coverage_reports(config)
        return settings


def share_file(source: str, target: str) -> None:
    """The reader may be another user, in a container or outside it."""
    with suppress(OSError):
        shutil.copyfile(source, target)
        os.chmod(target, 0o644)
