"""Decides which kind of worker each test needs, and keeps a queue for each kind. Pure."""

from collections.abc import Sequence, Set

from ci_toolkit.inside.frameworks import DEVICE_COUNT
from ci_toolkit.model.grouping import grouped
from ci_toolkit.model.test_ids import file_of
from ci_toolkit.repo.globs import file_matcher
from ci_toolkit.workers.collection import TestCollection, by_file
from ci_toolkit.workers.memory import DeviceMemory
from ci_toolkit.workers.queue import TestQueue
from ci_toolkit.workers.requirements import USUAL, Mode, WorkerRequirements
from ci_toolkit.workers.settings import Spread


class TestRouter:
    def __init__(self, spread: Spread, collection: TestCollection, memory: DeviceMemory) -> None:
        self._spread, self._collection, self._memory = spread, collection, memory
        self._placement = spread.placement
        self._locks = {lock: file_matcher(globs) for lock, globs in spread.run.lane.locks.items()}
        self._exclusive = file_matcher(spread.run.lane.exclusive)
        self._cold = file_matcher(spread.run.lane.preload_exclude)
        #: The most workers at once.
        self.workers = spread.placement.workers
        self.queues: dict[WorkerRequirements, TestQueue] = {}
        #: A test may have to run in another process than the one that collected it.
        self.moves_tests = spread.placement.shares
        #: The tests that must be the first of their process.
        self.need_fresh_process: set[str] = set()

    def limit_workers(self, most: int) -> None:
        self.workers = min(self.workers, most)
        for queue in self.queues.values():
            queue.workers = min(queue.workers, most)

    def first_workers(self) -> list[WorkerRequirements]:
        """Workers that need locks start before anything has been collected."""
        special = set(map(self._kind_of_files, self._spread.expected_files)) - {USUAL}
        first = sorted(special, key=lambda kind: (not kind.exclusive, kind.locks))
        return [*first, *[USUAL] * self.workers]

    def queue(self, kind: WorkerRequirements) -> TestQueue:
        if kind not in self.queues:
            most = self._placement.workers_of(kind.width) if kind.width else self.workers
            is_single = kind.locks or kind.runs_alone or kind.mode is Mode.TRIAL
            # Whoever types -n expects files to be split, as xdist does.
            evens_out = self.moves_tests or self._placement.was_asked
            workers = 1 if is_single else min(most, self.workers)
            self.queues[kind] = TestQueue(workers, evens_out, self._memory.most_holders)
        return self.queues[kind]

    def has_tests(self) -> bool:
        return any(queue.has_tests() for queue in self.queues.values())

    def add(self, tests: list[str], seconds: dict[str, float], mode: Mode) -> None:
        """Queues newly collected tests. `seconds` has the known times of files and tests."""
        units = files = by_file(tests)
        groups, parameters = self._collection.groups, self._collection.parameters
        if groups or parameters:
            units = grouped(tests, self._unit_of)
            seconds = seconds | _seconds_of(units, files, seconds)
        # A long test would be scheduled by itself, and so would load its fixtures again.
        seconds = {k: v for k, v in seconds.items() if not self._memory.has_large_fixture(k)}
        whole = set(groups.values())
        by_kind: dict[WorkerRequirements, dict[str, list[str]]] = {}
        is_mixed = bool(self._collection.widths or self._spread.peaks)
        for name, unit in units.items():
            usual = self._kind_of_files(*by_file(unit if name in whole else unit[:1]))
            usual = usual._replace(mode=mode)
            # A group stays together, on the worker that its most demanding test needs.
            for some in ([test] for test in unit) if is_mixed and name not in whole else [unit]:
                kind = self._kind_of_tests(usual, some) if is_mixed else usual
                by_kind.setdefault(kind, {}).setdefault(name, []).extend(some)
        for kind, queued in by_kind.items():
            own = seconds | _seconds_of(queued, files, seconds) if is_mixed else seconds
            if (queue := self.queue(kind)).workers == 1 and not self._placement.isolates:
                # One worker gains nothing by another order, so it keeps pytest's.
                wanted = {test for unit in queued.values() for test in unit}
                queued = {"": [test for test in tests if test in wanted]}
            queue.fill(queued, own, {"", *whole}, parameters)

    def requeue(self, test: str, kind: WorkerRequirements) -> None:
        self.queue(kind).add(self._unit_of(test), test, whole=test in self._collection.groups)

    def move_users(
        self, fixtures: Set[str], file: str, old: WorkerRequirements, new: WorkerRequirements
    ) -> None:
        """Moves a file's waiting tests that use these fixtures, so that those are loaded once."""
        used, groups = self._collection.fixtures, self._collection.groups
        users = {t for t in used if used[t] & fixtures and file_of(t) == file and t not in groups}
        for test in self.queue(old).remove(users):
            self.requeue(test, new)

    def remove(self, tests: set[str]) -> None:
        for queue in self.queues.values():
            queue.remove(tests)

    def are_grouped(self, test: str, other: str | None) -> bool:
        groups = self._collection.groups
        return test in groups and groups[test] == groups.get(other or "")

    def kind_after_shortage(self, test: str, kind: WorkerRequirements) -> WorkerRequirements:
        if not kind.is_usual:  # The worker had its devices to itself, so an earlier test leaked.
            self.need_fresh_process.add(test)
        return self._unshared(kind)

    def kind_for_question(self, question: str, kind: WorkerRequirements) -> WorkerRequirements:
        """The worker that gives plain pytest's answer to a question about the devices."""
        self.moves_tests = True
        return kind.with_whole_pool() if question == DEVICE_COUNT else self._unshared(kind)

    def _unit_of(self, test: str) -> str:
        """The name under which it is queued with others."""
        if group := self._collection.groups.get(test):
            return group
        key = self._collection.parameters.get(test)
        return f"{file_of(test)}\0{key}" if key else file_of(test)

    def _unshared(self, kind: WorkerRequirements) -> WorkerRequirements:
        return self._with_devices(kind, self._placement.width) if kind.is_usual else kind

    def _with_devices(self, kind: WorkerRequirements, width: int) -> WorkerRequirements:
        is_all = width == self._placement.widths[-1]
        return kind.with_whole_pool() if is_all else kind.with_own_devices(width)

    def _kind_of_files(self, *files: str) -> WorkerRequirements:
        locks = tuple(lock for lock, matches in self._locks.items() if any(map(matches, files)))
        is_cold = self._spread.forks and any(map(self._cold, files))
        return WorkerRequirements(locks, any(map(self._exclusive, files)), is_cold=is_cold)

    def _kind_of_tests(self, usual: WorkerRequirements, tests: Sequence[str]) -> WorkerRequirements:
        """What the marks and the known peaks of these tests ask for."""
        placement, collection = self._placement, self._collection
        count = max(collection.widths.get(test, 0) for test in tests)
        width = next((n for n in placement.widths if n >= count), placement.widths[-1])
        is_crowded = placement.shares or (not placement.pool and self.workers > 1)
        if width > placement.width and usual.mode is not Mode.WHOLE_POOL:
            kind = self._with_devices(usual, width)
        elif is_crowded and any(
            test in collection.serial or not self._memory.fits_beside(test, placement.sharers)
            for test in tests
        ):
            kind = self._unshared(usual)
        else:
            return usual
        self.moves_tests = True
        return kind


def _seconds_of(
    units: dict[str, list[str]], files: dict[str, list[str]], seconds: dict[str, float]
) -> dict[str, float]:
    """The times of the units whose files all have one."""

    def of_test(test: str) -> float:
        return seconds.get(test, seconds[file_of(test)] / len(files[file_of(test)]))

    timed = (name for name, tests in units.items() if all(file_of(t) in seconds for t in tests))
    return {name: sum(map(of_test, units[name])) for name in timed}
