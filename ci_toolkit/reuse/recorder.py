"""Stores each clean pass while the run goes on. Parsing takes time, so it has a thread."""

import queue
import threading
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ci_toolkit.model.result import Result, Run, Status
from ci_toolkit.reuse.checkout import Checkout, Unknown, content_of, signature
from ci_toolkit.reuse.environment import Environment
from ci_toolkit.reuse.outline import Outline, outline_of
from ci_toolkit.reuse.store import Pass, Store
from ci_toolkit.reuse.trace import Records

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


def is_clean(result: Result) -> bool:
    has_flaw = result.unrun or any(case.flaky or case.failing for case in result.cases)
    is_whole = result.attempts == 1 and not result.narrowed
    # A coverage limit needs the data of every file.
    return result.status is Status.PASSED and is_whole and not (has_flaw or result.coverage)


class PassRecorder:
    def __init__(self, checkout: Checkout, store: Store, run: Run) -> None:
        self._checkout, self._store, self._run = checkout, store, run
        self._waiting: queue.SimpleQueue[Passed] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._outline = cache(self._stored_outline)
        self._stored_trees: set[str] = set()
        #: Why some passes were not stored.
        self.troubles: dict[str, None] = {}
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
        )
        if isinstance(passed.traces, str):
            return replace(found, untraced=passed.traces)
        records = Records(passed.traces, checkout)
        for line, folder in passed.lines:
            records.add_program(("sh", "-c", line), folder, True, environment.search_path)
        found = replace(found, others=records.outside_the_tree(passed.began_ns))
        if checkout.root + passed.result.file not in {*records.read, *records.entered}:
            return replace(found, untraced="its interpreter did not load the tracer")
        if records.blind:
            return replace(found, untraced=records.blind)
        return replace(found, trace=records.trace(self._outline))

    def _stored_outline(self, path: str) -> Outline:
        digest, whole = self._checkout.tree.files[path], f"{self._checkout.top}/{path}"
        new = None
        if not (outline := self._store.outline(digest)):
            outline = new = outline_of(Path(whole).read_bytes())
            if content_of(whole) != digest:
                raise Unknown(f"{path} changed during the run")
        self._store.keep_outline(digest, new)
        return outline
