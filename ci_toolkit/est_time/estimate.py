"""Computes new estimates, and what they gain. Pure."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ci_toolkit.est_time.samples import Samples
from ci_toolkit.model.config import A_YEAR, EstTimes
from ci_toolkit.model.registration import Registration
from ci_toolkit.partition import partition


class Estimate(NamedTuple):
    registration: Registration
    samples: list[float]
    #: What the file should say: its present value, where that may stay.
    new: float

    @property
    def old(self) -> float:
        return self.registration.est_time

    @property
    def changed(self) -> bool:
        return self.new != self.old

    @property
    def much_slower(self) -> bool:
        return self.new >= 1.5 * self.old and self.new - self.old >= 10


class Gain(NamedTuple):
    suite: str
    backend: str
    #: The longest part's time by the new estimates, when split by the old and by the new.
    before: float
    after: float


def estimate(
    samples: Samples, rules: EstTimes, fine: Callable[[Registration], object] = lambda r: False
) -> list[Estimate]:
    """One for each registration. Estimates are whole seconds, unless `fine` allows fractions."""
    estimates = []
    for key, registration in samples.registrations.items():
        newest = samples.newest(key, rules.window)
        new = _new(registration.est_time, newest, rules, bool(fine(registration)))
        estimates.append(Estimate(registration, newest, new))
    return estimates


def gains(estimates: Sequence[Estimate], parts: int) -> Iterator[Gain]:
    suites: dict[tuple[str, str, bool], list[Estimate]] = {}
    for one in estimates:
        if (r := one.registration).disabled is None:
            suites.setdefault((r.suite, r.backend, r.nightly), []).append(one)
    for (suite, backend, _), members in sorted(suites.items()):
        if any(member.changed for member in members):
            new = {member.registration.file: member.new for member in members}
            old = {member.registration.file: member.old for member in members}
            before = max(sum(new[f] for f in part) for part in partition(old, parts).parts.values())
            yield Gain(suite, backend, before, max(partition(new, parts).est_times.values()))


def _new(old: float, samples: list[float], rules: EstTimes, fine: bool) -> float:
    if len(samples) < rules.min_samples:
        return old
    median = statistics.median(samples)
    new = max(round(median, 1), 0.1) if fine and median < 10 else min(max(round(median), 1), A_YEAR)
    small = abs(new - old) < max(rules.min_change_seconds, old * rules.min_change / 100)
    return old if small and (old or not fine) else new
