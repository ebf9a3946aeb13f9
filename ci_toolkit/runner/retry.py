"""Decides whether a failed attempt is followed by another. Pure."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ci_toolkit.model.job import Retry
from ci_toolkit.model.result import Status, StepResult

#: How many lines at the end of the log are looked at.
TAIL_LINES = 200
#: A server that the test started ran out of memory, and the test saw only a timeout.
_OUT_OF_MEMORY = re.compile(r"OutOfMemoryError|(?:CUDA|HIP|NPU|XPU)(?: error:)? out of memory")
#: A shell reports its command's death by signal n as 128 + n.
_SHELL_SIGNAL = 128


class NextAttempt(NamedTuple):
    number: int
    wait: float


def next_attempt(
    retry: Retry, result: StepResult, failures: Sequence[Sequence[str]], log_tail: str
) -> NextAttempt | None:
    """Another attempt if every failure may pass next time.

    Each of `failures` is "Kind: message" for its exception's class and for each base. Where none
    was recorded, the lines of `log_tail` count as one failure.
    """
    if result.status is not Status.FAILED or result.attempt >= retry.max_attempts:
        return None
    if not 0 <= (result.exit_code or 0) <= _SHELL_SIGNAL or _OUT_OF_MEMORY.search(log_tail):
        return None
    for texts in failures or [log_tail.splitlines()]:
        if not _any_match(retry.on, texts) or _any_match(retry.never, texts):
            return None
    return NextAttempt(result.attempt + 1, retry.wait)


def _any_match(patterns: Sequence[str], texts: Sequence[str]) -> bool:
    return any(re.search(pattern, text) for pattern in patterns for text in texts)
