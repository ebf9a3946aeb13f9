"""What a spread lane's files cannot tell: how its session failed, or why it ran no test."""

from collections.abc import Sequence

from ci_toolkit.model.result import Cause, Reason, Result, Status, Verdict
from ci_toolkit.rules.verdict import NO_TEST, result_of
from ci_toolkit.workers.settings import Spread


class LaneOutcome:
    def __init__(self, spread: Spread) -> None:
        self._spread = spread
        #: What went wrong outside any test, each with the log that shows it.
        self._failures: list[tuple[Verdict, str | None]] = []
        self._without_tests = NO_TEST
        self._last_log: str | None = None

    @property
    def failure(self) -> Verdict | None:
        return self._failures[0][0] if self._failures else None

    def fail(self, verdict: Verdict, log: str | None = None) -> None:
        self._failures.append((verdict, log))

    def note_log(self, log: str | None) -> None:
        self._last_log = log or self._last_log

    def note_deselected(self, verdict: Verdict) -> None:
        self._without_tests = verdict

    def note_exit_without_tests(self, verdict: Verdict, log: str | None) -> None:
        # If it is green, pytest only listed the tests, as with --collect-only.
        self.fail(self._without_tests if verdict.status.green else verdict, log)

    def without_failure(
        self, files: Sequence[Result], stopped: Reason | None, halted: Reason | None, why_empty: str
    ) -> Verdict | None:
        """The lane has a verdict of its own only where its files cannot tell what happened."""
        if files:
            # If the lane was stopped early, tests that need several devices have not run.
            is_green = all(result.status.green for result in files)
            return Verdict(Status.FAILED, *(halted or stopped)) if stopped and is_green else None
        if halted:
            return Verdict(Status.CANCELLED, halted.cause, f"not run: {halted.text}")
        if why_empty:
            return Verdict(Status.SKIPPED, Cause.DESELECTED, why_empty)
        return self._without_tests

    def result(self, verdict: Verdict) -> Result:
        job, failures = self._spread.planned, self._failures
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
