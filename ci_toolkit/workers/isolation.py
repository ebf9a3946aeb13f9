"""In a traced run, says which files each worker collects, and keeps track of their traces.

One worker surveys: it collects everything, imports what a change may have broken, and runs no
test. Every later collection is of one file, or of the files of one group.
"""

from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from ci_toolkit.inside.workers import messages
from ci_toolkit.model.grouping import grouped
from ci_toolkit.model.item import ModuleTry
from ci_toolkit.model.test_ids import file_of, function_of
from ci_toolkit.workers.collection import TestCollection, items_of
from ci_toolkit.workers.requirements import WHOLE_POOL
from ci_toolkit.workers.routing import TestRouter
from ci_toolkit.workers.settings import Spread
from ci_toolkit.workers.state import Phase, WorkerState
from ci_toolkit.workers.tracker import TestTracker
from ci_toolkit.workers.worker_links import WorkerLinks

if TYPE_CHECKING:
    from ci_toolkit.reuse.session import ReuseSession


class FileIsolation:
    def __init__(
        self,
        spread: Spread,
        passes: "ReuseSession",
        links: WorkerLinks,
        collection: TestCollection,
        router: TestRouter,
        tests: TestTracker,
    ) -> None:
        self._spread, self._passes, self._links = spread, passes, links
        self._collection, self._router, self._tests = collection, router, tests
        self._numbers, self._has_surveyed_pool = count(1), False
        self._has_met_obstacle = False
        #: Each file as the workers name it.
        self._paths: dict[str, str] = {}
        self._found = messages.ModulesTried([], [], {})
        self._surveys: dict[WorkerState, tuple[messages.Collected, list[ModuleTry]]] = {}
        #: The names of each file's traces, and the files that have also run beside others.
        self._traces: dict[str, list[str]] = {}
        self._shared: set[str] = set()

    def on_request(self, worker: WorkerState, obstacle: str, now: float) -> None:
        """What an earlier fork of the worker has done is over."""
        if obstacle and not self._has_met_obstacle:
            self._has_met_obstacle = True
            self._links.parents.say(f"each file gets a new worker, which is slow, since {obstacle}")
        worker.start_seconds = worker.start_seconds or now - worker.started_at[0]
        worker.late_imports = worker.late_imports if worker.collections else []
        worker.forks, worker.wants_files, worker.surveys = not obstacle, True, False
        worker.collected, worker.files, worker.skipped, worker.has_passed = None, None, [], False
        worker.tests, worker.before_failure, worker.session_status = [], 0, None
        worker.begin(Phase.COLLECTING, now)

    def answer(self, worker: WorkerState, now: float, must_end: bool) -> None:
        """It may have to wait for the survey."""
        is_first = self._collection.first is None
        if must_end or worker.is_unfit or self._is_outdated(worker):
            self._send(worker, [])
        elif worker.kind.collects_all:
            self._send(worker, None)
        elif is_first and any(other.surveys for other in self._links.workers.values()):
            return
        elif is_first or (worker.kind == WHOLE_POOL and not self._has_surveyed_pool):
            worker.surveys = True
            self._send(worker, None)
        else:
            tests = self._router.queue(worker.kind).claim(worker.id, now)
            self._send(worker, list(dict.fromkeys(map(file_of, tests))))

    def on_survey(self, worker: WorkerState, message: messages.Collected, may_reuse: bool) -> None:
        tests = self._collection.names(message)
        self._paths |= {
            file_of(t): file_of(name) for t, name in zip(tests, message.tests, strict=True)
        }
        self._has_surveyed_pool |= worker.kind == WHOLE_POOL
        is_due = may_reuse and self._collection.first is None
        modules = self._passes.untried(items_of(tests, self._spread.planned)) if is_due else []
        self._surveys[worker], seen = (message, modules), self._spread.processes.seen_path
        named = [[seen(path), name, seen(folder)] for path, name, folder in modules]
        self._links.send(worker, messages.TryModules(named))

    def on_tried(self, worker: WorkerState, message: messages.ModulesTried) -> messages.Collected:
        """Returns what the worker has collected."""
        collected, modules = self._surveys.pop(worker)
        self._found = message
        self._passes.note_tried(self._spread.planned.suite, modules, message.errors)
        return collected

    def on_files_collected(self, worker: WorkerState, message: messages.Collected) -> None:
        """A file that has other tests here than in the survey runs where all are collected."""
        collected = worker.collected = self._collection.names(message)
        queue, known = self._router.queue(worker.kind), self._collection.known
        missing = [test for test in queue.held_by(worker.id) if test not in collected]
        new = grouped((test for test in collected if test not in known), function_of)
        for function in dict.fromkeys(map(function_of, missing)):
            old = [test for test in known if function_of(test) == function]
            gone = [test for test in old if test not in collected]
            if len(gone) == len(new.get(function, ())) and self._tests.rename(gone, new[function]):
                queue.hold(worker.id, new[function])
        for test in queue.remove(set(missing)):
            self._router.requeue(test, worker.kind._replace(collects_all=True))

    def note_test(self, worker: WorkerState, test: str) -> None:
        if worker.files is None:
            self._shared.add(file_of(test))

    def finish(self, folder: Path) -> None:
        """A conftest's hooks in the controller prepare every worker, so those count for all."""
        common = sorted(folder.glob("controller*.trace"))
        traces = {
            file: [*common, *(folder / name for name in dict.fromkeys(names))]
            for file, names in self._traces.items()
            if file not in self._shared and all((folder / name).exists() for name in names)
        }
        self._passes.keep_traces(traces, self._spread.processes.workspace)

    def _send(self, worker: WorkerState, files: Sequence[str] | None) -> None:
        number, worker.wants_files, worker.files = next(self._numbers), False, files
        worker.collections += 1
        own = [f"{worker.name}.trace", f"{worker.name}.trace{number}"]
        for file in files or ():
            self._traces.setdefault(file, []).extend(own)
        paths = None if files is None else [self._paths[file] for file in files]
        _, conftests, folders = self._found
        self._links.send(
            worker, messages.Collect(paths, conftests, number, worker.surveys, folders)
        )

    def _is_outdated(self, worker: WorkerState) -> bool:
        """Whether its forks have lost more time on imports than a new worker would take."""
        lost = self._links.parents.seconds_spared(worker.late_imports, worker.started_at[1])
        return lost > worker.start_seconds
