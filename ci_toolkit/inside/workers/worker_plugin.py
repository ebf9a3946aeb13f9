"""A worker of a spread lane: pytest collects as usual, and then asks which test to run next.

Its reports go to the toolkit, which passes them on to the controller if there is one.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Generator, Iterator
from time import perf_counter as _clock
from typing import Any, Protocol

import pytest
from _pytest.fixtures import FixtureDef

from ci_toolkit.inside.masking.secrets import secrets_in
from ci_toolkit.inside.probing import accelerator, failures, record
from ci_toolkit.inside.probing.id_patterns import matcher
from ci_toolkit.inside.probing.probe_pytest import RecordingPlugin
from ci_toolkit.inside.probing.record import Os
from ci_toolkit.inside.probing.selection import Selection, path_of
from ci_toolkit.inside.workers import channel, fixtures, marks, messages, special_cases
from ci_toolkit.inside.workers.base_plugin import BasePlugin
from ci_toolkit.inside.workers.groups import groups_of
from ci_toolkit.inside.workers.lease_guard import LeaseGuard
from ci_toolkit.inside.workers.meter import FixtureMeter, Meter
from ci_toolkit.inside.workers.report_data import Serializer
from ci_toolkit.inside.workers.run_loop import replace_test_loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ci_toolkit.inside.workers.askers import Askers
    from ci_toolkit.inside.workers.isolation import Isolation

#: Of what a failed test printed, our own log gets this much. The controller gets it all.
_LONGEST_SECTION = 1 << 22
#: Beside a longer test than this, the wait for the toolkit's answer does not matter.
_QUICK_SECONDS = 0.005


class Role(Protocol):
    """What differs between one of several workers, and a run's only one."""

    channel: channel.Channel
    guard: LeaseGuard
    asked_dist: str

    def enter_stage(self, what: str) -> None: ...

    def about_collection(self, config: Any, items: list[Any]) -> tuple[list[str], list[Any]]:
        """What a controller needs: the ids of the tests, and the lines that plugins add."""

    def begin_tests(self, session: Any) -> None: ...

    def begin_test(self) -> None: ...

    def present(self, report: Any, is_quarantined: bool) -> dict[str, Any]:
        """Changes a report for this process's plugins. Returns the fields that it has replaced."""

    def report_fields(self, position: int) -> dict[str, Any]:
        """What the controller's plugins expect of a test's report."""

    def end_tests(self, session: Any, answer: messages.Exit) -> None: ...


def worker_plugins(selection: Selection) -> Iterator[object]:
    settings, askers, isolation = record.settings, None, None
    role: Role
    if settings.role == "worker":
        from ci_toolkit.inside.workers.identity import Identity

        role = Identity()
    elif settings.collects_only:
        yield BasePlugin()
        return
    else:
        from ci_toolkit.inside.workers.session_plugin import SessionPlugin

        role = SessionPlugin()
    yield role
    if settings.questions:
        from ci_toolkit.inside.workers.askers import Askers

        yield (askers := Askers(settings.questions))
    if settings.traced_root and not settings.collects_only:
        from ci_toolkit.inside.workers.isolation import Isolation

        yield (isolation := Isolation(role.channel))
    if not settings.collects_only:
        yield WorkerPlugin(selection, role, askers, isolation)
        yield from [FixtureMeter(role.channel)] if settings.measures else ()


