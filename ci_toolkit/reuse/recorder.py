"""Stores each clean pass while the run goes on. Parsing takes time, so it has a thread."""

import queue
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ci_toolkit.model.result import Result, Run, Status
from ci_toolkit.reuse.checkout import Checkout, Unknown, signature
from ci_toolkit.reuse.environment import Environment
from ci_toolkit.reuse.outlines import Outlines
from ci_toolkit.reuse.records import Records
from ci_toolkit.reuse.store import Pass, Store
from ci_toolkit.reuse.uses import UseFinder

#: Each batch looks at every file of the checkout, so batches are at least this far apart.
_PAUSE = 2.0


class Passed(NamedTuple):
    job: str
    result: Result
    environment: Callable[[], Environment]
    #: When its first step began, and when the run's first job did.
    began_ns: int
    set_up_ns: int
    ended: str
    #: The files of its trace, or else why it has none.
    traces: Sequence[Path] | str
    #: The shell lines that ran around it, each with its folder.
    lines: Sequence[tuple[str, str]] = ()
    #: Where its processes saw the config's root, if they ran in a container.
    workspace: str = ""


def is_clean(result: Result) -> bool:
    has_flaw = result.unrun or any(case.flaky or case.failing for case in result.cases)
    # A lane's pass holds only for the same arguments, so it may lack what they leave out.
    is_whole = result.attempts == 1 and (result.by_test or not result.narrowed)
    # A coverage limit needs the data of every file.
    return result.status is Status.PASSED and is_whole and not (has_flaw or result.coverage)


class PassRecorder:
    def __init__(self, checkout: Checkout, store: Store, outlines: Outlines, run: Run) -> None:
        self._checkout, self._store, self._run = checkout, store, run
        self._waiting: queue.SimpleQueue[Passed] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._finder = UseFinder(outlines.modules(keeps=True))
        self._stored_trees: set[str] = set()
        #: Why some passes were not stored.
        self.troubles: dict[str, None] = {}
        #: The version of a Python that could not trace functions.
        self.coarse = ""
        #: Why the traces of some passes could not be used.
        self.untraced: Counter[str] = Counter()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def add(self, passed: Passed) -> None:
        self._waiting.put(passed)

    def close(self, patience: float | None) -> None:
        self._closing.set()
        self._thread.join(patience)

    def _work(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.wait(_PAUSE)
            if batch := [self._waiting.get() for _ in range(self._waiting.qsize())]:
                try:
                    self._store_all(batch)
                except (Unknown, OSError) as why:
                    self.troubles[str(why)] = None

    def _store_all(self, batch: Sequence[Passed]) -> None:
        passes = []
        for passed in batch:
            try:
                passes.append((self._pass_of(passed), passed.ended))
            except Unknown as why:
                self.troubles[str(why)] = None
        if changed := self._checkout.first_change():
            raise Unknown(f"{changed} changed during the run. If tests write it, let git ignore it")
        ignored = self._checkout.without_outputs()
        for tree in (self._checkout.tree, ignored):
            if tree.files and tree.digest not in self._stored_trees:
                self._store.add_tree(tree)
                self._stored_trees.add(tree.digest)
        for found, ended in passes:
            self._store.add(replace(found, ignored=ignored.digest if ignored.files else ""), ended)

    def _pass_of(self, passed: Passed) -> Pass:
        environment, checkout = passed.environment(), self._checkout
        for path in environment.watched:
            if not (now := signature(path)) or now[-1] > passed.set_up_ns:
                raise Unknown(f"{path} changed while the tests ran")
        found = Pass(
            job=passed.job,
            run_id=self._run.run_id,
            commit=self._run.commit,
            tree=checkout.tree.digest,
            environment=environment.digests,
            variables=environment.variables,
            seconds=passed.result.duration_s,
        )
        if isinstance(passed.traces, str):
            return replace(found, untraced=passed.traces)
        records = Records(passed.traces, checkout, passed.workspace)
        for line, folder in passed.lines:
            is_traced = not passed.workspace
            records.add_program(("sh", "-c", line), folder, is_traced, environment.search_path)
        self.coarse = self.coarse or records.coarse
        found = replace(found, others=records.outside_the_tree(passed.began_ns))
        if (own := checkout.root + passed.result.file) not in {*records.read, *records.entered}:
            records.blind = "its interpreter did not load the tracer"
        if records.blind:
            self.untraced[records.blind] += 1
            return replace(found, untraced=records.blind)
        for top in records.tops:
            self._finder.modules.learn(*top)
        return replace(found, trace=records.trace(self._finder, own))
