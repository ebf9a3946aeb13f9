"""Works out a file's time alone, when some or all of its passes shared a device. Pure.

An estimate is always the time alone, since the parts must be even on hosts that do not pack too.
"""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from ci_toolkit.model.result import SHARED
from ci_toolkit.parsers.records import Timing

#: Where nothing shows how much sharing slows a file, it is taken to be no more than this.
MOST_SLOWDOWN = 8
#: A log gives whole seconds, so the ratio of two shorter times than this says nothing.
_LEAST_SECONDS = 1


class Times(NamedTuple):
    alone: list[float]
    shared: list[float]

    @classmethod
    def of(cls, timings: Sequence[Timing]) -> "Times":
        return cls(
            [timing.elapsed for timing in timings if timing.status != SHARED],
            [timing.elapsed for timing in timings if timing.status == SHARED],
        )


def slowdown(timings: Sequence[Timing], window: int) -> float | None:
    """How much longer a file took while it shared, in the runs around its newest one alone."""
    newest_alone = next((n for n, timing in enumerate(timings) if timing.status != SHARED), 0)
    alone, shared = Times.of(timings[max(newest_alone - window, 0) : newest_alone + window])
    if not (alone and shared) or median(alone) < _LEAST_SECONDS:
        return None
    return max(median(shared) / median(alone), 1)


def time_alone(times: Times, enough: int, slowdown: float | None, old: float) -> float | None:
    """None if the times are all shared, and sharing could explain how they differ from `old`."""
    alone, shared = times
    if len(alone) >= enough or not shared:
        return median(alone)
    if alone:  # A file's only run alone is often its first, when its caches were cold.
        return min(median(alone), median(shared))
    if slowdown:
        return median(shared) / slowdown
    return None if old <= median(shared) <= old * MOST_SLOWDOWN else median(shared)
