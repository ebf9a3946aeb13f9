"""How many workers start and when, and what the last one runs."""

import pytest

from ci_toolkit.devices.host_limits import cpu_count
from ci_toolkit.workers.queue import TestQueue
from ci_toolkit.workers.requirements import USUAL
from ci_toolkit.workers.start_up import StartUp
from tests.stand_ins import gpus
from tests.workers.driving import WITNESS, seen, spread, write_tests

LOCKED = USUAL._replace(locks=("port",))


def test_the_others_wait_while_the_first_worker_imports_libraries():
    start_up = StartUp(3, 3)
    assert start_up.first([LOCKED, USUAL, USUAL, USUAL], holds=True) == [LOCKED]
    assert not start_up.released(50, parent_is_busy=False)  # It is still in its conftests.
    start_up.note_test_file(60)
    assert not start_up.released(65, parent_is_busy=True) + start_up.released(65.2, False)
    assert start_up.released(65.4, False) == [USUAL] * 3 and not start_up.release()


@pytest.mark.parametrize(("seconds", "cost", "workers"), [(3, 2, 1), (22, 3, 4), (900, 3, 16)])
def test_known_times_give_the_number_at_once(seconds, cost, workers):
    start_up = StartUp(1, 16)
    start_up.note_cost(cost)
    start_up.grow(seconds, True, 0)
    assert start_up.allowed == workers


def test_a_guess_only_doubles_the_workers():
    start_up, counts = StartUp(1, 16), []
    for now in (1, 1.1, 1.4, 1.8, 2.2, 2.6):
        start_up.grow(1000, False, now)
        counts.append(start_up.allowed)
    assert counts == [2, 2, 4, 8, 16, 16]


def test_a_slow_first_test_says_little_about_the_rest():
    queue, tests = TestQueue(4), [f"a.py::t{n}" for n in range(104)]
    queue.fill({"a.py": tests}, {})
    queue.take("w", tests, 0)
    assert queue.seconds_left(5) == (10, False)
    for now in (5, 5.01, 5.02):
        queue.take("w", tests, now)
    assert queue.seconds_left(5.02) == (pytest.approx(1), False)


def test_auto_starts_one_worker_for_little_work_and_more_for_much(repo):
    repo.write("conftest.py", WITNESS)
    write_tests(repo, "test_a.py", "pass")
    write_tests(repo, "test_b.py", "pass")
    spread(repo, "-n", "auto")
    assert len({note["pid"] for note in seen(repo, "import")}) <= 2  # One is the controller.
    wanted = min(2, cpu_count())
    wait = f"open('met.%d' % os.getpid(), 'w'); [time.sleep(0.02) for _ in range(3000) if len(glob.glob('met.*')) < {wanted}]"  # fmt: skip
    for name in "cd":
        write_tests(repo, f"test_{name}.py", wait, head="import glob")
    spread(repo, "-n", "auto")
    assert len(list(repo.root.glob("met.*"))) >= wanted


def test_a_plain_skip_runs_once_unless_the_last_worker_has_no_such_mark(repo):
    gpus.install(repo, count=2)
    conftest = """
        import os, pytest
        def pytest_collection_modifyitems(items):
            if "," not in os.environ["CUDA_VISIBLE_DEVICES"]:
                items[1].add_marker(pytest.mark.skip(reason="needs two"))
        def pytest_runtest_protocol(item):
            with open("begun", "a") as file: print(item.name, file=file)
    """
    repo.write("conftest.py", conftest)
    tests = "@pytest.mark.skip\ndef test_never(): pass\ndef test_two(): pass\ndef test_late(): pytest.skip()"
    repo.write("test_a.py", f"import pytest\n{tests}")
    assert (
        list(spread(repo).values()).count("skipped") == 2 and "1 passed, 2 skipped" in repo.output
    )
    begun = sorted((repo / "begun").read_text().split())
    assert begun == ["test_late", "test_late", "test_never", "test_two", "test_two"]
