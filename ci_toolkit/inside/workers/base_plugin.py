"""What every pytest session of a spread lane does, whether it is a worker or the controller."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from ci_toolkit.inside.probing import record
from ci_toolkit.inside.workers import command_line, marks, messages, special_cases, xdist_face
from ci_toolkit.inside.workers.channel import Channel
from ci_toolkit.inside.workers.lease_guard import LeaseGuard


class BasePlugin:
    """Used by itself, with no channel, for a command that only informs."""

    dist = "no"

    def __init__(self, channel: Channel | None = None) -> None:
        self._channel = channel
        self.guard = LeaseGuard(record.settings.guarded, self.on_lease_restored)
        #: The names of the options that conftests have added.
        self.switches: list[str] = []

    def send(self, *sent: Any) -> None:
        if self._channel:
            self._channel.send(*sent)

    def on_lease_restored(self, text: str) -> None:
        self.send(messages.Note(text))

    def before_conftests(self, config: Any, parser: Any, args: list[str]) -> None:
        """A step for a subclass."""

    @pytest.hookimpl(hookwrapper=True)
    def pytest_load_initial_conftests(
        self, early_config: Any, parser: Any, args: list[str]
    ) -> Generator[None, Any, None]:
        xdist_face.provide(early_config, parser, args)
        xdist_face.switch_off(early_config.known_args_namespace, self.dist)
        special_cases.link_rerunfailures(can_connect=not record.settings.in_container)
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
        self.before_session(config)
        self.after_session(config, (yield))

    def before_session(self, config: Any) -> None:
        xdist_face.switch_off(config.option, self.dist)
        marks.register(config)

    def after_session(self, config: Any, outcome: Any) -> None:
        self.report_wrong_usage(outcome)

    def report_wrong_usage(self, outcome: Any) -> None:
        if outcome.excinfo and isinstance(error := outcome.excinfo[1], pytest.UsageError):
            self.send(messages.WrongUsage("\n".join(map(str, error.args))))
