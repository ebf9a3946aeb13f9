"""Orders a pipeline's cells, so that the devices always have something built to run. Pure."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from ci_toolkit.model.job import Job, Pool
from ci_toolkit.plan.order import MOST_TO_SIMULATE, simulate

#: The shares of all the running that are tried as the length of the first queue.
_OPENINGS = (0.04, 0.02, 0.08)


def feed_first(jobs: Sequence[Job], pools: Sequence[Pool], limit: int | None) -> list[Job]:
    """Build first what keeps the later pools fed."""
    sizes = {pool.name: len(pool.devices) for pool in pools}
    loads = []
    for job in jobs:
        shares = [(step.stage == "run", step.est_time / sizes[step.pool]) for step in job.steps]
        build, run = (
            sum(share for runs, share in shares if runs is kind) for kind in (False, True)
        )
        loads.append(_Load(job, build, run, sum(step.est_time for step in job.steps)))
    orders = [_needed_first(_interleaved(loads, opening)) for opening in _OPENINGS]
    if len(jobs) > MOST_TO_SIMULATE or len({load[1:] for load in loads}) < 2:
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
        if needed := [by_id[id] for id in job.after if id not in placed]:
            stack += needed
        else:
            placed[job.id] = stack.pop()
    return list(placed.values())
