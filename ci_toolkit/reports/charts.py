"""Lays out the report's timeline, and its plot of estimates against actual times. Pure."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ci_toolkit.model.result import DeviceUse, Result, Run, Status, StepResult

_MOST_BARS = 12_000
_TICK_STEPS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 86400)


class Bar(NamedTuple):
    #: The job's place in the results.
    number: int
    result: Result
    step: StepResult
    #: In percent of the wall time.
    left: float
    width: float
    #: Steps that share a device lie one under another.
    lane: int
    #: How many later passes it also stands for.
    more: int = 0


class MemoryChart(NamedTuple):
    #: The corners of the area under the readings, in a square of 100.
    outline: str
    peak_mb: float
    total_mb: float


class Row(NamedTuple):
    label: str
    bars: list[Bar]
    lanes: int
    busy: float
    memory: MemoryChart | None = None


class Timeline(NamedTuple):
    rows: list[Row]
    #: (percent, seconds).
    ticks: list[tuple[float, float]]
    #: The step that ended last, and so set the wall time.
    last: Bar | None


class Point(NamedTuple):
    result: Result
    x: float
    y: float


def timeline(run: Run) -> Timeline:
    steps = sorted(
        ((n, result, step) for n, result in enumerate(run.results) for step in result.steps),
        key=lambda entry: entry[2].start_s,
    )
    wall = max([run.duration_s, 1e-3, *(step.start_s + step.duration_s for *_, step in steps)])
    bars: dict[str, list[Bar]] = {f"{use.pool} {use.device}": [] for use in run.device_use}
    free_at: dict[str, list[float]] = {}
    for number, result, step in steps:
        for slot in step.slots:
            label = " ".join(filter(None, (result.part, step.pool, slot)))
            lanes = free_at.setdefault(label, [])
            lane = next((n for n, at in enumerate(lanes) if at <= step.start_s + 0.002), len(lanes))
            lanes[lane : lane + 1] = [step.start_s + step.duration_s]
            span = (round(100 * seconds / wall, 3) for seconds in (step.start_s, step.duration_s))
            bars.setdefault(label, []).append(
                Bar(number, result, step, next(span), next(span), lane)
            )
    memory = {f"{u.pool} {u.device}": _memory_chart(u, wall) for u in run.device_use if u.memory}
    rows = [
        Row(
            label,
            listed,
            len(free_at.get(label, [0])),
            sum(bar.width * bar.step.portion / bar.step.seats for bar in listed),
            memory.get(label),
        )
        for label, listed in bars.items()
    ]
    last = max(
        (bar for row in rows for bar in row.bars), key=lambda b: b.left + b.width, default=None
    )
    if len(steps) > _MOST_BARS:
        rows = [row._replace(bars=_joined(row.bars, last)) for row in rows]
    gap = next((step for step in _TICK_STEPS if wall / step <= 9), wall / 4)
    return Timeline(
        rows, [(100 * n * gap / wall, n * gap) for n in range(math.ceil(0.95 * wall / gap))], last
    )


def _memory_chart(use: DeviceUse, wall: float) -> MemoryChart:
    peak = max(used for _, used in use.memory)
    top = max(use.memory_mb, peak, 1)
    corners, left = ["0,100"], 0.0
    for seconds, used in use.memory:
        right, height = round(100 * seconds / wall, 2), round(100 - 100 * used / top, 1)
        corners += [f"{left},{height}", f"{right},{height}"]
        left = right
    return MemoryChart(" ".join([*corners, f"{left},100"]), peak, use.memory_mb)


def _joined(bars: list[Bar], last: Bar | None) -> list[Bar]:
    """Joins each unbroken row of plain passes into one bar."""

    def plain(bar: Bar) -> bool:
        return bar.step.status is Status.PASSED and bar.step.attempt == 1 and bar is not last

    joined = bars[:1]
    for bar in bars[1:]:
        old = joined[-1]
        if (
            plain(old)
            and plain(bar)
            and old.lane == bar.lane
            and bar.left - old.left - old.width < 0.1
        ):
            joined[-1] = old._replace(
                width=round(bar.left + bar.width - old.left, 3), more=old.more + 1
            )
        else:
            joined.append(bar)
    return joined


def scatter(results: Sequence[Result]) -> tuple[list[Point], list[tuple[float, float]]]:
    """Points on two equal logarithmic axes from 0 to 100, and the axes' (position, seconds)."""
    timed = [r for r in results if r.status.succeeded and r.est_time > 0 and r.duration_s > 0]
    powers = [math.log10(seconds) for r in timed for seconds in (r.est_time, r.duration_s)]
    if not powers:
        return [], []
    low = math.floor(min(powers))
    span = max(math.ceil(max(powers)) - low, 1)

    def place(seconds: float) -> float:
        return round(100 * (math.log10(seconds) - low) / span, 2)

    ticks = [(100 * n / span, 10.0 ** (low + n)) for n in range(span + 1)]
    return [Point(r, place(r.est_time), place(r.duration_s)) for r in timed], ticks
