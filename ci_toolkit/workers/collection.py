"""What the workers have collected, and which of those tests this run keeps. Pure.

The plan is what any worker collected. No other process imports the tests, so none touches a device
that it does not hold.
"""

import sys
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from ci_toolkit.inside.workers import messages
from ci_toolkit.model.grouping import grouped
from ci_toolkit.model.item import Item
from ci_toolkit.model.job import Job
from ci_toolkit.model.test_ids import COPY, file_of, function_of
from ci_toolkit.plan import plan
from ci_toolkit.plan.failed import among_collected
from ci_toolkit.plan.split_files import tests_of_part
from ci_toolkit.rules.verdict import some_of
from ci_toolkit.workers.settings import Spread


class Selected(NamedTuple):
    #: All selected files, including reused ones.
    files: list[Item]
    #: The tests that are to run, in order.
    tests: list[str]
    #: The files of which some tests are left out.
    narrowed: set[str]


class TestCollection:
    def __init__(self, spread: Spread) -> None:
        self._spread = spread
        #: The tests that --failed or a replay keeps. None stands for all.
        self.wanted = spread.request.failed_tests
        #: The position of each test in the first worker. None until a worker has collected.
        self.first: dict[str, int] | None = None
        #: Every test that counts, whichever worker collected it.
        self.known: dict[str, None] = {}
        #: The tests that must run on one worker have the same name here.
        self.groups: dict[str, str] = {}
        #: The devices that tests ask for by their marks, and the tests that are serial.
        self.widths: dict[str, int] = {}
        self.serial: set[str] = set()
        #: The wide fixtures of each test, and the parameters by which pytest groups some tests.
        self.fixtures: dict[str, frozenset[str]] = {}
        self.parameters: dict[str, str] = {}
        self.selected = 0
        #: The files of which another part has some tests.
        self.cut_files: set[str] = set()
        #: The number of each reused file's tests, and the reason.
        self._reused: dict[str, tuple[int, str]] = {}
        #: The functions whose ids differ from one process to the next.
        self._unstable: set[str] = set()
        #: The functions that the last worker runs under ids of its own.
        self._renamed: set[str] = set()
        self._first_is_ours: dict[str, bool] = {}

    @property
    def planned(self) -> messages.Planned:
        reused = [(file, *facts) for file, facts in self._reused.items()]
        return messages.Planned(self.selected, len(self.known) - self.selected, reused=reused)

    def names(self, message: messages.Collected) -> dict[str, int]:
        """The position of each of a worker's tests, which are named from the root."""
        positions: dict[str, int] = {}
        copies: Counter[str] = Counter()
        for position, name in enumerate(message.tests):
            test = self._spread.names.test(self._spread.mask.id(name))
            if test in positions:
                copies[test] += 1
                test = f"{test}{COPY}{copies[test]}"
            positions[sys.intern(test)] = position
        return positions

    def positions(self, message: messages.Collected) -> dict[str, int]:
        """The same, and it notes what the tests need."""
        positions = self.names(message)
        pairs = zip(positions, message.groups, strict=False)
        self.groups = {test: group for test, group in pairs if group} | self.groups
        pairs = zip(positions, message.parameters, strict=False)
        self.parameters = {test: key for test, key in pairs if key} | self.parameters
        names = list(positions)
        for fixtures, users in message.fixtures:
            self.fixtures.update(dict.fromkeys((names[n] for n in users), frozenset(fixtures)))
        for position, count, is_serial in message.needs:
            self.widths[names[position]] = count
            self.serial.update([names[position]] if is_serial else ())
        # Workers that agree share one table, which saves memory where there are many.
        return self.first if self.first is not None and positions == self.first else positions

    def begin(self, collected: dict[str, int], ranks: list[int], reuse: bool) -> Selected:
        self.first, self.known = collected, dict.fromkeys(collected)
        if self.wanted is not None and not self._spread.run.is_replay:
            self.wanted = among_collected(
                self.wanted, collected, self.groups, self._spread.is_defined, self._spread.is_part
            )
        tests: Collection[str] = collected
        if self._spread.cuts:
            # The order of the files, since a plugin may shuffle each part's tests differently.
            tests = sorted(collected, key=lambda test: ranks[collected[test]])
            for part in self._spread.cuts:
                seconds = self._spread.durations(by_file(tests))
                tests = tests_of_part(list(tests), self.groups, seconds, part)
            ours = set(tests)
            for file, listed in by_file(collected).items():
                self._first_is_ours[file] = min(listed, key=lambda t: ranks[collected[t]]) in ours
            self.cut_files = set(map(file_of, collected.keys() - ours))
            tests = [test for test in collected if test in ours]
        return self._select(collected, tests, reuse)

    def warning_of_unstable_ids(self, collected: dict[str, int]) -> str:
        """Finds the functions that have as many tests as in the first worker, but others."""
        assert self.first is not None
        new = Counter(map(function_of, collected.keys() - self.first.keys()))
        lacking = Counter(map(function_of, self.first.keys() - collected.keys()))
        before = set(map(file_of, self._unstable))
        self._unstable |= {name for name, count in new.items() if lacking[name] == count}
        if not (files := set(map(file_of, self._unstable)) - before):
            return ""
        return (
            f"the tests of {some_of(sorted(files))} differ from one process to the next, so only "
            "some workers can run them. Give their parameters fixed ids."
        )

    def add(self, collected: dict[str, int], all_ids: bool) -> Selected:
        """The tests that no earlier worker had, as on another device or with more devices.

        With `all_ids`, that includes those of functions whose ids are random.
        """
        unknown = (test for test in collected if test not in self.known)
        new = [test for test in unknown if all_ids or function_of(test) not in self._unstable]
        self._renamed.update(map(function_of, new if all_ids else ()))
        self.known |= dict.fromkeys(new)
        # A reused file's pass included these tests too.
        wanted = [t for t in new if file_of(t) not in self._reused and self._is_ours(file_of(t))]
        return self._select(new, wanted, reuse=False)

    def drop_if_renamed(self, test: str) -> bool:
        if is_renamed := function_of(test) in self._renamed:
            self.known.pop(test, None)
            self.selected -= 1
        return is_renamed

    def _is_ours(self, file: str) -> bool:
        key = zlib.crc32(file.encode())
        by_hash = all(key % part.count == part.index - 1 for part in self._spread.cuts[:1])
        by_hash &= all(key // 997 % cut.count == cut.index - 1 for cut in self._spread.cuts[1:])
        return self._first_is_ours.get(file, by_hash)

    def _select(self, collected: Iterable[str], tests: Collection[str], reuse: bool) -> Selected:
        spread, request = self._spread, replace(self._spread.request, failed_tests=self.wanted)
        items = items_of(tests, spread.planned, self.groups)
        files = list(plan(items, request if reuse else replace(request, decide=None)).items)
        kept = {test: file.skip is None for file in files for test in file.tests}
        order = request.failed_tests or {} if spread.run.is_replay else tests
        due = [test for test in order if kept.get(test)]
        self._reused |= {file.id: (len(file.tests), file.skip.text) for file in files if file.skip}
        self.selected += len(due)
        return Selected(files, due, {file_of(test) for test in collected if test not in kept})


def by_file(tests: Iterable[str]) -> dict[str, list[str]]:
    return grouped(tests, file_of)


def items_of(
    tests: Iterable[str], lane: Job, groups: Mapping[str, str] | None = None
) -> list[Item]:
    """An item for each file. One that runs needs the files of its groups, so none is reused."""
    files, members = by_file(tests), dict[str, set[str]]()
    for test, group in (groups or {}).items():
        members.setdefault(group, set()).add(file_of(test))
    tied: dict[str, set[str]] = {}
    for together in (files.keys() & names for names in members.values() if len(names) > 1):
        for file in together:
            tied.setdefault(file, set()).update(together - {file})
    return [
        Item(
            id=file,
            path=file,
            est_time=0,
            suite=lane.suite,
            backend=lane.backend,
            after=tuple(sorted(tied.get(file, ()))),
            tests=tuple(listed),
        )
        for file, listed in files.items()
    ]
