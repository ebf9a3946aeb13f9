"""The last stage of a plan: in which order should the items start? Pure.

Orders are tried out on drafts, which are jobs that say what they need and have no command yet.
"""

import heapq
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence

from msgspec.structs import replace

from ci_toolkit.history import Records, key_of
from ci_toolkit.model.item import Item, Urgency
from ci_toolkit.model.job import Device, Job, Pool, Step
from ci_toolkit.model.memory import RESERVE_MB
from ci_toolkit.model.result import Status
from ci_toolkit.runner.scheduler import ReadyStep, Scheduler, StepStart

#: With more jobs than this the order hardly matters, and trying several would be felt.
MOST_TO_SIMULATE = 600
#: Estimates are not exact enough to tell an order that is this near from a better one.
_NEAR_THE_BOUND = 1.005
RECENT_PASSES = 5


def with_measured_times(items: Sequence[Item], records: Records) -> list[Item]:
    """The items, with each step's estimate replaced by the median of its recent passes."""

    def measured(item: Item) -> Item:
        passes = [
            record.steps
            for record in records.get(key_of(item), ())
            if record.status.succeeded and len(record.steps) == len(item.step_times)
        ]
        medians = map(statistics.median, zip(*passes[:RECENT_PASSES], strict=True))
        return replace(item, step_times=tuple(medians), measured=True) if passes else item

    return [measured(item) for item in items]


def with_urgency(items: Sequence[Item], records: Records, edited: Collection[str]) -> list[Item]:
    """Marks the test files that are likely to fail. A pipeline's cells keep their order."""

    def urgency(item: Item) -> Urgency:
        if item.id.partition("@")[0].partition("#")[0] != item.path:
            return Urgency.USUAL
        ran = (
            r.status
            for r in records.get(key_of(item), ())
            if r.status.succeeded or r.status.at_fault
        )
        if next(ran, Status.PASSED).at_fault:
            return Urgency.FAILED
        return Urgency.EDITED if item.path in edited else item.urgency

    return [
        item if (own := urgency(item)) is item.urgency else replace(item, urgency=own)
        for item in items
    ]


def longest_first(
    jobs: Sequence[Job], pools: Sequence[Pool], limit: int | None = None
) -> list[Job]:
    """Exclusive jobs first, while the host is empty anyway; then the longest.

    Jobs that share a lock run in a row, so each counts as long as what is left of that row.
    Where widths differ, width may count too, if that is expected to end sooner.
    """
    length = {job.id: sum(step.est_time for step in job.steps) for job in jobs}
    rows: dict[str, float] = {}
    for job in sorted(jobs, key=lambda job: (length[job.id], job.id)):
        rows.update({name: rows.get(name, 0) + length[job.id] for name in job.locks})
        length[job.id] = max((rows[name] for name in job.locks), default=length[job.id])
    firsts = {pool.name: pool.devices[0] for pool in pools if pool.devices}
    width = {job.id: max((_width(step, firsts) for step in job.steps), default=0) for job in jobs}
    most = MOST_TO_SIMULATE // (3 if any(s.packing for job in jobs for s in job.steps) else 1)

    def ordered(power: float) -> list[Job]:
        weight = {id: length[id] * width[id] ** power for id in length}
        return sorted(jobs, key=lambda job: (not job.exclusive, -weight[job.id], job.id))

    if len(set(width.values()) - {0}) < 2 or len(jobs) > most:
        return ordered(0)
    orders = list(map(ordered, (0, 0.5, 1, 2, 8)))
    packed = {step.pool if step.packing else None for job in jobs for step in job.steps}
    for pool in (pool for pool in pools if packed == {pool.name}):
        orders += (_large_beside_small(orders[0], pool, slack) for slack in (1, 1.5, 2))
    good_enough = _NEAR_THE_BOUND * _busy_time(jobs, pools)
    times: list[float] = []
    for order in orders:
        times.append(simulate(order, pools, limit))
        if times[-1] <= good_enough:
            break
    return orders[times.index(min(times))]


def _busy_time(jobs: Sequence[Job], pools: Sequence[Pool]) -> float:
    """The wall time if the fullest pool never had a place free. No order is quicker.

    Memory does not count: a large job and several small ones can take less than their portions.
    """
    work = dict.fromkeys((pool.name for pool in pools), 0.0)
    for job in jobs:
        for step in job.steps:
            places = step.packing.sharers if step.packing else step.seats
            work[step.pool] += step.est_time * step.width / places
    return max(work[pool.name] / len(pool.devices) for pool in pools if pool.devices)


def _large_beside_small(longest: Sequence[Job], pool: Pool, slack: float) -> list[Job]:
    """The order in which packed jobs would start, if memory and places were both kept full.

    The largest job that fits goes next, unless it takes more than `slack` times an even share of
    the free memory, and so would leave places empty. One that needs half a device cannot help that.
    """
    device = pool.devices[0]
    packings = {job.id: job.steps[0].packing for job in longest if job.steps and not job.exclusive}
    usable = max(device.memory_mb - RESERVE_MB, 1)
    size = {id: min(p.booking(device.model) or usable, usable) for id, p in packings.items() if p}
    places = len(pool.devices) * max((p.sharers for p in packings.values() if p), default=1)
    order = [job for job in longest if job.id not in size]
    # Among the jobs that are too small to matter, the longest still go first.
    least = usable * len(pool.devices) / places
    waiting = sorted((j for j in longest if j.id in size), key=lambda j: -max(size[j.id], least))
    running: list[tuple[float, float]] = []
    now = 0.0
    while waiting:
        free = usable * len(pool.devices) - sum(megabytes for _, megabytes in running)
        fitting = [job for job in waiting if size[job.id] <= free] if len(running) < places else []
        if not fitting:
            now, _ = heapq.heappop(running)
            continue
        share = slack * free / (places - len(running))
        suitable = (job for job in fitting if not share < size[job.id] <= usable / 2)
        order.append(job := next(suitable, None) or min(fitting, key=lambda job: size[job.id]))
        waiting.remove(job)
        heapq.heappush(running, (now + job.steps[0].est_time, size[job.id]))
    return order


def _width(step: Step, first_devices: Mapping[str, Device]) -> float:
    if not step.packing:
        return step.width
    device = first_devices[step.pool]
    return step.width * step.packing.portion(device.model, device.memory_mb)


def simulate(
    jobs: Sequence[Job],
    pools: Sequence[Pool],
    limit: int | None = None,
    duration: Callable[[Job, Step], float] = lambda job, step: step.est_time,
) -> float:
    """The wall time that the scheduler gives these jobs, in this order, if all pass."""
    scheduler = Scheduler(pools, limit)
    for rank, job in enumerate(jobs):
        if job.steps:
            scheduler.submit(ReadyStep(rank, job, 0))
    now = 0.0
    running: list[tuple[float, float, StepStart]] = []
    while True:
        while start := scheduler.next(now):
            scheduler.started(start, now)
            ready = start.ready
            heapq.heappush(running, (now + duration(ready.job, ready.step), ready.rank, start))
        if not running:
            return now
        now, _, start = heapq.heappop(running)
        scheduler.ended(start)
        ready = start.ready
        if ready.position + 1 < len(ready.job.steps):
            scheduler.submit(ready._replace(position=ready.position + 1))
        else:
            scheduler.finished(ready.job, passed=True)
