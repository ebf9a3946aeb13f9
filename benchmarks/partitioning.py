"""The longest part over its lower bound, beside pytest-split, on real estimates and durations."""

import math
from pathlib import Path
from types import SimpleNamespace

from pytest_split.algorithms import Algorithms

from benchmarks.harness import Rows, data, real_suites
from ci_toolkit.partition import partition

TARGET = 1.005


def measure(scratch: Path) -> Rows:
    durations = data("durations/sbi.json")
    by_file: dict[str, float] = {}
    for test, seconds in durations.items():
        by_file[test.partition("::")[0]] = by_file.get(test.partition("::")[0], 0) + seconds
    sets = [times for times in real_suites().values() if len(times) >= 20]
    sets += [list(durations.values()), list(by_file.values())]
    ours, theirs, missed = [], [], []
    for times in sets:
        estimates = {f"t{number}": round(seconds, 3) for number, seconds in enumerate(times)}
        for count in range(2, 33):
            bound = lower_bound(list(estimates.values()), count)
            ours.append(max(partition(estimates, count).est_times.values()) / bound)
            theirs.append(pytest_split(estimates, count) / bound)
            if ours[-1] > TARGET:
                missed.append(reachable(list(estimates.values()), count, bound))
    worse = sum(mine > other + 1e-9 for mine, other in zip(ours, theirs, strict=True))
    within = [sum(ratio <= TARGET for ratio in ratios) for ratios in (ours, theirs)]
    yield (
        f"{len(sets)} sets, 2 to 32 parts ({len(ours)} cases): within {TARGET} of the bound",
        f"ci-toolkit {within[0]}, pytest-split {within[1]}; worse than pytest-split in {worse}",
    )
    yield (
        f"The other {len(missed)} cases, by exhaustive search",
        f"bound out of reach in {missed.count(False)}, reachable in {missed.count(True)}, "
        f"undecided in {missed.count(None)}",
    )


def lower_bound(times: list[float], count: int) -> float:
    mean = sum(times) / count
    return max(math.ceil(mean) if all(time == int(time) for time in times) else mean, *times)


def pytest_split(estimates: dict[str, float], count: int) -> float:
    items = [SimpleNamespace(nodeid=name) for name in estimates]
    return max(group.duration for group in Algorithms.least_duration.value(count, items, estimates))


def reachable(times: list[float], count: int, bound: float) -> bool | None:
    """Whether the items fit into `count` parts of size `bound`; None if the search gave up."""
    items, seen = sorted(times, reverse=True), set()
    stack = [(0, (0.0,) * count)]
    while stack:
        if len(seen) > 200_000:
            return None
        position, loads = stack.pop()
        if position == len(items):
            return True
        for load in sorted(set(loads)):
            if load + items[position] <= bound + 1e-9:
                after = list(loads)
                after[after.index(load)] += items[position]
                if (state := (position + 1, tuple(sorted(after)))) not in seen:
                    seen.add(state)
                    stack.append(state)
    return False
