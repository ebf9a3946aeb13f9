"""Decides whether a failed attempt is followed by another. Pure."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ci_toolkit.model.job import Retry
from ci_toolkit.model.result import Cause, Status, StepResult
from ci_toolkit.runner.judge import SHELL_SIGNAL

#: How many lines at the end of the log are looked at.
TAIL_LINES = 200
#: A server that the test started ran out of memory, and the test saw only a timeout.
_OUT_OF_MEMORY = re.compile(r"OutOfMemoryError|(?:CUDA|HIP|NPU|XPU)(?: error:)? out of memory")


class NextAttempt(NamedTuple):
    number: int
    wait: float


class NoRetry(NamedTuple):
    why: str


def next_attempt(
    retry: Retry, result: StepResult, failures: Sequence[Sequence[str]], log_tail: str
) -> NextAttempt | NoRetry:
    """Another attempt if every failure may pass next time.

    Each of `failures` is "Kind: message" for the class and the bases of each exception in its
    chain. Where none was recorded, the lines of `log_tail` count as one failure.
    """
    timed_out = retry.timeouts and result.cause is Cause.TIME_LIMIT
    if result.status is not Status.FAILED and not timed_out:
        return NoRetry(f"its status is {result.status}, and only a failure is retried")
    if result.cause is Cause.UNRUN_TESTS:
        return NoRetry("another attempt would leave out the same tests")
    if result.attempt >= retry.max_attempts:
        return NoRetry(f"it has had all of its {retry.max_attempts} attempt(s)")
    if not 0 <= (result.exit_code or 0) <= SHELL_SIGNAL:
        return NoRetry("it was killed by a signal")
    if found := _OUT_OF_MEMORY.search(log_tail):
        return NoRetry(f"its log says {found[0]!r}")
    # A file that was cut short has no last failure to judge, but may have had others before.
    for texts in failures or ([] if timed_out else [log_tail.splitlines()]):
        if refusal := refusal_of(retry, texts, "" if failures else "the end of its log"):
            return refusal
    return NextAttempt(result.attempt + 1, retry.wait)


def refusal_of(retry: Retry, texts: Sequence[str], subject: str = "") -> NoRetry | None:
    """Why the patterns rule out a retry of one failure, if they do."""
    if barred := _first_match(retry.never, texts):
        return NoRetry(f"{_quoted(barred)} matches retry_never")
    if not _first_match(retry.on, texts):
        return NoRetry(f"{subject or _quoted(''.join(texts[:1]))} matches nothing in retry_on")
    return None


def _first_match(patterns: Sequence[str], texts: Sequence[str]) -> str | None:
    matching = (text for text in texts if any(re.search(pattern, text) for pattern in patterns))
    return next((text or "(no message)" for text in matching), None)


def _quoted(text: str) -> str:
    return repr(text.partition("\n")[0][:120])
