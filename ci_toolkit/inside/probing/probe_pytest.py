"""Records what any pytest session finds, through a plugin that every session is given."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Callable, Generator, Iterator
from functools import wraps
from typing import Any

import pytest  # Already imported by the test file: that is what loads this module.

from ci_toolkit.inside import ASIDE_VARIABLE, START_SCRIPT
from ci_toolkit.inside.probing import accelerator, calls, exit_wait, failures, record, sessions
from ci_toolkit.inside.probing.coverage_files import CoverageFiles
from ci_toolkit.inside.probing.id_patterns import matcher
from ci_toolkit.inside.probing.selection import Selection, path_of

#: An xdist worker has no report of its own, so its controller gets its records under this key.
_RECORDS = "ci_toolkit_records"
_NO_TESTS = 5
_BEST_TO_WORST = ("passed", "skipped", "failed", "error")


def watch(module: Any) -> None:
    from _pytest.config import PytestPluginManager

    construct, main = PytestPluginManager.__init__, module.main

    @wraps(construct)
    def with_plugins(manager: Any, *arguments: Any, **keywords: Any) -> None:
        construct(manager, *arguments, **keywords)
        if not sessions.nested():
            for plugin in _plugins():
                manager.register(plugin, f"ci-toolkit-{type(plugin).__name__}")

    @wraps(main)
    def watched_main(*arguments: Any, **keywords: Any) -> Any:
        if sessions.nested() or record.settings.collects_only:
            return main(*arguments, **keywords)
        if record.settings.arguments:
            arguments = (
                _with_own(arguments[0] if arguments else keywords.pop("args", None)),
                *arguments[1:],
            )
        calls.pause()
        try:
            status = main(*arguments, **keywords)
        finally:
            calls.resume()
        sessions.main_returned()
        # Wrong usage and a broken conftest.py end before any session begins.
        record.write("returned", int(status))
        return status

    PytestPluginManager.__init__ = with_plugins  # type: ignore[method-assign, assignment]
    module.main = watched_main


def _plugins() -> Iterator[object]:
    settings, aside = record.settings, os.environ.get(ASIDE_VARIABLE)
    if folder := settings.task or aside:
        yield _CacheElsewhere(f"{folder}/pytest-cache")
    if aside:
        from ci_toolkit.inside.probing.reports_aside import ReportsAside

        yield ReportsAside(aside)
    if settings.role == "controller":
        from ci_toolkit.inside.workers.controller_plugin import ControllerPlugin

        yield ControllerPlugin()
        return
    yield (selection := Selection(settings))
    if settings.data_name:
        yield CoverageFiles(settings.data_name)
    if settings.role == "info_only":
        from ci_toolkit.inside.workers.base_plugin import BasePlugin

        yield BasePlugin()
    is_worker = settings.role in ("worker", "session")
    if is_worker:
        from ci_toolkit.inside.workers.worker_plugin import worker_plugins

        yield from worker_plugins(selection)
    if settings.collects_only:
        yield _CollectOnly()
    elif not is_worker:
        yield RecordingPlugin(selection)


def _with_own(given: Any) -> list[Any]:
    """Adds the user's arguments, since most files call pytest.main() with a fixed list."""
    words = (
        sys.argv[1:]
        if given is None
        else list(given)
        if isinstance(given, (list, tuple))
        else [given]
    )
    own = list(record.settings.arguments)
    has_them = any(words[n : n + len(own)] == own for n in range(len(words)))
    return words if has_them else [*words, *own]


