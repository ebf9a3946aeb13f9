import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_toolkit.model.errors import InputError
from ci_toolkit.model.job import Group, Job, Pool, Step, Work
from ci_toolkit.model.result import Cause, Reason
from ci_toolkit.plan.order import longest_first, simulate
from ci_toolkit.runner import execute
from ci_toolkit.runner.scheduler import ReadyStep, Scheduler


def job(id, est, width=1, seats=1, **more):
    step = Step(
        name="", argv=(), cwd="", timeout=1, pool="p", width=width, seats=seats, est_time=est
    )
    return Job(id=str(id), est_time=est, steps=(step,), **more)


def play(jobs, pool, actual, check=lambda now, running, waiting: None):
    """(start time, devices) by id."""
    scheduler = Scheduler([pool])
    for rank, one in enumerate(jobs):
        scheduler.submit(ReadyStep(rank, one, 0))
    now, running, started = 0, [], {}
    while True:
        while start := scheduler.next(now):
            id = start.ready.job.id
            assert id not in started
            started[id] = (now, [device.id for device in start.devices])
            scheduler.started(start, now)
            running.append((now + actual[id], start))
        check(now, [start for _, start in running], [j for j in jobs if j.id not in started])
        if not running:
            return started
        running.sort(key=lambda entry: entry[0])
        now, start = running.pop(0)
        scheduler.ended(start)
        scheduler.finished(start.ready.job, passed=True)


SPECS = st.lists(
    st.tuples(
        st.integers(0, 20),
        st.integers(1, 20),
        st.sampled_from([1, 1, 1, 2, 4]),
        st.sampled_from([1, 1, 1, 2]),
        st.sampled_from([(), (), (), ("x",), ("y",), ("x", "y")]),
        st.sampled_from([False] * 9 + [True]),
    ),
    max_size=25,
)


@given(SPECS, st.integers(4, 8))
def test_the_schedulers_promises(specs, size):
    pool = Pool.of_slots("p", size)
    jobs = [job(n, s[0], s[2], s[3], locks=s[4], exclusive=s[5]) for n, s in enumerate(specs)]
    jobs = longest_first(jobs, [pool])

    def check(now, running, waiting):
        holders = {d: [s.ready.step.seats for s in running if d in s.devices] for d in pool.devices}
        assert all(len(seats) <= min(seats) for seats in holders.values() if seats)
        assert all(len(set(s.devices)) == s.ready.step.width for s in running)
        locks = [name for s in running for name in s.ready.job.locks]
        assert len(locks) == len(set(locks))
        if any(s.ready.job.exclusive for s in running):
            assert len(running) == 1
            return
        if waiting and waiting[0].exclusive:
            assert running
            return
        # What stays idle is at most what the first job that waits for devices has reserved.
        may_start = [
            j.steps[0] for j in waiting if not set(j.locks) & set(locks) and not j.exclusive
        ]
        for position, step in enumerate(may_start):
            room = sum(len(seats) < min([step.seats, *seats]) for seats in holders.values())
            assert room < step.width + (may_start[0].width if position else 0)
            if all(other.width == other.seats == 1 for other in may_start):
                assert room == 0

    started = play(jobs, pool, {str(n): spec[1] for n, spec in enumerate(specs)}, check)
    assert sorted(started) == sorted(j.id for j in jobs)


def test_short_jobs_backfill_a_reservation_and_long_ones_cannot_delay_it():
    jobs = [job("first", 10), job("wide", 9, width=2), job("long", 11), job("short", 8)]
    started = play(jobs, Pool.of_slots("p", 2), {j.id: j.est_time for j in jobs})
    assert {id: at for id, (at, _) in started.items()} == {
        "first": 0,
        "short": 0,
        "wide": 10,
        "long": 19,
    }


def test_a_device_that_the_wide_job_will_not_need_is_not_kept_idle():
    jobs = [job("first", 10, width=2), job("wide", 9, width=2), job("long", 50)]
    assert play(jobs, Pool.of_slots("p", 3), {j.id: j.est_time for j in jobs})["long"][0] == 0


def test_tpu_pairs_are_neighbours():
    pool = Pool("p", Pool.of_slots("p", 4).devices, aligned=True)
    assert play([job("one", 5), job("pair", 4, width=2)], pool, {"one": 5, "pair": 4})["pair"] == (
        0,
        ["2", "3"],
    )


def test_a_row_of_locked_files_starts_early():
    pool = Pool.of_slots("p", 2)
    jobs = [job(n, 5) for n in range(2)] + [job(f"l{n}", 2, locks=("port",)) for n in range(5)]
    assert simulate(longest_first(jobs, [pool]), [pool]) == 10


@pytest.mark.parametrize(("longest", "rest"), [(7, 14), (10_000, 15)])
def test_longest_first_gives_way_only_to_an_order_that_is_clearly_quicker(longest, rest):
    pool = Pool.of_slots("p", 2)
    shapes = [(longest, 2), (4, 1), (5, 1), (6, 1), (5, 2)]
    jobs = [job(n, seconds, width) for n, (seconds, width) in enumerate(shapes)]
    assert simulate(longest_first(jobs, [pool]), [pool]) == longest + rest


def test_a_job_waits_for_others_and_a_group_keeps_to_its_limit():
    group = Group("servers", 2)
    jobs = [job("late", 1, after=("a", "c")), *(job(id, 5, group=group) for id in "abc")]
    started = play(jobs, Pool.of_slots("p", 4), {j.id: j.est_time for j in jobs})
    assert {id: at for id, (at, _) in started.items()} == {"a": 0, "b": 0, "c": 5, "late": 10}


@pytest.mark.parametrize(
    ("after", "words"),
    [("nobody", "'nobody', which does not exist"), ("a", "a waits for b waits for a")],
)
def test_a_wait_that_could_never_end_is_refused(tmp_path, after, words):
    jobs = (job("a", 1, after=("b",)), job("b", 1, after=(after,)))
    with pytest.raises(InputError, match=words):
        execute(Work(name="w", jobs=jobs, pools=(Pool.of_slots("p", 1),)), tmp_path)


def test_a_job_that_waits_for_a_skipped_one_is_cancelled(tmp_path):
    jobs = (
        job("a", 1, skip=Reason(Cause.DISABLED, "off")),
        job("b", 1, after=("a",)),
        job("c", 1, after=("b",)),
    )
    work = Work(name="w", jobs=jobs, pools=(Pool.of_slots("p", 1),))
    run = execute(work, tmp_path, env={"CI_TOOLKIT_LEASE_DIR": str(tmp_path)}).run
    assert [result.cause for result in run.results] == ["disabled", *["dependency_failed"] * 2]
