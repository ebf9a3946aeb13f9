"""What a spread lane's files cannot tell: how its session failed, or why it ran no test."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import convert
from msgspec.structs import replace

from ci_toolkit.model.result import Cause, PytestSession, Result, Status, Verdict
from ci_toolkit.model.test_ids import without_copy
from ci_toolkit.rules.verdict import NO_TEST, result_of
from ci_toolkit.workers.collection import TestCollection
from ci_toolkit.workers.exits import ExitKind, WorkerExit
from ci_toolkit.workers.settings import Spread
from ci_toolkit.workers.stopping import Stop, StopLevel


class LaneOutcome:
    def __init__(self, spread: Spread, collection: TestCollection, stop: Stop) -> None:
        self._spread, self._collection, self._stop = spread, collection, stop
        #: What went wrong outside any test, each with the log that shows it.
        self.failures: list[tuple[Verdict, str | None]] = []
        self._without_tests = NO_TEST
        self._last_log: str | None = None

    def fail(self, verdict: Verdict, log: str | None = None) -> None:
        self.failures.append((verdict, log))

    def note_exit(self, ending: WorkerExit, log: str | None) -> None:
        self._last_log = log or self._last_log
        if failure := ending.failure:
            # A green exit is a failure if pytest only listed the tests, as with --collect-only.
            self.fail(self._without_tests if failure.status.green else failure, log)
        elif ending.kind is ExitKind.AS_TOLD and ending.verdict.cause is Cause.DESELECTED:
            self._without_tests = ending.verdict

    def session(self, facts: Mapping[str, Any]) -> PytestSession:
        """The controller's facts, with what only we know about the selection."""
        spread, session = self._spread, convert(facts, PytestSession)
        is_cut = spread.cuts and not spread.request.failed_tests
        return replace(
            session,
            selection=spread.mask.id(session.selection) + spread.selection,
            collected=tuple(map(without_copy, self._collection.known)) if is_cut else None,
            narrowed=spread.run.narrowed or self._collection.wanted is not None,
        )

    def result(self, files: Sequence[Result], why_empty: str) -> Result | None:
        """The lane has a result of its own only where its files cannot tell what happened."""
        job, failures = self._spread.planned, self.failures
        counts = failures and self._stop.level is not StopLevel.WRONG_USAGE
        if not (verdict := failures[0][0] if counts else self._without_failure(files, why_empty)):
            return None
        log = failures[0][1] if failures else self._last_log
        others = dict.fromkeys(other.reason for other, _ in failures if other != verdict)
        return result_of(
            job,
            verdict,
            attempts=int(bool(log or failures)),
            log=log,
            rerun=self._spread.rerun.rerun(),
            notes=tuple(f"also: {reason}" for reason in others),
            parent=job.id,
            narrowed=False,
        )

    def _without_failure(self, files: Sequence[Result], why_empty: str) -> Verdict | None:
        stopped, is_halted = self._stop.reason, self._stop.level >= StopLevel.AT_ONCE
        if files:
            # If the lane was stopped early, tests that need several devices have not run.
            is_green = not is_halted and all(result.status.green for result in files)
            return Verdict(Status.FAILED, *stopped) if stopped and is_green else None
        if stopped and is_halted:
            return Verdict(Status.CANCELLED, stopped.cause, f"not run: {stopped.text}")
        if self._collection.known and self._spread.request.failed_tests:
            why_empty = "none of the tests that failed is among those collected"
        elif self._collection.known and self._spread.cuts:
            why_empty = "the selected tests are all in other parts"
        empty = Verdict(Status.SKIPPED, Cause.DESELECTED, why_empty)
        return empty if why_empty else self._without_tests
