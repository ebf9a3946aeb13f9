"""What the history knows about one run of one job."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ci_toolkit.history.outcomes import is_flaky
from ci_toolkit.model.item import Item
from ci_toolkit.model.result import Result, Run, Status


class Key(NamedTuple):
    job: str
    suite: str
    backend: str


class Record(NamedTuple):
    run_id: str
    started: str
    status: Status
    duration_s: float
    #: Seconds times devices held, over all attempts.
    device_s: float
    #: The seconds of each step of the last attempt.
    steps: list[float]


#: Each job's records, newest first.
Records = Mapping[Key, Sequence[Record]]


def key_of(job: Item | Result) -> Key:
    return Key(job.id.removesuffix(f"@{job.suite}"), job.suite, job.backend)


def record_of(run: Run, result: Result) -> Record:
    device_s = sum(step.device_s for step in result.steps if step.pool == result.backend != "cpu")
    steps = [step.duration_s for step in result.steps if step.attempt == result.attempts]
    run_id = result.run_id or run.run_id
    # A reused job did not run, so its earlier records say all that is known.
    status = Status.SKIPPED if result.status is Status.REUSED else result.status
    if status is Status.FLAKY and not is_flaky(run, result):
        status = Status.PASSED
    return Record(run_id, run.started, status, result.duration_s, device_s, steps)


def records_in(run: Run) -> Records:
    """As if the history held only this run."""
    return {
        key_of(r): [record_of(run, _as_passed(r))]
        for r in run.results
        if r.status.at_fault or not r.narrowed
    }


def _as_passed(result: Result) -> Result:
    """One run has no earlier record of a job that it reused. With no step, it gives no time."""
    return replace(result, status=Status.PASSED) if result.status is Status.REUSED else result
