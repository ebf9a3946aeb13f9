"""Makes a worker look like one of pytest-xdist's, to plugins, conftests and tests."""

from __future__ import annotations

import os
from collections.abc import Generator
from typing import Any

import pytest

from ci_toolkit.inside.preloading import hidden
from ci_toolkit.inside.probing import record
from ci_toolkit.inside.workers import channel, messages, special_cases
from ci_toolkit.inside.workers.base_plugin import BasePlugin
from ci_toolkit.inside.workers.terminal import Terminal
from ci_toolkit.inside.workers.thread_counts import apply_defaults

_IDENTITY = {"WORKER": "workerid", "WORKER_COUNT": "workercount", "TESTRUNUID": "testrunuid"}
_CONTROLLER_HOOKS = (
    *("pytest_configure_node", "pytest_testnodeready", "pytest_testnodedown"),
    *("pytest_xdist_node_collection_finished", "pytest_handlecrashitem", "pytest_report_header"),
    *("pytest_terminal_summary", "pytest_configure", "pytest_sessionstart", "pytest_sessionfinish"),
    "pytest_runtest_logreport",
)


class Identity(BasePlugin):
    """Waits until the controller has prepared this worker."""

    is_distributed = True

    def __init__(self) -> None:
        # A collect-only check sends no messages.
        prefix, talks = record.settings.pipes, not record.settings.collects_only
        self.channel = channel.Channel(prefix)
        if talks and not isinstance(self.channel.join(), messages.Begin):
            os._exit(0)
        super().__init__(self.channel if talks else None)
        self._given = given = channel.load(f"{prefix}.input")
        self._workerinput, self.asked_dist = given["workerinput"], given["dist"]
        for name, key in _IDENTITY.items():
            os.environ[f"PYTEST_XDIST_{name}"] = str(self._workerinput[key])
        os.environ.update(given["env"])
        apply_defaults(record.settings.defaults)
        self.lead_imports(inherited=given["env"])
        hidden.on_difference = self._ask_for_a_cold_start

    def _ask_for_a_cold_start(self, why: str) -> None:
        self.send(messages.NeedsColdStart(why))
        if not hidden.tests_have_begun:
            os._exit(0)

    def before_conftests(self, config: Any, parser: Any, args: list[str]) -> None:
        config.workerinput, config.workeroutput = self._workerinput, {}
        # Otherwise pytest-cov would erase the data of the workers that have ended.
        config.known_args_namespace.cov_append = True
        special_cases.unbatch_testmon()

    def before_session(self, config: Any) -> None:
        super().before_session(config)
        config.option.store_durations = False  # pytest-split's file is written once, for all.
        if temp := self._given["temp"]:
            config.option.basetemp = os.path.join(temp, f"popen-{self._workerinput['workerid']}")

    def before_start(self, session: Any) -> None:
        special_cases.save_early_coverage(session.config)
        special_cases.keep_benchmarks_unsaved(session.config)
        self._terminal = Terminal(session.config)
        self._terminal.mute()

    def after_start(self, session: Any) -> None:
        self._terminal.unmute()
        self._terminal.remove()

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: Any) -> Generator[None, Any, None]:
        config = session.config
        outcome = yield
        facts = {"shouldfail": session.shouldfail, "shouldstop": session.shouldstop}
        config.workeroutput.update(facts, exitstatus=int(session.exitstatus))
        output = (config.workeroutput, special_cases.measured_benchmarks(config))
        if self._channel:
            channel.save(f"{self.channel.prefix}.output", output)
        if not outcome.excinfo:
            self.send(messages.SessionEnded(int(session.exitstatus)))

    # As a `Role`.

    def about_collection(self, config: Any, items: list[Any]) -> tuple[list[str], list[Any]]:
        if self._given["no_conftests"]:
            hooks = (name for name in _CONTROLLER_HOOKS if _in_a_conftest(config, name))
            text = (
                "the controller ran without conftests, so these hooks did not run in it: "
                f"{', '.join(hooks) or 'none'}."
            )
            self.send(messages.Note(text))
        hook, start = config.hook.pytest_report_collectionfinish, config.invocation_params.dir
        lines = hook(config=config, items=items, start_path=start)
        return [item.nodeid for item in items] if self._given["wants_ids"] else [], lines

    def begin_tests(self, session: Any) -> None:
        session.config.option.maxfail = 0  # The toolkit counts the failures of all workers.
        hidden.tests_have_begun = True

    def begin_test(self) -> None:
        pass

    def present(self, report: Any, is_quarantined: bool) -> dict[str, Any]:
        return {}

    def report_fields(self, position: int) -> dict[str, Any]:
        ids = {"worker_id": "workerid", "testrun_uid": "testrunuid"}
        return {"item_index": position, **{k: self._workerinput[v] for k, v in ids.items()}}

    def end_tests(self, session: Any, answer: messages.Exit) -> None:
        pass


def _in_a_conftest(config: Any, hook: str) -> bool:
    return any(
        one.plugin_name.endswith("conftest.py")
        for one in getattr(config.hook, hook).get_hookimpls()
    )
