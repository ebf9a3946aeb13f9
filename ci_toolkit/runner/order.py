"""Ranks jobs for the scheduler, trying the candidates out on their estimates. Pure."""

import heapq
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ci_toolkit.model.job import Job, Pool, Step
from ci_toolkit.runner.scheduler import Ready, Scheduler, Start

#: With more jobs than this the order hardly matters, and trying several would be felt.
_MOST_TO_SIMULATE = 600
_OPENINGS = (0.04, 0.02, 0.08)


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
    width = {job.id: max((step.width for step in job.steps), default=0) for job in jobs}

    def ordered(power: float) -> list[Job]:
        weight = {id: length[id] * width[id] ** power for id in length}
        return sorted(jobs, key=lambda job: (not job.exclusive, -weight[job.id], job.id))

    if len(set(width.values()) - {0}) < 2 or len(jobs) > _MOST_TO_SIMULATE:
        return ordered(0)
    return min(map(ordered, (0, 0.5, 1, 2, 8)), key=lambda order: simulate(order, pools, limit))


def feed_first(jobs: Sequence[Job], pools: Sequence[Pool], limit: int | None = None) -> list[Job]:
    """For pipelines: build first what keeps the later pools fed."""
    sizes = {pool.name: len(pool.devices) for pool in pools}
    loads = []
    for job in jobs:
        shares = [(step.stage == "run", step.est_time / sizes[step.pool]) for step in job.steps]
        build, run = (
            sum(share for runs, share in shares if runs is kind) for kind in (False, True)
        )
        loads.append(_Load(job, build, run, sum(step.est_time for step in job.steps)))
    orders = [_needed_first(_interleaved(loads, opening)) for opening in _OPENINGS]
    if len(jobs) > _MOST_TO_SIMULATE or len({load[1:] for load in loads}) < 2:
        return orders[0]
    return min(orders, key=lambda order: simulate(order, pools, limit))


class _Load(NamedTuple):
    job: Job
    #: Its seconds in each kind of pool, over the pool's size. Checks count as builds.
    build: float
    run: float
    length: float


def _interleaved(loads: Sequence[_Load], opening: float) -> list[Job]:
    """Quick builds first, until that share of all the running is queued. Then the longest cells,
    taken in turn from those that fill the queue and those that drain it, so that it stays level.
    """
    all_builds = sum(load.build for load in loads) or 1
    all_runs = sum(load.run for load in loads) or 1

    def gain(load: _Load) -> float:
        return load.run / all_runs - load.build / all_builds

    filling = deque(sorted((one for one in loads if gain(one) > 0), key=lambda one: one.build))
    draining = deque(sorted((one for one in loads if gain(one) <= 0), key=lambda one: -one.length))
    order, queued = [], 0.0
    while filling and queued < opening:
        order.append(filling.popleft())
        queued += gain(order[-1])
    filling = deque(sorted(filling, key=lambda one: -one.length))
    while filling or draining:
        order.append(
            (filling if filling and (queued < opening or not draining) else draining).popleft()
        )
        queued += gain(order[-1])
    return [load.job for load in order]


def _needed_first(jobs: Sequence[Job]) -> list[Job]:
    """The same order, but with each cell behind those that it waits for."""
    by_id = {job.id: job for job in jobs}
    placed: dict[str, Job] = {}
    stack = list(reversed(jobs))
    while stack:
        job = stack[-1]
        if needed := [by_id[id] for id in (job.cell.after if job.cell else ()) if id not in placed]:
            stack += needed
        else:
            placed[job.id] = stack.pop()
    return list(placed.values())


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
            scheduler.submit(Ready(rank, job, 0))
    now = 0.0
    running: list[tuple[float, float, Start]] = []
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
