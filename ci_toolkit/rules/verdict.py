"""The verdict that follows from a set of cases, and the result that is built around a verdict."""

from collections.abc import Collection, Sequence
from typing import Any

from msgspec.structs import replace

from ci_toolkit.model.job import Job
from ci_toolkit.model.result import Case, Cause, Counts, Result, Status, StepResult, Verdict

NO_TEST = Verdict(Status.EMPTY, Cause.NO_TESTS, "it ran no test")
PENDING = Verdict(Status.PENDING, None, "")


def verdict_of(cases: Sequence[Case]) -> Verdict:
    """What the cases say by themselves. How their process ended can only make it worse."""
    counts = Counts.of(cases)
    if any(case.red for case in cases):
        return Verdict(Status.FAILED, Cause.TESTS_FAILED, str(counts))
    if failed := [case.test for case in cases if case.failing]:
        return Verdict(Status.QUARANTINED, Cause.TESTS_FAILED, f"{counts}: {some_of(failed)}")
    if flaky := [case.test for case in cases if case.flaky]:
        return Verdict(Status.FLAKY, None, f"{counts}; passed on a retry: {some_of(flaky)}")
    if counts.passed:
        return Verdict(Status.PASSED, None, str(counts))
    if cases:
        reason = f"every test skipped itself: {first_line(cases[0].message)}"
        return Verdict(Status.SKIPPED, Cause.SKIPPED_ITSELF, reason)
    return NO_TEST


def result_of(
    job: Job,
    verdict: Verdict,
    steps: Sequence[StepResult] = (),
    timed: Sequence[StepResult] = (),
    cases: Sequence[Case] = (),
    **fields: Any,
) -> Result:
    """`timed` are the steps that give its start and duration. `fields` replace what is derived."""
    result = Result(
        id=job.id,
        file=job.file,
        suite=job.suite,
        backend=job.backend,
        status=verdict.status,
        cause=verdict.cause,
        reason=verdict.reason,
        est_time=job.est_time,
        start_s=timed[0].start_s if timed else None,
        duration_s=round(sum((step.duration_s for step in timed), 0.0), 3),
        wait_s=round(sum((step.wait_s for step in steps), 0.0), 3),
        attempts=max((step.attempt for step in steps), default=int(bool(cases))),
        rerun=job.rerun,
        counts=Counts.of(cases),
        steps=tuple(steps),
        cases=tuple(cases),
        notes=job.notes,
        narrowed=job.narrowed,
    )
    return replace(result, **fields)


def some_of(tests: Collection[str], most: int = 10) -> str:
    more = f" and {len(tests) - most} more" if len(tests) > most else ""
    return ", ".join(list(tests)[:most]) + more


def first_line(text: str) -> str:
    return text.strip().partition("\n")[0][:200] or "no reason given"
