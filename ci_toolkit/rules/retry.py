"""Whether a file or a test runs again, and what the new attempt means for the earlier failure."""

import re
from collections.abc import Iterable, Sequence
from enum import Enum
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from ci_toolkit.model.failure_patterns import (
    OUT_OF_MEMORY,
    OUT_OF_MEMORY_IN_LOGS,
    PLUGIN_TIMEOUTS,
    RECOVERED_ALLOCATION,
    THREAD_LIMITS,
)
from ci_toolkit.model.job import Retry
from ci_toolkit.model.memory import TestsRun
from ci_toolkit.model.result import Case, Cause, Status, Verdict
from ci_toolkit.stop import SHELL_SIGNAL

#: How many lines at the end of the log are looked at.
TAIL_LINES = 200
_ASSERTIONS = (r"^(AssertionError|Failed): ",)


class AttemptEnd(NamedTuple):
    """How one attempt at a file or a test ended."""

    verdict: Verdict
    #: For each failure, "Kind: message" for the class and each base of each exception in its chain.
    failures: Sequence[Sequence[str]] = ()
    log: str = ""
    #: None if its process is still running.
    exit_code: int | None = None

    @property
    def last_lines(self) -> list[str]:
        return self.log.splitlines()[-TAIL_LINES:]


def why_not_retried(retry: Retry, attempt: int, end: AttemptEnd) -> str | None:
    """None means that there is another attempt, since every failure may pass next time."""
    status, cause, _ = end.verdict
    timed_out = retry.timeouts and cause is Cause.TIME_LIMIT
    if status is not Status.FAILED and not timed_out:
        return f"its status is {status}, and only a failure is retried"
    if cause is Cause.UNRUN_TESTS:
        return "another attempt would leave out the same tests"
    if attempt >= retry.max_attempts:
        return f"it has had all of its {retry.max_attempts} attempt(s)"
    if not 0 <= (end.exit_code or 0) <= SHELL_SIGNAL:
        return "it was killed by a signal"
    # A server that the test started may have run out of memory, while the test saw only a timeout.
    if found := first_match(OUT_OF_MEMORY_IN_LOGS, end.last_lines):
        return f"its log says {found[0]!r}"
    # A file that was cut short has no last failure to judge, but may have had others before.
    for texts in end.failures or ([] if timed_out else [end.last_lines]):
        if barred := first_match(retry.never, texts):
            return f"{_quoted(barred.string)} matches retry_never"
        if not first_match(retry.on, texts):
            subject = _quoted("".join(texts[:1])) if end.failures else "the end of its log"
            return f"{subject} matches nothing in retry_on"
    return None


def no_retry_note(why: str, attempt: int) -> str:
    return f"given up after attempt {attempt}: {why}" if attempt > 1 else f"not retried: {why}"


def after_retry(earlier: Iterable[Case], cases: Sequence[Case]) -> list[Case]:
    """The cases of a retry. Only a pass clears a failure, so a test that now skips stays failed."""
    failed = {case.test: case for case in earlier if case.failing}
    ran = {case.test for case in cases if case.status != "skipped"}

    def combined(case: Case) -> Case:
        if not (failure := failed.get(case.test)):
            return case
        if case.status == "passed":
            return replace(case, flaky=True, device=failure.device)
        return failure if failure.red and case.test not in ran else case

    return list(map(combined, cases))


def why_run_alone(verdict: Verdict, now: TestsRun, alone: TestsRun) -> str:
    """Why an attempt that shared its device must be repeated alone, or the empty string."""
    if verdict.status not in (Status.PASSED, Status.SKIPPED):
        return "" if verdict.status is Status.CANCELLED else verdict.reason
    if now.skipped > alone.skipped:
        return f"it skipped {now.skipped} test(s), against {alone.skipped} before"
    return "it ran other tests than when it was alone" if alone.ran not in ("", now.ran) else ""


class Shortage(Enum):
    """How sharing may have caused a test's failure. Each value says so to the user."""

    MEMORY = "it ran out of memory"
    THREADS = "it asked for more threads than its worker had"
    TIME = "it reached its time limit"
    LITTLE_FREE = "it failed while less than 1 GB was free"

    @property
    def is_certain(self) -> bool:
        """The attempt does not count at all. After any other, a pass is only `flaky`."""
        return self in (Shortage.MEMORY, Shortage.THREADS)


def shortage_of(
    end: AttemptEnd, shares: bool, had_company: bool, was_full: bool
) -> Shortage | None:
    """None means that the failure stands. `shares` says that its worker may share a device."""
    texts = [text for texts in end.failures for text in texts]
    if shares and failed_for_lack_of_memory(end):
        return Shortage.MEMORY
    if first_match(THREAD_LIMITS, texts):
        return Shortage.THREADS
    if not had_company:
        return None
    last_lines = () if end.failures else end.last_lines
    if end.verdict.cause is Cause.TIME_LIMIT or first_match(PLUGIN_TIMEOUTS, [*texts, *last_lines]):
        return Shortage.TIME
    return Shortage.LITTLE_FREE if was_full else None


def may_need_more_devices(cases: Iterable[Case]) -> bool:
    """Whether a test skipped itself. An expected failure counts as skipped, but it has run."""
    return all(case.status == "skipped" and case.message != "expected failure" for case in cases)


def ran_out_of_memory(end: AttemptEnd) -> bool:
    return bool(
        end.verdict.cause is Cause.OUT_OF_MEMORY
        or first_match(OUT_OF_MEMORY, (text for texts in end.failures for text in texts))
        or first_match(OUT_OF_MEMORY_IN_LOGS, end.last_lines)
    )


def failed_for_lack_of_memory(end: AttemptEnd) -> bool:
    """Stricter, for where it clears a failure: a request that was survived explains nothing."""
    if not end.failures:  # Its process died, so it may not have survived.
        return ran_out_of_memory(end)
    without = partial(re.sub, RECOVERED_ALLOCATION, "")
    # An assertion may quote a child's output.
    failures = [
        list(map(without, texts)) if first_match(_ASSERTIONS, texts) else texts
        for texts in end.failures
    ]
    return ran_out_of_memory(end._replace(failures=failures, log=without(end.log)))


def first_match(patterns: Sequence[str], texts: Iterable[str]) -> re.Match[str] | None:
    return next(filter(None, (re.search(p, text) for text in texts for p in patterns)), None)


def _quoted(text: str) -> str:
    return repr(text.partition("\n")[0][:120] or "(no message)")
