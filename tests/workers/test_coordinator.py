"""The coordinator with no process, for workers that run on the cores."""

import pytest

from ci_toolkit.inside.workers import messages
from ci_toolkit.model import events
from ci_toolkit.model.item import Decision
from ci_toolkit.plan import PlanRequest
from ci_toolkit.workers.requirements import WHOLE_POOL
from tests.workers.simulated import ASSERTION, TESTS, Ending


def test_workers_that_are_not_needed_never_start(lane):
    engine = lane(workers=5)
    first = engine.start()
    assert (first.test, len(engine.queued)) == ("a.py::one", 1)
    second = engine.start()
    assert second.test == "b.py::one"
    assert second.ends_test() is None, "it waits, since the other file may prove too long"
    assert first.runs_all() == ["a.py::one", "a.py::two"]
    second.read_answer()
    assert second.runs_all() == []
    assert engine.statuses() == {"a.py": "passed", "b.py": "passed"}


@pytest.mark.parametrize(("asked", "taken"), [(False, None), (True, "last.py::2")])
def test_with_dash_n_a_free_worker_helps_with_the_last_file(lane, asked, taken):
    tests = [f"{file}.py::{n}" for file in ("a", "b", "last") for n in range(3)]
    engine = lane(workers=2, asked=asked)
    first, second = engine.start(tests), engine.start(tests)
    engine.wait(20)
    assert [first.ends_test() for _ in range(3)][-1] == "last.py::0"
    engine.wait(2)
    assert [second.ends_test() for _ in range(3)][-1] == taken


@pytest.mark.parametrize("code", [0, 1, -9])
def test_an_exit_during_a_test_fails_it_and_a_new_worker_takes_the_rest(lane, code):
    engine = lane()
    engine.start().exits(code)
    assert engine.start().runs_all() == ["a.py::two", "b.py::one"]
    assert engine.statuses() == {"a.py": "failed", "b.py": "passed"}


def test_a_faulted_worker_keeps_its_file_until_it_is_gone_and_its_exit_says_nothing(lane):
    engine = lane(workers=2)
    worker = engine.start()
    assert worker.ends_test("skipped", [(["RuntimeError"], "misaligned address")]) == "exit"
    second = engine.start()
    assert (second.test, second.ends_test()) == ("b.py::one", None)
    worker.exits(-6)
    second.read_answer()
    assert second.runs_all() == ["a.py::two"]
    assert engine.statuses() == {"a.py": "passed", "b.py": "passed"}


def test_a_retry_waits_its_time_and_gets_a_worker_of_its_own(lane):
    engine = lane(enable_retry=True, retry_wait_seconds=60)
    worker = engine.start()
    worker.ends_test("failed", ASSERTION)
    worker.runs_all()
    engine.wait(59)
    assert not engine.queued
    engine.wait(1)
    assert engine.start().runs_all() == ["a.py::one"]
    assert engine.reports() == ["a.py::two passed", "b.py::one passed", "a.py::one passed"]
    assert engine.statuses() == {"a.py": "flaky", "b.py": "passed"}


def test_the_whole_pool_comes_last_for_skipped_tests_and_new_ones(lane):
    engine = lane(widens=True)
    worker = engine.start()
    worker.ends_test("skipped")
    assert not engine.queued
    worker.runs_all()
    last = engine.start([*TESTS, "c.py::wide"])
    assert last.kind == WHOLE_POOL and last.runs_all() == ["a.py::one", "c.py::wide"]
    assert set(engine.statuses().values()) == {"passed"}


def test_a_test_that_is_late_ends_its_worker_whatever_that_then_says(lane):
    engine = lane(test_timeout=10)
    worker = engine.start(["a.py::one"])
    engine.wait(10)
    assert not engine.expired
    engine.wait(1)
    assert engine.expired == [worker.job.id]
    worker.ends_test()
    worker.exits()
    assert engine.statuses() == {"a.py": "timeout"}


def test_the_lanes_limit_is_red_even_if_every_test_so_far_has_passed(lane):
    engine = lane(timeout=100, widens=True)
    worker = engine.start(["a.py::one"])
    worker.ends_test()
    engine.wait(101)
    worker.exits()
    assert engine.statuses() == {"a.py": "passed", "lane": "timeout"}


def test_a_file_whose_import_crashes_is_not_imported_again(lane):
    engine = lane()
    worker = engine.start(tests=None)
    worker.send(messages.Importing("/r/c.py"))
    worker.exits(-11)
    second = engine.start()
    assert second.not_imported == {"/r/c.py"} and len(second.runs_all()) == 3
    assert engine.statuses() == {"a.py": "passed", "b.py": "passed", "c.py": "failed"}


def test_a_worker_that_cannot_start_is_not_replaced(lane):
    engine = lane(workers=2)
    engine.start(tests=None).exits(4)
    assert len(engine.start().runs_all()) == 3
    assert engine.statuses() == {"a.py": "passed", "b.py": "passed", "lane": "failed"}


