"""Which test may start on a shared card, played out on a simulated clock."""

import heapq

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_toolkit.inside.workers.messages import Usage
from ci_toolkit.model.job import Device
from ci_toolkit.model.memory import CONTEXT_MB
from ci_toolkit.workers.memory.bookings import Answer, Bookings
from ci_toolkit.workers.memory.throttle import Throttle

TOTAL = 80_000


def play(queues):
    """Each queue is a worker's tests, as (megabytes, seconds). Returns when each test began."""
    sizes = {f"{w} {n}": size for w, own in enumerate(queues) for n, (size, _) in enumerate(own)}
    room = Bookings([Device("0", "key", memory_mb=TOTAL, measurable=True)], sizes, {})
    for worker in range(len(queues)):
        room.join(worker, ["0"])
    due, began, running = [(w / 1000, w, 0) for w in range(len(queues))], {}, {}
    while due:
        now, worker, number = heapq.heappop(due)
        if worker in running:
            room.end_test(worker, Usage(running.pop(worker), 0, 0), True, now)
        if number == len(queues[worker]):
            room.leave(worker, now)
        elif room.ask(worker, f"{worker} {number}", now) is Answer.START:
            running[worker], seconds = queues[worker][number]
            began[worker, number] = now
            assert sum(running.values()) + (len(due) + 1) * CONTEXT_MB < TOTAL
            heapq.heappush(due, (now + seconds, worker, number + 1))
        else:
            assert now < 1000
            heapq.heappush(due, (now + 0.1, worker, number))
    return began


@given(
    st.lists(st.lists(st.tuples(st.integers(0, 70_000), st.floats(0.1, 4)), max_size=6), max_size=8)
)
def test_every_test_starts_and_known_ones_never_overfill_the_card(queues):
    assert len(play(queues)) == sum(map(len, queues))


def test_a_large_test_is_not_starved_and_small_ones_go_on_meanwhile():
    medium = [(25_000, 3)] * 20
    began = play([medium, [(25_000, 1.5), *medium], [(60_000, 1)], [(500, 0.5)] * 20])
    assert began[2, 0] < 3.2 and began[3, 19] < 11


@pytest.mark.parametrize(
    ("known", "before", "during", "learnt"),
    [
        (TOTAL, 50_700, 40_700, {"test": 40_000}),
        (TOTAL, 50_700, 800, {"test": None}),
        (None, 700, 40_700, {"test": 40_000}),
        (None, 30_700, 40_700, {"test": 40_000}),
        (None, 30_700, 30_800, {}),
    ],
    ids=["large after a larger", "no longer large", "new", "new after a large", "small in a pool"],
)
def test_a_reading_may_still_show_the_memory_of_an_earlier_test(known, before, during, learnt):
    device = Device("0", "key", memory_mb=TOTAL, measurable=True)
    room = Bookings([device], {"test": known} if known else {}, {})
    room.on_reading("key", 700)
    room.on_reading("key", before)
    room.join("worker", ["0"])
    assert room.ask("worker", "test", 0) is Answer.START
    room.on_reading("key", during)
    room.end_test("worker", None, True, 1)
    assert room.learnt == learnt


def test_workers_are_halved_only_while_most_tests_run_short_and_come_back():
    throttle = Throttle(8)
    for ran_short in [True] * 7 + [False] * 9 + [True] * 7:
        throttle.note(ran_short)
    assert throttle.sharers == 8
    for _ in range(20):
        throttle.note(True)
    assert (throttle.sharers, throttle.next_step) == (1, None)
    for _ in range(30):
        throttle.note(False)
    assert throttle.next_step == 2
