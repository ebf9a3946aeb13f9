"""How well a run used its devices. Pure."""

from collections.abc import Iterable, Sequence

from ci_toolkit.model.job import Pool
from ci_toolkit.model.result import DeviceUse, Result, StepResult

#: Its start and its end.
Span = tuple[float, float]


def device_use(
    steps: Iterable[StepResult], pools: Sequence[Pool], wall: float
) -> tuple[DeviceUse, ...]:
    """Busy and idle time for each device of the pools that were used."""
    spans: dict[tuple[str, str], list[Span]] = {}
    for step in steps:
        for slot in step.slots:
            span = (step.start_s, step.start_s + step.duration_s)
            spans.setdefault((step.pool, slot), []).append(span)
    used = {pool for pool, _ in spans}
    rows = []
    for pool in (pool for pool in pools if pool.name in used):
        for device in pool.devices:
            busy = covered(spans.get((pool.name, device.id), ()))
            rows.append(DeviceUse(pool.name, device.id, busy, round(max(wall - busy, 0.0), 3)))
    return tuple(rows)


def lower_bound(results: Sequence[Result], pools: Sequence[Pool]) -> float:
    """No schedule is shorter than the longest job, or than a pool's work spread evenly."""
    work = dict.fromkeys((pool.name for pool in pools), 0.0)
    for step in (step for result in results for step in result.steps):
        work[step.pool] += step.device_s
    spread = [work[pool.name] / len(pool.devices) for pool in pools if pool.devices]
    return max([0.0, *spread, *map(_serial_time, results)])


def _serial_time(result: Result) -> float:
    """The time that no number of devices can shorten."""
    if result.by_test:
        return max((case.duration_s for case in result.cases), default=0)
    return sum(step.duration_s for step in result.steps)


def covered(spans: Iterable[Span]) -> float:
    total = reach = 0.0
    for start, end in sorted(spans):
        total += max(end - max(start, reach), 0)
        reach = max(reach, end)
    return round(total, 3)
