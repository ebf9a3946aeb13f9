"""Makes a run's only worker a plain pytest session, which shows and writes its own reports.

If other processes must follow it, each shows only its progress. A controller then starts last, and
writes the summary and the reports for all.
"""

from __future__ import annotations

import os
from collections.abc import Generator
from typing import Any

import pytest

from ci_toolkit.inside.masking.mask import Mask
from ci_toolkit.inside.masking.secrets import secrets_in
from ci_toolkit.inside.probing import record, report_files, unwinding
from ci_toolkit.inside.workers import channel, messages, report_data, special_cases
from ci_toolkit.inside.workers.reporting import ReportingPlugin, share_file

#: A report that has no more than these, and no text, can hold a secret only in its id.
_BARE_FIELDS = frozenset(
    (
        *("nodeid", "location", "keywords", "outcome", "longrepr", "when", "user_properties"),
        *("_id", "sections", "duration", "start", "stop", "rerun", *report_data.OWN_FIELDS),
    )
)
#: What these plugins store would change what the next process collects under --lf or --sw.
_CACHING_PLUGINS = ("lfplugin", "nfplugin", "stepwiseplugin")


class SessionPlugin(ReportingPlugin):
    def __init__(self) -> None:
        pipes = channel.Channel(record.settings.pipes)
        if not isinstance(secrets := pipes.join(), messages.HideSecrets):
            os._exit(0)
        self._mask = Mask(*secrets)
        self._begin: messages.Begin = pipes.receive()
        super().__init__(pipes)
        self._is_testing = self._lacks_tests = False
        #: Whether it writes the run's reports, as far as is known yet.
        self._ends_run = not self._begin.follows

    def before_conftests(self, config: Any, parser: Any, args: list[str]) -> None:
        args += self._begin.seeds

    def before_session(self, config: Any) -> None:
        super().before_session(config)
        if self._begin.follows and (given := getattr(config.option, "basetemp", None)):
            os.makedirs(given, exist_ok=True)  # pytest would empty the earlier processes' folder.
            config.option.basetemp = os.path.join(given, os.path.basename(self.channel.prefix))

    def before_start(self, session: Any) -> None:
        super().before_start(session)
        self._serializer = report_data.Serializer(session.config)
        self._mask.add(secrets_in(os.environ))
        _keep_temp_folders(session.config)
        if self._begin.follows:
            self._terminal.mute()
        if self._begin.follows or self._begin.may_leave_out:
            self._terminal.hold_count()

    def after_start(self, session: Any) -> None:
        self.send(self.ready(session.config))

    @pytest.hookimpl(tryfirst=True)
    def pytest_warning_recorded(self, warning_message: Any) -> None:
        text = str(warning_message.message)
        if (hidden := self._mask.text(text)) != text:
            warning_message.message = Warning(hidden)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: Any) -> Generator[None, Any, None]:
        config, prefix = session.config, self.channel.prefix
        is_cancelled = unwinding.begun and not os.path.exists(f"{prefix}.expired")
        if not is_cancelled and (self._is_testing or unwinding.begun or not self._ends_run):
            self._leave_reports_to_controller(config)
        elif is_cancelled or self._lacks_tests:
            special_cases.keep_snapshots(config)
        if self._ends_run:
            self.send(self.finished(session))
        outcome = yield
        if self._ends_run:
            self.send(self.finished(session))
        else:
            channel.save(f"{prefix}.output", ({}, special_cases.measured_benchmarks(config)))
            share_file(report_files.coverage_data(config), f"{prefix}.coverage")
        if not outcome.excinfo:
            self.send(messages.SessionEnded(int(session.exitstatus)))

    def after_session(self, config: Any, outcome: Any) -> None:
        super().after_session(config, outcome)
        if self._ends_run:
            self.hand_over_files(config)

    def _leave_reports_to_controller(self, config: Any) -> None:
        self._ends_run = False
        self._terminal.end_line()
        self._terminal.mute()
        self._terminal.remove()
        for plugin in filter(None, map(config.pluginmanager.get_plugin, _CACHING_PLUGINS)):
            _switch_off(config.hook.pytest_sessionfinish, plugin)
        special_cases.keep_snapshots(config)
        special_cases.keep_benchmarks_unsaved(config)

    # As a `Role`.

    def about_collection(self, config: Any, items: list[Any]) -> tuple[list[str], list[Any]]:
        self._mask.add(secrets_in(os.environ))
        return [], []

    def begin_tests(self, session: Any) -> None:
        planned, begin = self.channel.receive(), self._begin
        self._lacks_tests = planned.left_out > 0 or record.settings.is_part
        if begin.follows or begin.may_leave_out:
            self.show_plan(planned, deselected=0)
        if planned.tests and (begin.follows or planned.left_out):
            session.testscollected = planned.tests
        if begin.follows or begin.may_run_again:
            session.config.option.maxfail = 0
        self._terminal.unmute()

    def begin_test(self) -> None:
        self._is_testing = True

    def present(self, report: Any, is_quarantined: bool) -> dict[str, Any]:
        fields = vars(report)
        changes = report_data.excusing(report) if is_quarantined else {}
        has_text = report.longrepr or report.sections or fields.get("user_properties")
        if has_text or self._mask.declared or not _BARE_FIELDS.issuperset(fields):
            changes = {**self._without_secrets(report), **changes}
        replaced = {name: fields.pop(name) for name in report_data.OWN_FIELDS if name in fields}
        for name, value in changes.items():
            replaced.update({name: getattr(report, name)} if hasattr(report, name) else {})
            setattr(report, name, value)
        return replaced

    def _without_secrets(self, report: Any) -> dict[str, Any]:
        """The fields that hold a secret, masked."""
        block = channel.packed(self._serializer.data_of(report))
        if self._mask.whole(block) == block:
            return {}
        data = channel.unpacked(block)
        hidden = report_data.masked(data, self._mask)
        names = [name for name in data if hidden.get(name) != data[name]]
        rebuilt = self._serializer.report_of(hidden)
        return {name: getattr(rebuilt, name) for name in names if hasattr(rebuilt, name)}

    def report_fields(self, position: int) -> dict[str, Any]:
        return {}

    def end_tests(self, session: Any, answer: messages.Exit) -> None:
        self._is_testing, self._ends_run = False, answer.ends_run
        if not answer.ends_run:
            report_files.drop_coverage_reports(session.config)
            return
        if session.shouldstop and not session.shouldfail:
            raise session.Interrupted(session.shouldstop)
        if reason := session.shouldfail or answer.stopped:
            session.shouldfail = reason
            raise session.Failed(reason)


def _switch_off(hook: Any, plugin: object) -> None:
    """Unregistering the plugin would not do, since the hook is already being called."""
    for one in hook.get_hookimpls():
        if one.plugin is plugin:
            one.function = lambda *arguments: None


def _keep_temp_folders(config: Any) -> None:
    """pytest keeps `tmp_path` for some runs, and the worker's own TMPDIR goes when it exits."""
    factory, root = getattr(config, "_tmp_path_factory", None), record.settings.temp_root
    if not (factory and root) or "PYTEST_DEBUG_TEMPROOT" in os.environ:
        return

    def make_base() -> Any:
        del factory.getbasetemp
        os.environ["PYTEST_DEBUG_TEMPROOT"] = root
        try:
            return factory.getbasetemp()
        finally:
            del os.environ["PYTEST_DEBUG_TEMPROOT"]

    factory.getbasetemp = make_base