class _CacheElsewhere:
    """`-o cache_dir` would be an unknown option to a project that switches the cache off."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: Any) -> None:
        config._inicache["cache_dir"] = self._folder


class _CollectOnly:
    """For a run that only collects, to tell whether a whole lane has any test."""

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            record.write("other-parts")

    def pytest_collection_finish(self, session: Any) -> None:
        if session.items:
            record.write("other-parts")


class _Quarantine:
    """Keeps a quarantined failure from counting towards -x, which would leave other tests out."""

    def __init__(self, config: Any, test_in: Callable[[Any], str]) -> None:
        self._config, self._test_in = config, test_in
        self._matches = matcher(record.settings.quarantine)

    # A wrapper, so that the limit is raised before the session counts the failure.
    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_logreport(self, report: Any) -> Generator[None, Any, None]:
        if report.failed and self._matches(self._test_in(report)):
            for owner in (self._config.option, self._config.pluginmanager.get_plugin("dsession")):
                if getattr(owner, "maxfail", 0):
                    owner.maxfail += 1
        yield


class RecordingPlugin:
    """Writes a record as each test begins and ends."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        #: The reports of each test under way, by its id and its xdist worker.
        self._reports: dict[tuple[str, object], list[Any]] = {}
        self._rerun: set[str] = set()
        self._ended: set[str] = set()
        #: The items that have had an outcome. A plugin may change the id in their reports.
        self._reported: set[int] = set()
        self._collected_by_xdist: list[str] = []
        #: The test that has spoilt the device's context, and whether the running test has failed.
        self._has_spoilt: Any = None
        self._has_failed = self._cut_short = False
        self._activity: object = None
        self._config: Any = None
        self._paths: dict[str, str] = {}
        self._shares = json.loads(os.environ.pop(record.SHARES_VARIABLE, "[]"))
        #: The share of each xdist worker that is alive.
        self._taken: dict[str, int] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: Any) -> None:
        self._config = session.config
        if record.settings.quarantine:
            session.config.pluginmanager.register(_Quarantine(session.config, self._test_in))
        sessions.enter("pytest")
        session.config.add_cleanup(sessions.leave)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_newgateway(self, gateway: Any) -> None:
        from ci_toolkit.inside.probing import xdist_worker

        if gateway.spec.popen:  # A worker on another host cannot import our modules.
            channel = gateway.remote_exec(xdist_worker)
            home = os.path.abspath(f"{START_SCRIPT}/../../..")
            channel.send((home, vars(record.settings), self._next_share(gateway)))
            channel.waitclose()

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: list[Any]) -> None:
        if record.settings.role != "file" and len(specs) > max(len(self._shares), 1):
            fix = "Give -n in the lane's `args`."
            record.write("warning", f"some xdist workers share their devices and ports. {fix}")

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._taken.pop(node.gateway.id, None)
        for fields in getattr(node, "workeroutput", {}).get(_RECORDS, ()):
            record.write(*fields)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._collected_by_xdist = list(ids)

    def _next_share(self, gateway: Any) -> dict[str, str]:
        """A worker that replaces a crashed one gets that one's share."""
        if not self._shares:
            return {}
        taken = list(self._taken.values())
        number = self._taken[gateway.id] = min(range(len(self._shares)), key=taken.count)
        return dict(self._shares[number])

    def pytest_collectstart(self, collector: Any) -> None:
        # The id of a file outside the rootdir does not say where the file is.
        if isinstance(collector, pytest.File):
            self._paths[collector.nodeid] = path_of(collector)
            self._note_file(path_of(collector))

    def pytest_collectreport(self, report: Any) -> None:
        # Every part of a lane meets a folder that skips itself, and one of them counts it.
        if report.failed or (report.skipped and self._selection.owns(self._path_in(report))):
            self._write(report.nodeid, [report])

    def pytest_collection_finish(self) -> None:
        record.write_new_secrets()
        self._activity = accelerator.activity() if record.settings.accelerator else None

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._record("test", str(nodeid))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Generator[None, Any, None]:
        """Under xdist this runs in a worker, and what it adds travels with the report."""
        self._wait_for_kernels(item, call)
        report = (yield).get_result()
        report.ci_toolkit_path = path_of(item)
        self._has_failed |= report.failed or (report.skipped and hasattr(report, "wasxfail"))
        if call.when == "call" or not report.passed:
            self._reported.add(id(item))
        if call.when == "teardown" and record.settings.accelerator:
            before, self._activity = self._activity, accelerator.activity()
            report.ci_toolkit_off_device = before is not None and before == self._activity
        if call.excinfo and report.failed:
            chain = failures.chain_of(call.excinfo.value)
            report.ci_toolkit_exceptions = failures.described(chain)
            report.ci_toolkit_statements = failures.statements_of(chain[0], path_of(item))
            if chain[0] is not call.excinfo.value:
                name = getattr(item, "originalname", item.name)
                report.ci_toolkit_place = failures.place_of(chain[0], name, path_of(item))

    def _wait_for_kernels(self, item: Any, call: Any) -> None:
        """A device fault fails the test that caused it, unless that has failed already."""
        if call.when == "setup":
            self._has_failed = False
        elif accelerator.new_fault():
            self._has_spoilt = item
        has_raised = call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception)
        if has_raised and item.get_closest_marker("xfail"):  # It may expect only what it raised.
            has_raised = call.excinfo.errisinstance(RuntimeError)
        if self._has_spoilt is item and not (has_raised or self._has_failed):
            call.excinfo = pytest.CallInfo.from_call(_raise_fault, call.when).excinfo

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.skipped and hasattr(report, "context"):
            self._record("subtest-skipped")
        if report.failed and report.when == "teardown":
            self._record("teardown-failed")
        key = (report.nodeid, getattr(report, "worker_id", None))
        self._reports.setdefault(key, []).append(report)
        if report.outcome == "rerun":
            self._rerun.add(report.nodeid)
            del self._reports[key]
        elif report.when not in ("setup", "call"):  # The teardown, or an xdist worker's death.
            self._write(report.nodeid, self._reports.pop(key))

    def pytest_keyboard_interrupt(self, excinfo: Any) -> None:
        # pytest.exit(returncode=0) would pass off the tests that it left out.
        self._cut_short = isinstance(excinfo.value, pytest.exit.Exception)

    # First, because some conftest.py files leave with os._exit from this hook.
    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: Any, exitstatus: int) -> Generator[None, Any, None]:
        for (nodeid, _), reports in self._reports.items():
            if any(report.failed for report in reports):
                self._write(nodeid, reports)
        if self._ended and exitstatus == 0 and (unrun := self._never_run(session)):
            self._record("unrun", unrun)
            self._record("cannot-run", unrun)
        if session.shouldfail or session.shouldstop:
            record.write("stopped-early")
        if not self._cut_short:
            record.write("end", int(exitstatus))
        exit_wait.start_for(session.config)
        self._conclude(session)
        yield
        if session.exitstatus == _NO_TESTS != exitstatus:  # Any other status speaks for itself.
            self._record("session-failed", "a conftest or a plugin set the exit status to 5")

    def _never_run(self, session: Any) -> list[str]:
        items = (item for item in getattr(session, "items", ()) if id(item) not in self._reported)
        # A conftest that runs a test in a child may report no teardown for it.
        seen = self._ended | {
            id for (id, _), own in self._reports.items() if own[-1].when == "call"
        }
        places = [(path_of(item), item.nodeid) for item in items if item.nodeid not in seen]
        if len(seen) < len(ids := set(self._collected_by_xdist)):
            root = session.config.rootpath
            places += ((f"{root}/{id.partition('::')[0]}", id) for id in sorted(ids - seen))
        return [self._test_of(*place) for place in places]

    def _conclude(self, session: Any) -> None:
        ties = self._selection.ties(getattr(session, "items", ()))
        records: list[tuple[Any, ...]] = [("ties", *ties)] if any(ties) else []
        if not record.path and hasattr(session.config, "workeroutput"):
            views = (("framework", *view) for view in accelerator.views())
            session.config.workeroutput[_RECORDS] = [*records, *views]
            return
        for fields in records:
            record.write(*fields)
        if not calls.file:  # A script may have more to run.
            sessions.conclude()

    def _record(self, kind: str, *fields: Any) -> None:
        """Writes a record about a single test."""
        record.write(kind, *fields)

    def _write(self, nodeid: str, reports: list[Any]) -> None:
        bodies = [report for report in reports if report.when == "call"]
        if not bodies and all(report.passed for report in reports):
            self._record("dropped", str(nodeid))
            return
        self._ended.add(nodeid)
        whole = [report for report in reports if not hasattr(report, "context")]
        if any(report.passed for report in bodies if hasattr(report, "context")):
            # A subtest that skipped does not make its test a skip where another has passed.
            reports = [r for r in reports if not (r.skipped and hasattr(r, "context"))]
        worst = max(reports, key=_badness)
        path = self._path_in(reports[0])
        self._note_file(path)
        self._record(
            "case",
            str(nodeid),
            self._test_of(path, nodeid),
            _status(worst),
            float(sum(getattr(report, "duration", 0) for report in whole)),
            _exceptions_in(worst),
            *self._place_of(worst, path),
            worst.passed and nodeid in self._rerun,
            getattr(worst, "ci_toolkit_statements", ""),
            not worst.skipped
            and getattr(whole[-1] if whole else 0, "ci_toolkit_off_device", False),
        )

    def _note_file(self, path: str) -> None:
        if calls.file and os.path.basename(path) == os.path.basename(calls.file):
            sessions.selected = True

    def _path_in(self, report: Any) -> str:
        file = report.nodeid.partition("::")[0]
        known = getattr(report, "ci_toolkit_path", None) or self._paths.get(file)
        return known or f"{self._config.rootpath}/{file}"

    def _test_in(self, report: Any) -> str:
        return self._test_of(self._path_in(report), report.nodeid)

    def _test_of(self, path: str, nodeid: str) -> str:
        # With --dist loadgroup, xdist adds the name of a test's group to its id.
        if getattr(self._config.option, "dist", "") == "loadgroup":
            nodeid = re.sub(r"@[^]/:]*$", "", nodeid)
        _, separator, names = nodeid.partition("::")
        return path + separator + names

    def _place_of(self, report: Any, path: str) -> tuple[str, int]:
        crash = getattr(report.longrepr, "reprcrash", None) if report.failed else None
        place = getattr(report, "ci_toolkit_place", None) or (crash and (crash.path, crash.lineno))
        if record.settings.role != "file" and not (place and place[0] == path):
            # A lane's case always says where its test is, as its result does not name a file.
            file, line, _ = report.location or (path, None, "")
            return str(file), 0 if line is None else int(line) + 1
        return (str(place[0]), int(place[1])) if place else ("", 0)