@pytest.mark.parametrize(("outcome", "code", "is_red"), [("passed", 1, True), ("failed", 1, False), ("failed", 3, True)])  # fmt: skip
def test_only_a_failed_test_explains_a_workers_status_1(lane, outcome, code, is_red):
    engine = lane()
    worker = engine.start(["a.py::one"])
    worker.ends_test(outcome)
    worker.exits(code)
    assert ("lane" in engine.statuses()) == is_red


def test_one_worker_keeps_the_order_of_collection(lane):
    tests = ["a.py::one", "b.py::one", "b.py::two", "a.py::two"]
    assert lane().start(tests).runs_all() == tests


def test_maxfail_counts_the_failures_of_all_workers(lane):
    engine = lane(workers=2, options={"maxfail": 2})
    tests = [*TESTS, "a.py::three"]
    first, second = engine.start(tests), engine.start(tests)
    assert first.ends_test("failed") == "a.py::two"
    assert (second.ends_test("failed"), first.ends_test()) == ("exit", "exit")
    first.exits(1)
    second.exits(1)
    assert [result.unrun for result in engine.results()] == [("a.py::three",), ()]


def test_failed_tests_and_reuse_both_narrow_the_plan(lane):
    failed = dict.fromkeys(["a.py::two", "b.py::one"], "failed")
    request = PlanRequest(
        failed_tests=failed,
        decide=lambda files: {file.id: Decision("", file.id == "b.py") for file in files},
    )
    engine = lane(request=request)
    assert engine.start().runs_all() == ["a.py::two"]
    assert engine.statuses() == {"a.py": "passed", "b.py": "reused"}


@pytest.mark.parametrize("runs_again", [True, False])
def test_a_crash_waits_for_the_plugins_that_may_run_it_again(lane, runs_again):
    engine = lane(options={"handles_crashes": True})
    engine.start(["a.py::one"]).exits(-11)
    assert engine.reported()[-1].ask and not engine.queued
    engine.pytest.send(messages.CrashHandled("a.py::one", runs_again))
    assert len(engine.play(["a.py::one"])) == runs_again
    assert engine.statuses() == {"a.py": "flaky" if runs_again else "failed"}


def test_a_single_worker_that_ends_the_run_needs_no_controller(lane):
    engine = lane(single=True)
    worker = engine.start()
    assert [worker.ends_test() for _ in TESTS][-1] == "exit" and worker.exit.ends_run
    worker.send(messages.Finished())
    worker.exits()
    assert not engine.controllers and len(engine.coordinator.finish()) == 2


@pytest.mark.parametrize(
    ("keys", "ending"),
    [
        ({"enable_retry": True, "retry_wait_seconds": 0}, ("failed", ASSERTION)),
        ({"widens": True}, ("passed",)),
        ({}, ("failed", [(["RuntimeError"], "misaligned address")])),
    ],
    ids=["retry", "whole pool", "fault"],
)
def test_a_single_worker_that_another_process_must_follow_writes_no_report(lane, keys, ending):
    engine = lane(single=True, **keys)
    worker = engine.start(["a.py::one"])
    assert worker.ends_test(*ending) == "exit" and not worker.exit.ends_run
    worker.exits(int(not worker.exit.excused))
    if engine.queued:
        second = engine.start(["a.py::one"])
        second.runs_all()
        assert second.begin.follows and not second.exit.ends_run
    assert len(engine.controllers) == 1


@pytest.mark.parametrize("single", [True, False])
@pytest.mark.parametrize("activity", ["none", "output", "cpu", "unknown", "no limit"])
def test_a_wait_before_the_tests_is_named_and_ends_only_if_it_is_idle(lane, single, activity):
    engine = lane(single=single, ready=False, test_timeout=None if activity == "no limit" else 40)
    process = engine.admit() if single else engine.pytest
    process.send(messages.Stage("the import of conftest.py"))
    for second in range(50):
        assert len(engine.notices) == (second > 30) and not (second <= 40 and engine.expired)
        engine.cpu = {"cpu": second / 2, "unknown": None}.get(activity, second / 1000)
        if activity == "output" and second % 20 == 0:
            engine.coordinator.on_event(events.Output(process.job, b"building"))
        engine.wait(1)
    assert engine.notices == ["still waiting for the import of conftest.py, after 30 s"]
    assert engine.expired == [process.job.id] * (activity == "none")


@pytest.mark.parametrize(("most", "unrun"), [(0, 2), (1, 1), (2, 0), (None, 0)])
def test_max_worker_restart_counts_the_crashes(lane, most, unrun):
    engine = lane(options={"most_restarts": most})
    engine.play(TESTS, lambda test, worker: Ending(exit_code=-11))
    assert sum(len(result.unrun) for result in engine.results()) == unrun
