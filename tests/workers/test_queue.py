"""The order in which workers get tests, played out on a simulated clock."""

import heapq

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_toolkit.workers.queue import TestQueue


def play(files, workers, known="files"):
    """`files` has the seconds of each test, by file. Returns the wall time and who ran what."""
    seconds = {f"{file}::{n}": s for file, own in files.items() for n, s in enumerate(own)}
    by_file = {file: sum(own) for file, own in files.items()}
    queue = TestQueue(workers)
    tests = {file: [f"{file}::{n}" for n in range(len(own))] for file, own in files.items()}
    queue.fill(tests, {"nothing": {}, "files": by_file, "tests": by_file | seconds}[known])
    free, ran, wall = [(0.0, worker) for worker in range(workers)], [], 0.0
    while free:
        now, worker = heapq.heappop(free)
        if test := queue.take(worker, seconds, now):
            ran.append((test, worker))
            wall = max(wall, now + seconds[test])
            heapq.heappush(free, (now + seconds[test], worker))
        elif queue.has_tests():
            heapq.heappush(free, (now + 0.2, worker))
    return wall, ran


@given(
    st.dictionaries(st.sampled_from("abcdefgh"), st.lists(st.floats(0, 5), min_size=1, max_size=9)),
    st.integers(1, 6),
    st.sampled_from(["nothing", "files", "tests"]),
)
def test_every_test_is_given_out_once(files, workers, known):
    _, ran = play(files, workers, known)
    assert sorted(test for test, _ in ran) == sorted(
        f"{f}::{n}" for f in files for n in range(len(files[f]))
    )


@pytest.mark.parametrize(("known", "most"), [("files", 1.05), ("tests", 1.05), ("nothing", 1.15)])
@pytest.mark.parametrize("large", [[1] * 120, [3] * 40])
def test_a_file_with_half_the_work_is_shared(large, known, most):
    files = {f"small{n}": [0.5] * (4 + n % 9) for n in range(31)} | {"large": large}
    wall, ran = play(files, 8, known)
    assert wall <= most * sum(map(sum, files.values())) / 8
    for file in files.keys() - {"large"}:
        own = [(test, worker) for test, worker in ran if test.startswith(f"{file}::")]
        assert own == [(f"{file}::{n}", own[0][1]) for n in range(len(files[file]))]


def test_a_long_test_with_a_known_time_starts_first():
    assert play({"a": [*[0.5] * 60, 10]}, 4, "tests")[0] == 10
