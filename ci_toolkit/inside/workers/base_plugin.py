"""What every pytest session of a spread lane does, whether it is a worker or the controller."""

from __future__ import annotations

import os
from collections.abc import Collection, Generator
from typing import Any

import pytest

from ci_toolkit.inside.probing import record
from ci_toolkit.inside.workers import command_line, marks, messages, special_cases, xdist_face
from ci_toolkit.inside.workers.channel import Channel
from ci_toolkit.inside.workers.lease_guard import LeaseGuard


class BasePlugin:
    """Used by itself, with no channel, for a command that only informs."""

    dist = "no"
    #: Whether plugins are to take the session for one of xdist's.
    is_distributed = False

    def __init__(self, channel: Channel | None = None) -> None:
        self._channel = channel
        self.guard = LeaseGuard(record.settings.guarded, self.on_lease_restored)
        #: The names of the options that conftests have added.
        self.switches: list[str] = []
        self._stage = ""
        self.enter_stage("pytest's plugins to load")

    def send(self, *sent: Any) -> None:
        if self._channel:
            self._channel.send(*sent)

    def enter_stage(self, what: str) -> None:
        self._stage = what
        self.send(messages.Stage(what))

    def lead_imports(self, inherited: Collection[str] = ()) -> None:
        """`inherited` names the variables that have come from the controller."""
        if record.settings.leads:
            from ci_toolkit.inside.preloading.leader import Leader

            Leader(lambda request: self.send(messages.LibraryImport(request)), inherited)

    def on_lease_restored(self, text: str) -> None:
        self.send(messages.Note(text))

    def before_conftests(self, config: Any, parser: Any, args: list[str]) -> None:
        """A step for a subclass."""

    @pytest.hookimpl(hookwrapper=True)
    def pytest_load_initial_conftests(
        self, early_config: Any, parser: Any, args: list[str]
    ) -> Generator[None, Any, None]:
        xdist_face.provide(early_config, parser, args, self.is_distributed)
        xdist_face.switch_off(early_config.known_args_namespace, self.dist)
        if self.is_distributed:
            special_cases.link_rerunfailures(can_connect=not record.settings.in_container)
            special_cases.hide_xdist_from_benchmarks()
        self._name_conftests(early_config.pluginmanager)
        self.before_conftests(early_config, parser, args)
        before = {option.dest for option in command_line.options_of(parser)}
        yield
        self.switches = [o.dest for o in command_line.options_of(parser) if o.dest not in before]
        if flags := command_line.known_flags(parser, record.settings.our_flags):
            self.send(messages.FlagsKnown(flags))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_parse(self) -> Generator[None, Any, None]:
        self.report_wrong_usage((yield))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_main(self, config: Any) -> Generator[None, Any, None]:
        self.enter_stage("the pytest_configure hooks")
        self.before_session(config)
        self.after_session(config, (yield))

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionstart(self, session: Any) -> Generator[None, Any, None]:
        self.enter_stage("the pytest_sessionstart hooks")
        self.before_start(session)
        yield
        self.after_start(session)
        self.enter_stage(messages.COLLECTION)

    def before_session(self, config: Any) -> None:
        xdist_face.switch_off(config.option, self.dist)
        marks.register(config)

    def before_start(self, session: Any) -> None:
        """A step for a subclass."""

    def after_start(self, session: Any) -> None:
        """A step for a subclass."""

    def after_session(self, config: Any, outcome: Any) -> None:
        self.report_wrong_usage(outcome)

    def report_wrong_usage(self, outcome: Any) -> None:
        error = outcome.excinfo[1] if outcome.excinfo and self._channel else None
        if isinstance(error, pytest.UsageError):
            self.send(messages.WrongUsage("\n".join(map(str, error.args))))
            error.args = ()  # The toolkit prints the error, so pytest must not.

    def _name_conftests(self, manager: Any) -> None:
        usual = manager._importconftest

        def import_conftest(path: Any, *arguments: Any, **named: Any) -> Any:
            __tracebackhide__ = True
            before = self._stage
            self.enter_stage(f"the import of {os.path.relpath(path, record.settings.top)}")
            try:
                return usual(path, *arguments, **named)
            finally:
                self.enter_stage(before)

        manager._importconftest = import_conftest
