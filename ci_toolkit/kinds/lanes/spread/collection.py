"""Makes the plan from what the workers collect. The first to finish gives it.

No other process imports the tests, so none can touch a device that it does not hold.
"""

import re
import sys
from collections import Counter
from collections.abc import Collection

from msgspec import Struct

from ci_toolkit.kinds.lanes.spread.crew import WHOLE_POOL, Crew
from ci_toolkit.kinds.lanes.spread.files import COPY, Files, file_of
from ci_toolkit.kinds.lanes.spread.ledger import Ledger
from ci_toolkit.kinds.lanes.spread.outcomes import Needs
from ci_toolkit.kinds.lanes.spread.settings import Spread
from ci_toolkit.kinds.lanes.spread.worker import Worker
from ci_toolkit.model.events import Emit, Notice
from ci_toolkit.model.result import Case, Cause, Reason
from ci_toolkit.runner.judge import some_of


class Facts(Struct, frozen=True):
    """What pytest's own options say."""

    runs_tests: bool = True
    maxfail: int = 0
    junit_file: str | None = None
    coverage: bool = False


class TestPlan:
    def __init__(
        self, spread: Spread, files: Files, ledger: Ledger, crew: Crew, emit: Emit
    ) -> None:
        self._spread, self._files, self._ledger, self._crew = spread, files, ledger, crew
        self._emit = emit
        self.facts = Facts()
        #: What the first worker collected.
        self.collected: dict[str, int] = {}
        #: The files and folders that skipped themselves, with as many devices as any worker had.
        self.skipped: list[Case] = []
        #: Files whose tests differ from one process to the next.
        self._unstable: set[str] = set()
        self._reused: set[str] = set()

    def take_in(self, worker: Worker, facts: Facts, names: list[str]) -> None:
        collected = worker.collected = self._positions(names)
        if not self._crew.has_plan:
            self.collected, self.facts = collected, facts
            self._adopt(worker)
        elif worker.needs.reports or not facts.runs_tests:
            return
        elif worker.needs.whole_pool:
            self._widen(worker, collected)
        elif collected == self.collected:
            worker.collected = self.collected  # This saves memory where there are many workers.
        else:
            self._note_unstable(collected.keys() ^ self.collected.keys())

    def _positions(self, names: list[str]) -> dict[str, int]:
        positions: dict[str, int] = {}
        copies: Counter[str] = Counter()
        for position, name in enumerate(names):
            test = self._spread.names.test(self._spread.mask.text(name))
            if test in positions:
                copies[test] += 1
                test = f"{test}{COPY}{copies[test]}"
            positions[sys.intern(test)] = position
        return positions

    def _selected(self, tests: Collection[str]) -> Collection[str]:
        tests = tests if self._spread.only is None else among(tests, self._spread.only)
        return [t for t in tests if file_of(t) not in self._reused] if self._reused else tests

    def _reuse_passes(self) -> None:
        for file in dict.fromkeys(map(file_of, self._selected(self.collected))):
            if decision := self._spread.decide(file):
                self._files.reuse(file, decision)
                self._reused.update([file] if decision.reusable else ())

    def _adopt(self, worker: Worker) -> None:
        # A report of coverage would lack the files that were reused.
        if self.facts.runs_tests and not (self.facts.coverage or worker.saw_failure):
            self._reuse_passes()
        crew, tests = self._crew, self._selected(self.collected)
        crew.has_plan, crew.maxfail = True, self.facts.maxfail
        self._files.narrow(map(file_of, self.collected.keys() - set(tests)))
        # With --collect-only, pytest only lists the tests.
        if self.facts.runs_tests or worker.saw_failure:
            self._ledger.plan(tests)
            self.skipped = worker.skipped if self._spread.only is None else []
        if not self.facts.runs_tests:
            why = "pytest runs no test after an error in collection"
            crew.stop(Reason(Cause.OTHER_JOB_FAILED, why))
            return
        crew.owed += [WHOLE_POOL] if self._spread.widens else []
        crew.owed += [Needs(reports=True)] if self.facts.coverage else []
        files = len(set(map(file_of, tests)))
        self._emit(Notice(f"collected {len(tests)} test(s) in {files} file(s)"))

    def _widen(self, worker: Worker, collected: dict[str, int]) -> None:
        """With more devices, a file may have more tests, or may no longer skip itself."""
        self.skipped = worker.skipped if self._spread.only is None else []
        stable = (test for test in self._selected(collected) if file_of(test) not in self._unstable)
        self._ledger.plan([test for test in stable if test not in self._files], whole_pool=True)

    def _note_unstable(self, tests: Collection[str]) -> None:
        crashing = set(map(self._spread.names.file, self._crew.crashing_imports))
        if files := set(map(file_of, tests)) - self._unstable - crashing:
            self._unstable |= files
            text = (
                f"the tests of {some_of(sorted(files))} differ from one process to the next, so "
                "only some workers can run them. Give their parameters fixed ids."
            )
            self._emit(Notice(text, warning=True))


def among(tests: Collection[str], wanted: Collection[str]) -> list[str]:
    """The tests that `wanted` names, by their ids or by a file or folder that holds them.

    Parameters may have changed since, so an id that is gone stands for its whole function.
    """

    def function_of(test: str) -> str:
        return re.sub(r"(?s)(::[^[]*)\[.*", r"\1", test)

    functions = {function_of(test) for test in wanted if test not in tests}
    places = tuple(f"{test}/" for test in wanted if "::" not in test)
    return [
        test
        for test in tests
        if (name := test.partition(COPY)[0]) in wanted
        or function_of(name) in functions
        or f"{file_of(name)}/".startswith(places)
    ]
