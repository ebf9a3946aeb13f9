"""What the history says over time. Pure."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import takewhile
from statistics import median
from typing import NamedTuple

from ci_toolkit.history.device_time import Held
from ci_toolkit.history.records import Key, Record
from ci_toolkit.history.single_tests import TestKey
from ci_toolkit.model.memory import MemoryProfile
from ci_toolkit.model.result import Status

_RECENT = 3
_SLOWING = 1.2


class Trend(NamedTuple):
    job: str
    suite: str
    runs: int
    #: Medians of its newest passes, and of those before them.
    recent_s: float | None
    earlier_s: float | None
    #: Passes on a retry, and failures at a clean commit at which it also passed.
    flakes: int

    @property
    def slowing(self) -> float:
        """The seconds that it has gained, if that is more than noise."""
        if self.recent_s is None or self.earlier_s is None:
            return 0
        gain = self.recent_s - self.earlier_s
        return gain if gain >= 1 and self.recent_s >= _SLOWING * self.earlier_s else 0


class Cost(NamedTuple):
    suite: str
    runs: int
    device_hours: float
    #: The day, in UTC, of the first of those runs.
    since: str


def trends(records: Mapping[Key, list[Record]], contradicted: Mapping[TestKey, int]) -> list[Trend]:
    found = []
    for key, newest_first in records.items():
        ran = [r.status for r in newest_first if r.status.succeeded or r.status.at_fault]
        times = [record.duration_s for record in newest_first if record.status.succeeded]
        lapses = min(contradicted.get(TestKey(key.suite, key.job), 0), len(ran))
        recent, earlier = (
            median(part) if part else None for part in (times[:_RECENT], times[_RECENT:])
        )
        found.append(
            Trend(key.job, key.suite, len(ran), recent, earlier, ran.count(Status.FLAKY) + lapses)
        )
    return found


def costs(records: Mapping[Key, list[Record]], held: Sequence[Held]) -> list[Cost]:
    """A run that was killed, or that an earlier release made, has only its jobs' records."""
    # The tasks of a Slurm run have ids of their own, so a run is known by its start.
    by_suite: dict[str, dict[tuple[str, str], float]] = {}
    for run in held:
        by_suite.setdefault(run.suite, {})[run.started, run.run_id] = run.device_s
    counted = {(run.suite, run.started) for run in held}
    for key, listed in records.items():
        runs = by_suite.setdefault(key.suite, {})
        for record in (record for record in listed if record.status is not Status.PENDING):
            if (key.suite, record.started) not in counted:
                runs[record.started, ""] = runs.get((record.started, ""), 0) + record.device_s
    found = (
        Cost(suite, len(runs), sum(runs.values()) / 3600, min(runs, default=[""])[0][:10])
        for suite, runs in by_suite.items()
    )
    return sorted(found, key=lambda cost: (-cost.device_hours, cost.suite))


class TestTrend(NamedTuple):
    test: str
    suite: str
    #: How often it was flaky, failed or skipped, or its newest passes in a row.
    times: int


def most_first(counts: Mapping[TestKey, int], least: int = 1) -> list[TestTrend]:
    found = (TestTrend(key.test, key.suite, n) for key, n in counts.items() if n >= least)
    return sorted(found, key=lambda trend: (-trend.times, trend.test))


def flaky_tests(
    outcomes: Mapping[TestKey, list[str]], contradicted: Mapping[TestKey, int]
) -> list[TestTrend]:
    counts = Counter(contradicted)
    counts.update({key: own.count("flaky") for key, own in outcomes.items()})
    return most_first(counts)


def recovered_tests(outcomes: Mapping[TestKey, list[str]]) -> list[TestTrend]:
    """The quarantined tests that have kept passing."""
    streaks = {key: len(list(takewhile("passed".__eq__, own))) for key, own in outcomes.items()}
    return most_first(streaks, least=_RECENT)


class LargeFile(NamedTuple):
    job: str
    suite: str
    model: str
    peak_mb: float


def largest_files(figures: Mapping[Key, list[MemoryProfile]]) -> list[LargeFile]:
    found = (
        LargeFile(key.job, key.suite, figure.model, figure.peak_mb)
        for key, own in figures.items()
        for figure in own
        if figure.peak_mb is not None
    )
    return sorted(found, key=lambda file: (-file.peak_mb, file.job))
