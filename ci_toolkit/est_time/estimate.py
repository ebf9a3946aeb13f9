"""Computes new estimates, and what they gain. Pure."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ci_toolkit.est_time.samples import Samples
from ci_toolkit.est_time.sharing import Times, slowdown, time_alone
from ci_toolkit.model.config import A_YEAR, EstTimes
from ci_toolkit.model.registration import Registration
from ci_toolkit.partition import partition


class Estimate(NamedTuple):
    registration: Registration
    samples: list[float]
    #: What the file should say: its present value, where that may stay.
    new: float
    #: Its samples all shared a device, and do not show what it takes alone.
    in_doubt: bool = False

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
    timings = {key: samples.timings(key) for key in samples.registrations}
    slowdowns = {key: slowdown(own, rules.window) for key, own in timings.items()}
    by_suite: dict[tuple[str, str], list[float]] = {}
    for key, known in slowdowns.items():
        if known:
            by_suite.setdefault((key.suite, key.backend), []).append(known)
    usual = {suite: statistics.median(known) for suite, known in by_suite.items()}
    estimates = []
    for key, registration in samples.registrations.items():
        newest, old = timings[key][: rules.window], registration.est_time
        one = Estimate(registration, [timing.elapsed for timing in newest], old)
        if len(newest) >= rules.min_samples:
            slower = slowdowns[key] or usual.get((key.suite, key.backend))
            if (seconds := time_alone(Times.of(newest), rules.min_samples, slower, old)) is None:
                one = one._replace(in_doubt=True)
            else:
                one = one._replace(new=_new(old, seconds, rules, bool(fine(registration))))
        estimates.append(one)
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


def _new(old: float, time: float, rules: EstTimes, fine: bool) -> float:
    new = max(round(time, 1), 0.1) if fine and time < 10 else min(max(round(time), 1), A_YEAR)
    small = abs(new - old) < max(rules.min_change_seconds, old * rules.min_change / 100)
    return old if small and (old or not fine) else new
