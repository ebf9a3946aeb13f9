"""Fills in the fields that the results of earlier releases lack.

Commit 8980ecb gave a reason in words and no cause. This is the only place that reads those words,
and its patterns describe that release alone.
"""

import re
from typing import TypeVar

from msgspec.structs import replace

from ci_toolkit.model.result import Cause, Result, Run, Status, StepResult

R = TypeVar("R", bound=Run)
T = TypeVar("T", Result, StepResult)

_STEP = r"(?:\w+: )?"
_EXITED = rf"{_STEP}exit status \d+"
#: For each status, how a reason starts and what that means. The first match counts.
_WORDING: dict[Status, list[tuple[str, Cause]]] = {
    Status.SKIPPED: [
        (r"disabled on runner", Cause.DISABLED_ON_RUNNER),
        (r"disabled: ", Cause.DISABLED),
        (r"nothing in .* has changed since", Cause.UNCHANGED),
        (r"(every test )?skipped itself: ", Cause.SKIPPED_ITSELF),
        (r"", Cause.UNSUPPORTED),
    ],
    Status.FAILED: [
        (rf"{_STEP}killed by ", Cause.CRASH),
        (r"the container ran out of memory", Cause.OUT_OF_MEMORY),
        (rf"{_EXITED}: \d+ |\d+ of \d+ tests failed|the job ended as", Cause.TESTS_FAILED),
        (rf"{_EXITED} before its tests had ended", Cause.UNFINISHED),
        (rf"{_EXITED}: (?!pytest ended with)", Cause.EXCEPTION),
        (r"", Cause.EXIT_STATUS),
    ],
    Status.TIMEOUT: [(r"", Cause.TIME_LIMIT)],
    Status.EMPTY: [(r"", Cause.NO_TESTS)],
    Status.ERROR: [
        (rf"{_STEP}could not start|it needs pytest|{_EXITED} with no sign", Cause.NOT_STARTED),
        (rf"{_EXITED}|{_STEP}killed by |the container's set-up ended", Cause.SETUP_FAILED),
        (rf"{_STEP}it needs \d+ .* device", Cause.NO_DEVICE),
        (r"its task was lost", Cause.TASK_LOST),
        (r"", Cause.ENVIRONMENT),
    ],
    Status.CANCELLED: [
        (r"(not run: )?stopped by SIG", Cause.SIGNAL),
        (r"(not run: )?stopped after ", Cause.OTHER_JOB_FAILED),
        (r"not run: .*, which it needs, was not built", Cause.DEPENDENCY_FAILED),
        (r"", Cause.ENVIRONMENT),
    ],
    Status.PENDING: [(r"it ran nowhere", Cause.MISSING)],
}


def upgraded_run(run: R) -> R:
    cause = run.cause or (_cause_of(Status.CANCELLED, run.reason) if run.reason else None)
    return replace(run, cause=cause, results=tuple(map(upgraded_result, run.results)))


def upgraded_result(result: Result) -> Result:
    # At commit 3b2758a, only a spread lane gave its files a parent.
    if result.parent and result.file and not result.by_test:
        result = replace(result, by_test=True)
    if result.cause or result.status is Status.PASSED:
        return result
    return replace(_with_cause(result), steps=tuple(map(_with_cause, result.steps)))


def _with_cause(ended: T) -> T:
    return replace(ended, cause=ended.cause or _cause_of(ended.status, ended.reason))


def _cause_of(status: Status, reason: str) -> Cause | None:
    return next(
        (cause for start, cause in _WORDING.get(status, ()) if re.match(start, reason)), None
    )
