"""What many runs say about single tests and devices. Pure. Runs are given newest first."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from statistics import median
from typing import NamedTuple

from ci_toolkit.history.outcomes import FAILED, FLAKY, PASSED, SKIPPED, RunOfTests
from ci_toolkit.history.single_tests import TestKey
from ci_toolkit.history.trends import TestTrend, most_first
from ci_toolkit.model.grouping import grouped

#: A test's time is the median of this many of its newest passes.
_RECENT = 3


class Flakes(NamedTuple):
    #: How often each test, and each whole job, failed at a clean commit at which it also passed.
    tests: Counter[TestKey]
    jobs: Counter[TestKey]


class SlowTest(NamedTuple):
    test: str
    suite: str
    recent_s: float


class DeviceRecord(NamedTuple):
    host: str
    device: str
    runs: int
    device_hours: float
    failures: int
    #: The runs in which it was set aside as bad.
    set_aside: int


def contradictions(runs: Sequence[RunOfTests]) -> Flakes:
    found = Flakes(Counter(), Counter())
    for group in _repeated(runs):
        for counts, case in zip(found, (str.lower, str.upper), strict=True):
            failed = _failed_and_passed(group, case)
            counts.update({TestKey(group[0].suite, name): n for name, n in failed.items()})
    return found


def flakes(runs: Sequence[RunOfTests]) -> dict[TestKey, set[str]]:
    """The signatures of the failures that went away on a retry, or in a run of the same commit."""
    passing = [(run, set(having(run, FLAKY + FLAKY.upper()))) for run in runs]
    for group in _repeated(runs):
        names = {*_failed_and_passed(group, str.lower), *_failed_and_passed(group, str.upper)}
        passing += ((run, names) for run in group)
    found: dict[TestKey, set[str]] = {}
    for run, names in passing:
        for failure in (failure for failure in run.failures if failure.test in names):
            found.setdefault(TestKey(run.suite, failure.test), set()).add(failure.signature)
    return found


def _repeated(runs: Sequence[RunOfTests]) -> Iterator[list[RunOfTests]]:
    """The runs that tested one commit in one way, where there are several and any has failed."""
    clean = (run for run in runs if run.clean and run.commit)
    alike = grouped(clean, lambda r: (r.suite, r.commit, r.backend, r.model, r.conditions))
    for group in alike.values():
        if len(group) > 1 and any(FAILED in run.letters.lower() for run in group):
            yield group


def _failed_and_passed(group: list[RunOfTests], case: Callable[[str], str]) -> dict[str, int]:
    """How often each failed. `case` chooses the letters of tests or of jobs."""
    failed = Counter(name for run in group for name in having(run, case(FAILED)))
    left = set(failed)
    for run in group:
        left.difference_update(having(run, case(PASSED + FLAKY)) if left else ())
    return {name: failed[name] for name in failed.keys() - left}


def slowest(runs: Sequence[RunOfTests]) -> list[SlowTest]:
    times: dict[str, dict[str, list[float]]] = {}
    complete: dict[str, set[str]] = {}
    for run in runs:
        own, done = times.setdefault(run.suite, {}), complete.setdefault(run.suite, set())
        names, is_pass = run.names, _mask(run, PASSED + FLAKY)
        if done.issuperset(compress(names, is_pass)):
            continue
        for name, seconds in compress(zip(names, run.seconds, strict=True), is_pass):
            if name not in done:
                own.setdefault(name, []).append(seconds)
                done.update([name] if len(own[name]) == _RECENT else ())
    found = (
        SlowTest(test, suite, round(median(seconds), 4))
        for suite, own in times.items()
        for test, seconds in own.items()
    )
    return sorted(found, key=lambda one: (-one.recent_s, one.test))


def most_failing(runs: Sequence[RunOfTests]) -> list[TestTrend]:
    failures = (TestKey(r.suite, f.test) for r in runs for f in r.failures if not f.is_excused)
    return most_first(Counter(failures))


def always_skipped(runs: Sequence[RunOfTests]) -> list[TestTrend]:
    """The tests that have run nowhere, in any suite, on any host and backend."""
    skips = Counter((r.suite, name) for r in runs for name in having(r, SKIPPED + SKIPPED.upper()))
    left = {name for _, name in skips}
    for run in runs:
        if left:
            ran = PASSED + FAILED + FLAKY
            left.difference_update(having(run, ran + ran.upper()))
    return most_first(
        {TestKey(suite, name): n for (suite, name), n in skips.items() if name in left}
    )


def by_device(runs: Sequence[RunOfTests]) -> list[DeviceRecord]:
    ids: dict[tuple[str, str], set[str]] = {}
    seconds: dict[tuple[str, str], float] = {}
    failures: Counter[tuple[str, str]] = Counter()
    bad = {(run.host, one, run.run_id) for run in runs for a in run.set_aside for one in _each(a)}
    for run in runs:
        for device, busy in run.busy.items():
            ids.setdefault((run.host, device), set()).add(run.run_id)
            seconds[run.host, device] = seconds.get((run.host, device), 0) + busy
        failures.update((run.host, one) for f in run.failures for one in _each(f.device))
    set_aside = Counter(key[:2] for key in bad)
    found = (
        DeviceRecord(*key, len(own), seconds[key] / 3600, failures[key], set_aside[key])
        for key, own in ids.items()
    )
    return sorted(found, key=lambda one: (-one.failures, one.host, one.device))


def having(run: RunOfTests, letters: str) -> Iterator[str]:
    is_needed = any(letter in run.letters for letter in letters)
    return compress(run.names if is_needed else (), _mask(run, letters))


def _mask(run: RunOfTests, letters: str) -> bytes:
    return run.letters.encode().translate(bytes(chr(code) in letters for code in range(256)))


def _each(label: str) -> list[str]:
    pool, _, ids = label.rpartition(" ")
    return [f"{pool} {id}" for id in ids.split(",") if id]