def _raise_fault() -> None:
    __tracebackhide__ = True
    assert accelerator.fault
    raise accelerator.fault


def _badness(report: Any) -> tuple[int, bool]:
    return _BEST_TO_WORST.index(_status(report)), report.passed and hasattr(report, "wasxfail")


def _status(report: Any) -> str:
    if report.failed:
        return "error" if report.when in ("setup", "teardown", "collect") else "failed"
    return "skipped" if report.skipped else "passed"


def _exceptions_in(report: Any) -> list[tuple[list[str], str]]:
    if report.passed:
        return [([], "unexpected pass")] if hasattr(report, "wasxfail") else []
    if report.skipped:
        skip = report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected failure"
        if getattr(report, "wasxfail", "").startswith("[NOTRUN]"):
            skip = report.wasxfail
        return [([], failures.message_of(skip).replace("Skipped: ", "", 1))]
    if exceptions := getattr(report, "ci_toolkit_exceptions", None):
        return list(exceptions)
    # An error in collecting a file comes with its text alone.
    raised = re.findall(r"(?m)^E +(.*)", report.longreprtext)
    message = failures.message_of((raised or [report.longreprtext])[-1])
    if named := re.match(r"(?:\w+\.)*(\w+): ", message):
        return [([named[1]], message[named.end() :])]
    return [(["AssertionError"] if message.startswith("assert ") else [], message)]
