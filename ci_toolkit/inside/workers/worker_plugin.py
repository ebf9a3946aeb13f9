"""A worker of a spread lane: pytest collects as usual, and then asks which test to run next.

Its reports go to the toolkit, which passes them on to the controller.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Generator, Iterator
from typing import Any

import pytest
from _pytest.fixtures import FixtureDef

from ci_toolkit.inside.masking.secrets import secrets_in
from ci_toolkit.inside.probing import accelerator, failures, record
from ci_toolkit.inside.probing.probe_pytest import RecordingPlugin
from ci_toolkit.inside.probing.record import Os
from ci_toolkit.inside.probing.selection import Selection, path_of
from ci_toolkit.inside.workers import channel, marks, messages
from ci_toolkit.inside.workers.askers import Askers
from ci_toolkit.inside.workers.groups import groups_of
from ci_toolkit.inside.workers.identity import Identity
from ci_toolkit.inside.workers.meter import Meter

_CONTROLLER_HOOKS = (
    *("pytest_configure_node", "pytest_testnodeready", "pytest_testnodedown"),
    *("pytest_xdist_node_collection_finished", "pytest_handlecrashitem", "pytest_report_header"),
    *("pytest_terminal_summary", "pytest_configure", "pytest_sessionstart", "pytest_sessionfinish"),
    "pytest_runtest_logreport",
)
#: Of what a failed test printed, our own log gets this much. The controller gets it all.
_LONGEST_SECTION = 1 << 22


def worker_plugins(selection: Selection) -> Iterator[object]:
    yield (identity := Identity())
    askers = Askers(record.settings.questions) if record.settings.questions else None
    yield from filter(None, [askers])
    if not record.settings.collects_only:
        yield WorkerPlugin(selection, identity, askers)


class WorkerPlugin(RecordingPlugin):
    def __init__(self, selection: Selection, identity: Identity, askers: Askers | None) -> None:
        super().__init__(selection)
        self._identity, self._channel = identity, identity.channel
        self._askers, self._pid = askers, Os.getpid()
        self._unsent: list[Any] = []
        #: The calls of pytest's reporting hooks that have not been sent, each with its arguments.
        self._events: list[tuple[str, Any]] = []
        self._raised: messages.Exceptions = []
        self._ranks: dict[int, int] = {}
        self._position = self._deselected = self._failed_reports = 0
        self._late = self._partly_skipped = False
        self._meter = Meter(shares=record.settings.measures)
        self._watch_wide_fixtures()

    def pytest_collectstart(self, collector: Any) -> None:
        super().pytest_collectstart(collector)
        if isinstance(collector, pytest.File):
            self._send(messages.Importing(path_of(collector)))

    def pytest_itemcollected(self, item: Any) -> None:
        self._ranks[id(item)] = len(self._ranks)

    def pytest_deselected(self, items: list[Any]) -> None:
        self._deselected += len(items)

    def pytest_collectreport(self, report: Any) -> None:
        self._events, others = [], self._events
        if not report.passed:
            self._send_secrets()
            self._add_report("collect", report)
        super().pytest_collectreport(report)
        self._events = others
        # pytest's cache for --lf forgets a file that failed to import only upon such a report.
        if report.passed and report.nodeid in self._identity.given["last_failed"]:
            self._add_report("collect", report)
        self._send(messages.Importing())

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: Any) -> bool | None:
        config, items = session.config, list(session.items)
        options, misuse = config.option, self._identity.guard.misuse()
        if misuse:
            self._send(messages.SessionFailed(misuse), messages.SessionStopped(misuse))
        is_broken = bool(session.testsfailed and not options.continue_on_collection_errors)
        runs_tests = not (is_broken or options.collectonly or misuse)
        self._send_secrets()
        self._save_collection(config, items)
        tests = [self._test_of(path_of(item), item.nodeid) for item in items]
        groups = groups_of(items, self._identity.given["dist"], config)
        ranks = [self._ranks.get(id(item), 0) for item in items] if record.settings.ranks else []
        self._send(messages.Collected(tests, runs_tests, groups, ranks, marks.needs_of(items)))
        if not runs_tests:
            return None
        options.maxfail = 0  # The toolkit counts the failures of all workers.
        if self._run(session, items).excused:
            session.testsfailed = max(session.testsfailed - self._failed_reports, 0)
        self._send(messages.TornDown())
        return True

    def pytest_runtest_logstart(self, nodeid: str, location: Any) -> None:  # type: ignore[override]
        self._events.append(("start", (nodeid, location)))

    def pytest_runtest_logfinish(self, nodeid: str, location: Any) -> None:
        self._events.append(("finish", (nodeid, location)))

    def pytest_warning_recorded(self, warning_message: Any, when: str, nodeid: str) -> None:
        found, category = warning_message, warning_message.category
        facts = (str(found.message), category.__module__, category.__name__)
        self._events.append(("warning", (*facts, found.filename, found.lineno, when, nodeid)))

    def pytest_enter_pdb(self) -> None:
        if not record.settings.interactive:
            self._send(messages.Note("a debugger needs the terminal. Add --interactive."))

    def pytest_keyboard_interrupt(self, excinfo: Any) -> None:
        super().pytest_keyboard_interrupt(excinfo)
        if self._cut_short:
            print(f"pytest.exit: {excinfo.value.msg}", file=sys.stderr)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Generator[None, Any, None]:
        # A device fault harms the process even if the test expects to fail, or passes on a rerun.
        if call.excinfo:
            self._meter.note_failure()
            self._raised += failures.described(failures.chain_of(call.excinfo.value))
        yield from super().pytest_runtest_makereport(item, call)

    def pytest_runtest_logreport(self, report: Any) -> None:
        self._partly_skipped |= report.skipped and hasattr(report, "context")
        self._add_report("report", report)
        super().pytest_runtest_logreport(report)

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        if self._unsent:
            self._send()

    def _send_secrets(self) -> None:
        self._send(messages.SecretsSeen(list(secrets_in(os.environ))))

    def _save_collection(self, config: Any, items: list[Any]) -> None:
        hook = config.hook.pytest_report_collectionfinish
        paths = dict.fromkeys(("start_path", "startdir"), config.invocation_params.dir)
        asked = {"config": config, "items": items, **paths}
        lines = hook(**{name: asked[name] for name in hook.spec.argnames})
        ids = [item.nodeid for item in items] if self._identity.given["wants_ids"] else []
        channel.save(f"{self._channel.prefix}.tests", (ids, self._deselected, lines, self._events))
        self._events = []
        if self._identity.given["no_conftests"]:
            hooks = (name for name in _CONTROLLER_HOOKS if _in_a_conftest(config, name))
            text = (
                "the controller ran without conftests, so these hooks did not run in it: "
                f"{', '.join(hooks) or 'none'}."
            )
            self._send(messages.Note(text))

    def _run(self, session: Any, items: list[Any]) -> messages.Exit:
        last = expected = None
        while True:
            if reason := session.shouldfail or session.shouldstop:
                self._unsent.append(messages.SessionStopped(str(reason)))
            self._send(*filter(None, [self._meter.end_test()]), messages.WantsTest())
            answer = self._channel.receive()
            item = None if isinstance(answer, messages.Exit) else items[answer.position]
            if self._askers and item and (asks := self._askers.begin_test(item, answer.stays)):
                self._unsent.append(messages.TestEnded(asks=asks))
                continue
            if expected is not None and item is not expected:
                self._tear_down(session, last, item)
            if isinstance(answer, messages.Exit):
                return answer
            self._position = answer.position
            following = None if answer.following is None else items[answer.following]
            self._meter.begin_test()
            session.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
            if Os.getpid() != self._pid:
                os._exit(0)  # A test has forked, and its child has come back here.
            last, expected = item, following
            self._end_test()

    def _end_test(self) -> None:
        ended = messages.TestEnded(
            data=self._packed_events(),
            raised=self._raised,
            partly_skipped=self._partly_skipped,
            asks=self._askers.end_test() if self._askers else "",
            ran_out=self._meter.ran_out(),
            faulted=bool(accelerator.fault),
        )
        self._unsent.append(ended)
        self._raised, self._partly_skipped = [], False

    def _tear_down(self, session: Any, last: Any, following: Any) -> None:
        """End the fixtures that were kept for a test that went to another worker after all."""
        call = pytest.CallInfo.from_call(
            lambda: session._setupstate.teardown_exact(following), "teardown"
        )
        if call.excinfo:
            self._late = True
            report = pytest.TestReport.from_item_and_call(last, call)
            chain = failures.chain_of(call.excinfo.value)
            vars(report).update(
                ci_toolkit_path=path_of(last), ci_toolkit_exceptions=failures.described(chain)
            )
            last.ihook.pytest_runtest_logreport(report=report)
            self._late = False

    def _watch_wide_fixtures(self) -> None:
        """pytest blames whichever test came last for the teardown of a fixture that many use."""
        finish = FixtureDef.finish
        reported: list[BaseException] = []

        def watched_finish(fixture: Any, request: Any) -> None:
            __tracebackhide__ = True
            try:
                finish(fixture, request)
            except (Exception, pytest.fail.Exception) as error:
                is_ours = fixture.scope != "function" and request.config is self._config
                if is_ours and error not in reported:
                    reported[:] = [error]
                    text = f"{type(error).__name__}: {failures.message_of(error)}".split("\n")[0]
                    reason = f"the teardown of the {fixture.scope} fixture {fixture.argname} failed"
                    raised = failures.described(failures.chain_of(error))
                    self._send(messages.SessionFailed(f"{reason}: {text[:200]}", raised))
                raise

        FixtureDef.finish = watched_finish  # type: ignore[method-assign, assignment]

    def _record(self, kind: str, *fields: Any) -> None:
        if kind == "case":
            case = messages.CaseEnded(*fields)
            if self._late or (self._events and self._events[-1][0] == "collect"):
                case = case._replace(late=self._late, data=self._packed_events())
            self._unsent.append(case)

    def _add_report(self, kind: str, report: Any) -> None:
        config, given = self._config, self._identity.workerinput
        data = config.hook.pytest_report_to_serializable(config=config, report=report)
        for name in ("ci_toolkit_path", "ci_toolkit_exceptions", "ci_toolkit_place"):
            data.pop(name, None)
        if kind == "report":
            data["worker_id"], data["testrun_uid"] = given["workerid"], given["testrunuid"]
            data["item_index"] = self._position
        self._events.append((kind, data))
        if report.failed:
            self._failed_reports += not hasattr(report, "wasxfail")
            self._send(messages.FailureText(_account_of(report, config.option.showcapture)))

    def _packed_events(self) -> bytes:
        events, self._events = self._events, []
        return channel.packed(events)

    def _send(self, *sent: Any) -> None:
        unsent, self._unsent = self._unsent, []
        self._channel.send(*unsent, *sent)


def _in_a_conftest(config: Any, hook: str) -> bool:
    return any(
        one.plugin_name.endswith("conftest.py")
        for one in getattr(config.hook, hook).get_hookimpls()
    )


def _account_of(report: Any, shown: str) -> str:
    pieces = [f"\n{f' {report.head_line or report.nodeid} ':_^80}", report.longreprtext]
    for title, text in report.sections:
        if shown == "all" or shown in title:
            pieces += [f"{f' {title} ':-^80}", text[-_LONGEST_SECTION:].rstrip("\n")]
    return "\n".join(pieces)
