"""The controller of a spread lane: one real pytest session that receives every worker's reports.

It imports no test file and schedules nothing. To plugins and conftests it is pytest-xdist's
controller, so the terminal, JUnit, coverage and the cache are pytest's own, for the whole run.
"""

from __future__ import annotations

import os
import shutil
import signal
import sys
import uuid
from collections.abc import Callable, Generator
from contextlib import nullcontext, suppress
from types import SimpleNamespace
from typing import Any

import pytest

from ci_toolkit.inside.masking.mask import Mask
from ci_toolkit.inside.probing import exit_wait, record, report_files, sessions
from ci_toolkit.inside.workers import channel, command_line, messages, special_cases
from ci_toolkit.inside.workers.base_plugin import BasePlugin
from ci_toolkit.inside.workers.identity import muted
from ci_toolkit.inside.workers.replay import Node, Replayer
from ci_toolkit.inside.workers.xdist_face import others_implementing

_LEFT_OUT = SimpleNamespace(nodeid="")


class ControllerPlugin(BasePlugin):
    dist = "load"

    def __init__(self) -> None:
        self._pipes = channel.Channel(record.settings.pipes)
        super().__init__(self._pipes)
        self._folder, self._top = os.path.dirname(self._pipes.prefix), record.settings.top
        self._nodes: dict[str, Node] = {}
        self._is_ready = self._has_stopped = False
        self._planned: messages.Planned | None = None
        self._finish: messages.Finish | None = None
        #: How many tests the first worker deselected, and what its plugins said about that.
        self._collection: tuple[int, list[Any]] | None = None
        for name in ("WORKER", "WORKER_COUNT", "TESTRUNUID"):
            os.environ.pop(f"PYTEST_XDIST_{name}", None)

    def on_lease_restored(self, text: str) -> None:
        """The workers meet the same conftest, and say so."""

    def before_conftests(self, config: Any, parser: Any, args: list[str]) -> None:
        if record.settings.no_conftests:
            config.known_args_namespace.noconftest = True
            config.known_args_namespace.strict_config = False
            command_line.drop_unknown(parser, args)

    def before_session(self, config: Any) -> None:
        options = config.option
        self._config, self._env = config, dict(os.environ)
        self._asked = getattr(options, "numprocesses", None), getattr(options, "dist", None) or "no"
        self._uid = getattr(options, "testrunuid", None) or uuid.uuid4().hex
        self._junit = getattr(options, "xmlpath", None)
        super().before_session(config)
        options.usepdb = options.trace = False
        if record.settings.in_container:
            options.basetemp = f"{self._folder}/tmp"
        elif folder := record.settings.task:
            report_files.redirect(options, self._top, f"{folder}/reports")

    def after_session(self, config: Any, outcome: Any) -> None:
        # A conftest may refuse to start only because it sees no device.
        if self._is_ready or not record.settings.has_second_start:
            self.report_wrong_usage(outcome)
        plugin = report_files.coverage_plugin(config)
        data = [plugin.cov_controller.cov.get_option("run:data_file")] if plugin else []
        if data and record.settings.is_part:
            with suppress(OSError):
                shutil.copyfile(data[0], f"{self._folder}/coverage")
                os.chmod(f"{self._folder}/coverage", 0o644)
        if record.settings.in_container:
            more = [*data, *(report_files.coverage_reports(plugin).values() if plugin else ())]
            report_files.copy_out(config.option, more, self._top, f"{self._folder}/reports")
            shutil.rmtree(f"{self._folder}/tmp", ignore_errors=True)

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: Any) -> None:
        config.option.numprocesses = record.settings.workers

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionstart(self, session: Any) -> Generator[None, Any, None]:
        config = session.config
        sessions.enter("pytest")
        config.add_cleanup(sessions.leave)
        self._session, self._replayer = session, Replayer(session, self._top)
        self._terminal = config.pluginmanager.get_plugin("terminalreporter")
        special_cases.enable_benchmarks(config, is_worker=False)
        yield

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: Any) -> bool:
        config = session.config
        # Then the summary and the reports are still written when the run is cancelled.
        signal.signal(signal.SIGTERM, self._interrupt)
        if others_implementing(config, "pytest_xdist_make_scheduler"):
            self.send(messages.Note("pytest_xdist_make_scheduler is not used. Try --dist."))
        self._is_ready = True
        self.send(self._ready(config))
        self._serve(until=lambda: self._planned or self._finish)
        if self._terminal and self._planned and self._collection:
            deselected, lines = self._collection
            left_out = deselected + self._planned.left_out
            self._terminal._numcollected = self._planned.tests + left_out
            if left_out:
                self._terminal._add_stats("deselected", [_LEFT_OUT] * left_out)
            self._terminal.report_collect(True)
            self._terminal._write_report_lines_from_hooks(lines)
            self._terminal._tw.flush()
            if config.option.numprocesses > 1:
                self._terminal.showfspath = False
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: Any) -> bool:
        is_hidden = self._terminal and record.settings.interactive  # The worker has the terminal.
        with muted(self._terminal) if is_hidden else nullcontext():
            self._serve(until=lambda: self._finish)
        assert self._finish
        errors = self._replayer.collection_errors
        if (
            errors
            and self._finish.stopped
            and not session.config.option.continue_on_collection_errors
        ):
            raise session.Interrupted(f"{errors} error{'s' * (errors > 1)} during collection")
        if session.shouldfail:
            raise session.Failed(session.shouldfail)
        if session.shouldstop or self._finish.stopped:
            raise session.Interrupted(session.shouldstop or self._finish.stopped)
        return True

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: Any, exitstatus: int) -> Generator[None, Any, None]:
        config = session.config
        config.option.numprocesses = len(self._nodes)
        if not (self._finish and self._finish.complete):
            special_cases.keep_snapshots(config)
        record.write("end", int(exitstatus))
        exit_wait.start()
        yield
        has_testmon = config.pluginmanager.has_plugin("TestmonSelect") and not session.exitstatus
        why_empty = "pytest-testmon found no test that a change affects" if has_testmon else ""
        self.send(messages.Finished(self._low_coverage(config), why_empty))

    def _interrupt(self, number: int, frame: Any) -> None:
        raise self._session.Interrupted("the run was stopped")

    def _ready(self, config: Any) -> messages.Ready:
        options, (workers, dist), most = config.option, self._asked, 0
        if workers in ("auto", "logical") and others_implementing(
            config, "pytest_xdist_auto_num_workers"
        ):
            options.numprocesses = workers
            most = max(config.hook.pytest_xdist_auto_num_workers(config=config) or 0, 0)
            options.numprocesses = min(most or sys.maxsize, record.settings.workers)
        facts: dict[str, Any] = {
            "selection": command_line.selection(config, self._top, self.switches),
            "rootdir": os.path.relpath(config.rootpath, self._top),
            "junit": report_files.named_from(self._top, self._junit) if self._junit else "",
            "coverage": self._leave_coverage_to_merge(config),
        }
        if path := getattr(options, "durations_path", None):
            facts["split_durations"] = report_files.named_from(self._top, path)
        return messages.Ready(
            dist=dist,
            maxfail=options.maxfail or 0,
            quiet=options.verbose < 0,
            most_workers=most,
            handles_crashes=others_implementing(config, "pytest_handlecrashitem"),
            measures_coverage=bool(report_files.coverage_plugin(config)),
            paths=command_line.places_of_paths(config, record.settings.arguments_given),
            seeds=command_line.seeds(options),
            facts=facts,
        )

    def _leave_coverage_to_merge(self, config: Any) -> dict[str, Any] | None:
        """A part has only some of the coverage, so no limit can be applied to it."""
        if not (record.settings.is_part and (plugin := report_files.coverage_plugin(config))):
            return None
        options, settings = plugin.options, report_files.coverage_settings(plugin, self._top)
        limit, options.cov_fail_under = settings["limit"], 0
        if limit:
            self.send(messages.Note(f"the coverage limit of {limit:g}% is left to `merge`."))
        if record.settings.is_task:  # The submitting process writes them, for all tasks.
            options.cov_report = plugin.cov_controller.cov_report = {}
        return settings

    def _low_coverage(self, config: Any) -> str:
        plugin = report_files.coverage_plugin(config)
        total, limit = plugin and plugin.cov_total, plugin and plugin.options.cov_fail_under
        is_low = total is not None and limit and total < limit
        return f"the coverage is {total:.2f}%, and its limit is {limit:g}%" if is_low else ""

    def _serve(self, until: Callable[[], Any]) -> None:
        session = self._session
        with self._replayer.writing_in_batches() as flush:
            while not until():
                if not self._pipes.has_unread:
                    flush()
                self._handle(self._pipes.receive())
                if (reason := session.shouldfail or session.shouldstop) and not self._has_stopped:
                    self._has_stopped = True
                    self.send(messages.SessionStopped(str(reason)))

    def _handle(self, message: Any) -> None:
        replayer, node = self._replayer, self._nodes.get(getattr(message, "worker", ""))
        if isinstance(message, messages.Reports):
            replayer.replay_packed(message.data, node, message.quarantined)
        elif isinstance(message, messages.Failure):
            runs_again = replayer.report_failure(message, node)
            if message.ask:
                self.send(messages.CrashHandled(message.test, runs_again))
        elif isinstance(message, messages.AddWorker):
            self._add_worker(message.worker, message.workers)
        elif isinstance(message, messages.WorkerCollected) and node:
            ids, deselected, lines, events = channel.load(f"{self._folder}/{message.worker}.tests")
            self._collection = self._collection or (deselected, lines)
            self._config.hook.pytest_testnodeready(node=node)
            replayer.replay(events, node, quarantined=False)
            self._config.hook.pytest_xdist_node_collection_finished(node=node, ids=ids)
        elif isinstance(message, messages.WorkerDown) and node:
            with suppress(OSError, EOFError, ValueError):  # The worker has died.
                node.workeroutput, measured = channel.load(
                    f"{self._folder}/{message.worker}.output"
                )
                special_cases.add_benchmarks(self._config, measured)
            self._config.hook.pytest_testnodedown(node=node, error=message.error or None)
        elif isinstance(message, messages.Planned):
            self._planned, self._session.testscollected = message, message.tests
        elif isinstance(message, messages.HideSecrets):
            replayer.mask = Mask(*message)
        elif isinstance(message, messages.Finish):
            self._finish = message

    def _add_worker(self, name: str, count: int) -> None:
        config = self._config
        id = f"gw{len(self._nodes)}" if count > 1 else "master"
        node = self._nodes[name] = Node(config, id, count, self._uid)
        config.hook.pytest_configure_node(node=node)
        if record.settings.in_container and "cov_master_host" in node.workerinput:
            node.workerinput["cov_master_host"] = ""  # Makes pytest-cov send the data.
        # What a hook has set after it saw no device could send the tests to the CPU.
        changed = {k: v for k, v in os.environ.items() if self._env.get(k) != v}
        factory, cache = getattr(config, "_tmp_path_factory", None), getattr(config, "cache", None)
        given = {
            "workerinput": node.workerinput,
            "env": {} if record.settings.devices_hidden else changed,
            "temp": str(factory.getbasetemp()) if factory else "",
            "dist": self._asked[1],
            "no_conftests": record.settings.no_conftests,
            "wants_ids": others_implementing(config, "pytest_xdist_node_collection_finished"),
            "last_failed": set(cache.get("cache/lastfailed", {}) if cache else ()),
        }
        channel.save(f"{self._folder}/{name}.input", given)
        self.send(messages.Configured(name))
