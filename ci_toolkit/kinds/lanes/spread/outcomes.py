"""Decides what follows from a test's outcome, and describes a test whose process died. Pure."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ci_toolkit.model.job import Retry
from ci_toolkit.model.result import LONGEST_MESSAGE, Case
from ci_toolkit.runner.retry import refusal_of

_STACK = re.compile(
    r"(?:Current thread 0x|Thread 0x|Stack \().*most recent call first.*(?:\n  .*)+"
)


class Needs(NamedTuple):
    """What a worker must be or hold to run a test. Each value has a queue of its own."""

    locks: tuple[str, ...] = ()
    exclusive: bool = False
    whole_pool: bool = False
    attempt: int = 1
    #: It runs no test, and writes the coverage report.
    reports: bool = False

    @property
    def alone(self) -> bool:
        """Whether it cannot run beside another worker."""
        return self.exclusive or self.whole_pool or self.reports


def why_not_retried(retry: Retry, attempt: int, failures: Sequence[Sequence[str]]) -> str | None:
    if attempt >= retry.max_attempts:
        return f"it has had all of its {retry.max_attempts} attempt(s)"
    refusals = (refusal_of(retry, texts) for texts in failures)
    return next((refusal.why for refusal in refusals if refusal), None)


def has_skipped(cases: Sequence[Case]) -> bool:
    """An expected failure counts as skipped, but it has run."""
    return all(case.status == "skipped" and case.message != "expected failure" for case in cases)


def with_stack(reason: str, output: bytes, file: str) -> str:
    """The reason, and the stack that the dying process logged, down to the test's own frame."""
    stacks = _STACK.findall(output.decode(errors="replace"))
    name = file.rpartition("/")[2]
    lines = max(stacks, key=lambda stack: name in stack, default="").splitlines()
    own = [number for number, line in enumerate(lines) if name in line]
    return "\n".join([reason, *(lines[: own[-1] + 1] if own else lines)])[:LONGEST_MESSAGE]