class WorkerPlugin(RecordingPlugin):
    def __init__(
        self, selection: Selection, role: Role, askers: Askers | None, isolation: Isolation | None
    ) -> None:
        super().__init__(selection)
        self._role, self._channel = role, role.channel
        self._askers, self._isolation = askers, isolation
        self._unsent: list[Any] = []
        #: The calls of pytest's reporting hooks that have not been sent, each with its arguments.
        self._events: list[tuple[str, Any]] = []
        self._raised: messages.Exceptions = []
        self._ranks: dict[int, int] = {}
        self._position = self._deselected = self._failed_reports = 0
        self._late = self._partly_skipped = self._session_failed = False
        self._is_quarantined = matcher(record.settings.quarantine)
        self._meter = Meter(shares=record.settings.measures)
        self._watch_wide_fixtures()

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection(self, session: Any) -> Generator[None, Any, None]:
        config, cache = session.config, getattr(session.config, "cache", None)
        self._serializer = Serializer(config)
        self._last_failed = set(cache.get("cache/lastfailed", {}) if cache else ())
        yield
        self._serializer.look_at_plugins()
        replace_test_loop(config, self._run_tests, lambda text: self._send(messages.Note(text)))

    def pytest_collectstart(self, collector: Any) -> None:
        super().pytest_collectstart(collector)
        if isinstance(collector, pytest.File):
            self._send(messages.Importing(path_of(collector)))

    def pytest_itemcollected(self, item: Any) -> None:
        self._ranks[id(item)] = len(self._ranks)

    def pytest_deselected(self, items: list[Any]) -> None:
        self._deselected += len(items)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collectreport(self, report: Any) -> Generator[None, Any, None]:  # type: ignore[override]
        replaced = {} if report.passed else self._present(report)
        yield
        self._events, others = [], self._events
        if not report.passed:
            self._send_secrets()
            self._add_report("collect", report, _with(report, replaced))
        super().pytest_collectreport(_with(report, replaced))
        self._events = others
        # pytest's cache for --lf forgets a file that failed to import only upon such a report.
        if report.passed and report.nodeid in self._last_failed:
            self._add_report("collect", report, report)
        self._send(messages.Importing())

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
            error = call.excinfo.value
            self._raised += (raised := failures.described(failures.chain_of(error)))
            if not isinstance(error, (pytest.skip.Exception, pytest.xfail.Exception)):
                self._send(messages.TestRaised(raised, failures.traceback_of(error)))
        yield from super().pytest_runtest_makereport(item, call)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self, report: Any) -> Generator[None, Any, None]:  # type: ignore[override]
        replaced = self._present(report)
        yield
        own = _with(report, replaced)
        self._partly_skipped |= own.skipped and hasattr(own, "context")
        self._add_report("report", report, own)
        super().pytest_runtest_logreport(own)

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        if self._unsent:
            self._send()

    def _present(self, report: Any) -> dict[str, Any]:
        may_be_excused = report.failed and not (self._session_failed or self._late)
        is_excused = may_be_excused and self._is_quarantined(self._test_in(report))
        return self._role.present(report, bool(is_excused))

    def _send_secrets(self) -> None:
        self._send(messages.SecretsSeen(list(secrets_in(os.environ))))

    def _run_tests(self, session: Any) -> bool:
        """Returns False if pytest's own loop would run no test either."""
        config, items = session.config, list(session.items)
        options, misuse = config.option, self._role.guard.misuse()
        if misuse:
            self._send(messages.SessionFailed(misuse), messages.SessionStopped(misuse))
        is_broken = bool(session.testsfailed and not options.continue_on_collection_errors)
        runs_tests = not (is_broken or options.collectonly or misuse)
        self._send_collection(config, items, runs_tests)
        self._role.begin_tests(session)
        if misuse:
            raise session.Interrupted(misuse)
        if runs_tests:
            answer = self._run(session, items)
            if answer.excused:
                session.testsfailed = max(session.testsfailed - self._failed_reports, 0)
            self._send(messages.TornDown())
            self._role.enter_stage("pytest to write its reports and exit")
            self._role.end_tests(session, answer)
        return runs_tests

    def _send_collection(self, config: Any, items: list[Any], runs_tests: bool) -> None:
        self._send_secrets()
        settings, (ids, lines) = record.settings, self._role.about_collection(config, items)
        if not (self._isolation and self._isolation.follows):
            facts = (ids, self._deselected, lines, self._events)
            channel.save(f"{self._channel.prefix}.tests", facts)
        self._events = []
        collected = messages.Collected(
            tests=[self._test_of(path_of(item), item.nodeid) for item in items],
            runs_tests=runs_tests,
            groups=groups_of(items, self._role.asked_dist, config),
            ranks=[self._ranks.get(id(item), 0) for item in items] if settings.ranks else [],
            needs=marks.needs_of(items),
            parameters=fixtures.parameters_of(items) if settings.role == "worker" else [],
            fixtures=fixtures.users_of(items) if settings.measures else [],
            skipped=marks.skipped_among(items) if settings.role == "worker" else [],
        )
        self._send(collected)
        if self._isolation:
            self._isolation.after_collection(config, items)

    def _run(self, session: Any, items: list[Any]) -> messages.Exit:
        last = expected = None
        upcoming: list[int] = []
        while True:
            if reason := session.shouldfail or session.shouldstop:
                self._unsent.append(messages.SessionStopped(str(reason)))
            answer = self._next([] if reason else upcoming)
            self._role.begin_test()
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
            if reruns := special_cases.reruns_after_a_crash(item, answer.crashes):
                self._send(messages.MayRerun(reruns))
            self._meter.begin_test()
            began = _clock()
            session.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
            if Os.getpid() != record.pid:
                os._exit(0)  # A test has forked, and its child has come back here.
            last, expected = item, following
            is_quick = _clock() - began < _QUICK_SECONDS and not (self._raised or accelerator.fault)
            upcoming = answer.upcoming if is_quick else []
            self._end_test()

    def _next(self, upcoming: list[int]) -> Any:
        is_ahead = len(upcoming) > 1
        self._send(*filter(None, [self._meter.end_test()]), messages.WantsTest(is_ahead))
        if is_ahead:
            return messages.RunTest(upcoming[0], upcoming[1], upcoming=upcoming[1:])
        return self._channel.receive()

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
        self._raised, self._partly_skipped, self._session_failed = [], False, False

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
                    reported[:], self._session_failed = [error], True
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

    def _add_report(self, kind: str, shown: Any, own: Any) -> None:
        """`shown` is the report as this process's plugins have seen it."""
        data = self._serializer.data_of(shown)
        if kind == "report":
            data.update(self._role.report_fields(self._position))
        self._events.append((kind, data))
        self._failed_reports += shown.failed and not hasattr(shown, "wasxfail")
        if own.failed:
            self._send(messages.FailureText(_account_of(own, self._config.option.showcapture)))

    def _packed_events(self) -> bytes:
        events, self._events = self._events, []
        return channel.packed(events)

    def _send(self, *sent: Any) -> None:
        unsent, self._unsent = self._unsent, []
        self._channel.send(*unsent, *sent)


def _with(report: Any, fields: dict[str, Any]) -> Any:
    """A copy with these fields. `copy.copy` would take a tenth of a quick test's time."""
    if not fields:
        return report
    other = object.__new__(type(report))
    vars(other).update(vars(report))
    for name, value in fields.items():
        setattr(other, name, value)
    return other


def _account_of(report: Any, shown: str) -> str:
    pieces = [f"\n{f' {report.head_line or report.nodeid} ':_^80}", report.longreprtext]
    for title, text in report.sections:
        if shown == "all" or shown in title:
            pieces += [f"{f' {title} ':-^80}", text[-_LONGEST_SECTION:].rstrip("\n")]
    return "\n".join(pieces)
