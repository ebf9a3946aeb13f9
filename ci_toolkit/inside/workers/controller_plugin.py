"""The controller of a spread lane: one real pytest session that receives every worker's reports.

It imports no test file and schedules nothing. To plugins and conftests it is pytest-xdist's
controller, so the terminal, JUnit, coverage and the cache are pytest's own, for the whole run.

A run with one worker has a controller only if that worker had to be replaced. The controller then
starts last, is nothing of xdist's, and shows only the summary.
"""

from __future__ import annotations

import os
import shutil
import signal
import uuid
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any

import pytest

from ci_toolkit.inside import exiting
from ci_toolkit.inside.masking.mask import Mask
from ci_toolkit.inside.probing import exit_wait, record, report_files, sessions
from ci_toolkit.inside.workers import channel, command_line, messages, special_cases
from ci_toolkit.inside.workers.replay import Node, Replayer
from ci_toolkit.inside.workers.reporting import ReportingPlugin, share_file
from ci_toolkit.inside.workers.xdist_face import others_implementing


class ControllerPlugin(ReportingPlugin):
    def __init__(self) -> None:
        self.is_distributed = record.settings.workers > 1 or bool(record.settings.traced_root)
        self.dist = "load" if self.is_distributed else "no"
        super().__init__(channel.Channel(record.settings.pipes))
        self._nodes: dict[str, Node] = {}
        self._is_ready = self._has_stopped = False
        self._planned: messages.Planned | None = None
        self._finish: messages.Finish | None = None
        #: How many tests the first worker deselected, and what its plugins said about that.
        self._collection: tuple[int, list[Any]] | None = None
        self.lead_imports()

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
        self._uid = getattr(options, "testrunuid", None) or uuid.uuid4().hex
        super().before_session(config)
        options.usepdb = options.trace = False
        if record.settings.in_container:
            options.basetemp = f"{self._folder}/tmp"
        elif not self.is_distributed:  # pytest would empty the folder that the workers have used.
            options.basetemp = None

    def after_session(self, config: Any, outcome: Any) -> None:
        # A conftest may refuse to start only because it sees no device.
        if self._is_ready or not record.settings.has_second_start:
            self.report_wrong_usage(outcome)
        self.hand_over_files(config)
        shutil.rmtree(f"{self._folder}/tmp", ignore_errors=True)

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: Any) -> None:
        if self.is_distributed:
            config.option.numprocesses = record.settings.workers

    def before_start(self, session: Any) -> None:
        super().before_start(session)
        sessions.enter("pytest")
        session.config.add_cleanup(sessions.leave)
        self._replayer = Replayer(session, self._top)
        if not self.is_distributed:  # The workers have shown the header and the progress.
            self._terminal.mute()
            special_cases.allow_no_coverage(session.config)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: Any) -> bool:
        config, reporter = session.config, self._terminal.reporter
        # Then the summary and the reports are still written when the run is cancelled.
        signal.signal(signal.SIGTERM, self._interrupt)
        if self.is_distributed and others_implementing(config, "pytest_xdist_make_scheduler"):
            self.send(messages.Note("pytest_xdist_make_scheduler is not used. Try --dist."))
        self._is_ready = True
        self.send(self.ready(config))
        exiting.freeze()  # At its end, pytest would search all that it holds for garbage.
        self._serve(until=lambda: self._planned or self._finish)
        if reporter and self._planned and self._collection:
            deselected, lines = self._collection
            self.show_plan(self._planned, deselected)
            reporter._write_report_lines_from_hooks(lines)
            reporter._tw.flush()
            reporter.showfspath = False
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: Any) -> bool:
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
        self._terminal.unmute()
        self.enter_stage("pytest to write its reports and exit")
        if self.is_distributed:
            config.option.numprocesses = len(self._nodes)
        if not (self._finish and self._finish.complete and self.is_distributed):
            special_cases.keep_snapshots(config)
        record.write("end", int(exitstatus))
        exit_wait.start_for(config)
        self.send(self.finished(session))
        yield
        self.send(self.finished(session))

    def _interrupt(self, number: int, frame: Any) -> None:
        raise self._session.Interrupted("the run was stopped")

    def _serve(self, until: Callable[[], Any]) -> None:
        session = self._session
        with self._replayer.writing_in_batches() as flush:
            while not until():
                if not self.channel.has_unread:
                    flush()
                self._handle(self.channel.receive())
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
        elif isinstance(message, messages.WorkerCollected):
            self._take_collection(f"{self._folder}/{message.worker}", node)
        elif isinstance(message, messages.WorkerDown):
            self._take_output(f"{self._folder}/{message.worker}", node, message.error)
        elif isinstance(message, messages.Planned):
            self._planned, self._session.testscollected = message, message.tests
        elif isinstance(message, messages.HideSecrets):
            replayer.mask = Mask(*message)
        elif isinstance(message, messages.Backlog):
            special_cases.backdate(self._config, message.seconds)
            for earlier in channel.messages_in(f"{self._folder}/{messages.BACKLOG}"):
                self._handle(earlier)
        elif isinstance(message, messages.Finish):
            self._finish = message

    def _take_collection(self, prefix: str, node: Node | None) -> None:
        ids, deselected, lines, events = channel.load(f"{prefix}.tests")
        self._collection = self._collection or (deselected, lines)
        if node:
            self._config.hook.pytest_testnodeready(node=node)
        self._replayer.replay(events, node, quarantined=False)
        if node:
            self._config.hook.pytest_xdist_node_collection_finished(node=node, ids=ids)

    def _take_output(self, prefix: str, node: Node | None, error: str) -> None:
        with suppress(OSError, EOFError, ValueError):  # The worker has died.
            output, measured = channel.load(f"{prefix}.output")
            special_cases.add_benchmarks(self._config, measured)
            if node:
                node.workeroutput = output
        if node:
            self._config.hook.pytest_testnodedown(node=node, error=error or None)
        elif data := report_files.coverage_data(self._config):
            # pytest-cov combines the files that are named like this.
            share_file(f"{prefix}.coverage", f"{data}.{os.getpid()}.{os.path.basename(prefix)}")

    def _add_worker(self, name: str, count: int) -> None:
        config = self._config
        node = self._nodes[name] = Node(config, f"gw{len(self._nodes)}", count, self._uid)
        config.hook.pytest_configure_node(node=node)
        if record.settings.in_container and "cov_master_host" in node.workerinput:
            node.workerinput["cov_master_host"] = ""  # Makes pytest-cov send the data.
        # What a hook has set after it saw no device could send the tests to the CPU.
        changed = {k: v for k, v in os.environ.items() if self._env.get(k) != v}
        factory = getattr(config, "_tmp_path_factory", None)
        given = {
            "workerinput": node.workerinput,
            "env": {} if record.settings.devices_hidden else changed,
            "temp": str(factory.getbasetemp()) if factory else "",
            "dist": self.asked_dist,
            "no_conftests": record.settings.no_conftests,
            "wants_ids": others_implementing(config, "pytest_xdist_node_collection_finished"),
        }
        channel.save(f"{self._folder}/{name}.input", given)
        self.send(messages.Configured(name))
