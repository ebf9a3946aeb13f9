"""The scheduler with packed steps, whose real times have nothing to do with their estimates."""

import heapq

from hypothesis import given
from hypothesis import strategies as st

from ci_toolkit.model.job import Device, Job, Pool, Step
from ci_toolkit.model.memory import RESERVE_MB, MemoryProfile, Packing
from ci_toolkit.plan.order import longest_first, simulate
from ci_toolkit.runner.packing.room import MemoryUse
from ci_toolkit.runner.scheduler import ReadyStep, Scheduler

SIZES = {"small": 40_000, "large": 80_000}


def job(number, peak, estimate=10, width=1, sharers=8, plain=False):
    figures = {m: MemoryProfile(model=m, peak_mb=peak, at="", digest="") for m in SIZES}
    packing = None if plain else Packing(sharers=sharers, figures=figures)
    step = Step(
        name="",
        argv=(),
        cwd="",
        timeout=1,
        pool="gpu",
        width=width,
        est_time=estimate,
        packing=packing,
    )
    return Job(id=str(number), est_time=estimate, steps=(step,))


def play(models, jobs, seconds):
    """Yields each start with its time, and the jobs that are on its devices with their ends."""
    devices = tuple(
        Device(str(n), str(n), model=m, memory_mb=SIZES[m]) for n, m in enumerate(models)
    )
    scheduler, now, running = Scheduler([Pool("gpu", devices, "cuda")]), 0, []
    for rank, one in enumerate(jobs):
        scheduler.submit(ReadyStep(rank, one, 0))
    while True:
        while start := scheduler.next(now):
            scheduler.started(start, now)
            heapq.heappush(running, (now + seconds[start.ready.rank], start.ready.rank, start))
            yield now, start, [other for *_, other in running]
        if not running:
            return
        now, _, start = heapq.heappop(running)
        scheduler.ended(start)


@st.composite
def workloads(draw, true_estimates=False):
    models = draw(st.lists(st.sampled_from(list(SIZES)), min_size=1, max_size=3))
    peaks = st.one_of(st.none(), st.integers(0, 9000), st.integers(0, 90_000))
    times, widths = st.integers(1, 50), st.integers(1, len(models))
    row = st.tuples(peaks, times, widths, st.integers(1, 6), st.sampled_from([0, 0, 0, 1]))
    jobs = [job(n, *own) for n, own in enumerate(draw(st.lists(row, max_size=25)))]
    return models, jobs, [one.est_time if true_estimates else draw(times) for one in jobs]


@given(workloads())
def test_no_device_is_ever_overbooked_and_every_job_runs_once(workload):
    started = []
    for _, start, running in play(*workload):
        started.append(start.ready.job)
        for device in start.devices:
            there = [other.ready.step.packing for other in running if device in other.devices]
            if len(there) > 1:
                peaks = [packing.figures[device.model].peak_mb for packing in there]
                assert sum(peak * 1.05 for peak in peaks) <= device.memory_mb - RESERVE_MB
                assert len(there) <= min(packing.sharers for packing in there)
    assert sorted(started, key=lambda one: int(one.id)) == workload[1]


@given(workloads(true_estimates=True))
def test_no_job_starves(workload):
    """Once it is first in line, it waits only for jobs that had started by then."""
    began = {start.ready.rank: now for now, start, _ in play(*workload)}
    order, seconds = list(began), workload[2]
    for rank, at in began.items():
        first_since = max((order.index(ahead) for ahead in range(rank)), default=-1)
        ends = [began[other] + seconds[other] for other in order[: first_since + 1]]
        assert at <= max(ends, default=0)


def test_a_large_job_is_not_kept_waiting_by_a_stream_of_small_ones_that_run_late():
    jobs = [job(0, 20_000), job(1, 70_000), *(job(n, 20_000, estimate=1) for n in range(2, 200))]
    began = {start.ready.rank: now for now, start, _ in play(["large"], jobs, [10, 1, *[7] * 198])}
    assert began[2] == 0 and began[1] == 14


def test_amounts_add_up_and_a_small_job_may_stay_beside_one_that_waits():
    jobs = [job(0, 50_000), job(1, 60_000), job(2, 5000, estimate=99), job(3, 15_000, estimate=99)]
    began = {start.ready.rank: now for now, start, _ in play(["large"], jobs, [10, 10, 99, 99])}
    assert began == {0: 0, 2: 0, 1: 10, 3: 20}


def test_a_large_job_keeps_its_turn_while_the_reading_still_shows_one_that_has_ended():
    scheduler = Scheduler([Pool("gpu", (Device("0", "0", model="large", memory_mb=80_000),))])
    for rank, one in enumerate([job(0, 1000, 99), job(1, 70_000), job(2, 8000)]):
        scheduler.submit(ReadyStep(rank, one, 0))
    scheduler.started(scheduler.next(0), 0)
    scheduler.levels["0"] = MemoryUse(used=60_000)
    assert scheduler.next(1) is None
    scheduler.levels["0"] = MemoryUse(used=1000)
    assert scheduler.next(1.2).ready.job.id == "1"


@given(workloads())
def test_the_order_has_every_job_once_and_is_no_worse_than_longest_first(workload):
    models, jobs, _ = workload
    jobs = [one for one in jobs if one.steps[0].packing]
    devices = tuple(
        Device(str(n), str(n), model=m, memory_mb=SIZES[m]) for n, m in enumerate(models)
    )
    pools = [Pool("gpu", devices)]
    order = longest_first(jobs, pools)
    assert sorted(order, key=lambda one: int(one.id)) == jobs
    assert simulate(order, pools) <= simulate(
        sorted(jobs, key=lambda j: (-j.est_time, j.id)), pools
    )


def test_orders_are_tried_until_one_fills_the_places_though_large_jobs_take_more_than_a_place():
    shapes = [(1000, 20), (60_000, 20), (1000, 10), (1000, 30), (60_000, 20)]
    jobs = [job(n, peak, seconds, sharers=2) for n, (peak, seconds) in enumerate(shapes)]
    pools = [Pool("gpu", (Device("0", "0", model="large", memory_mb=80_000),))]
    assert simulate(longest_first(jobs, pools), pools) == 50
