"""The coordinator with no process, for workers that have a pool of devices."""

import random

import pytest

from ci_toolkit.inside.frameworks import DEVICE_COUNT, FREE_MEMORY
from ci_toolkit.inside.workers import messages
from ci_toolkit.workers.jobs import ControllerStart
from tests.workers.simulated import ASSERTION, CARD_MB, TESTS, Ending

MANY = [f"{file}.py::{n}" for file in "abcd" for n in range(3)]
ALL_PASSED = {f"{file}.py": "passed" for file in "abcd"}
ECC = Ending("failed", [(["RuntimeError"], "uncorrectable ECC error encountered")])
NO_MEMORY = Ending("failed", [(["OutOfMemoryError"], "CUDA out of memory.")])
FAILS = Ending("failed", ASSERTION)


def on_card_0(failure):
    return lambda test, worker: failure if worker.devices == ("0",) else Ending()


def places_of(test, runs):
    return [devices for name, devices in runs if name == test]


@pytest.mark.parametrize("failure", [ECC, FAILS, Ending(exit_code=-6)], ids=["ecc", "assert", "crash"])  # fmt: skip
def test_a_bad_card_is_set_aside_and_none_of_its_failures_is_reported(lane, failure):
    engine = lane(workers=2, cards=2)
    runs = engine.play(MANY, on_card_0(failure))
    assert places_of("a.py::0", runs) == ["0", "0", "1", "1"], "the failure, the trial, the rerun"
    assert (engine.bad, engine.reserved) == (["0"], ())
    assert sorted(engine.reports()) == [f"{test} passed" for test in MANY]
    assert engine.statuses() == ALL_PASSED | {"a.py": "flaky"}


def test_a_failure_that_comes_on_both_cards_stands_and_is_reported_once(lane):
    engine = lane(workers=2, cards=2)
    runs = engine.play(MANY, lambda test, worker: ECC if test == "a.py::0" else Ending())
    assert places_of("a.py::0", runs) == ["0", "0", "1"] and not engine.bad
    assert engine.reports().count("a.py::0 failed") == 1
    assert engine.statuses() == ALL_PASSED | {"a.py": "failed"}


def test_a_failure_that_passes_in_its_trial_is_not_cleared_by_that(lane):
    engine = lane(workers=2, cards=2)
    endings = iter([ECC])
    runs = engine.play(MANY, lambda test, worker: next(endings, Ending()))
    assert places_of("a.py::0", runs) == ["0", "0"] and not engine.bad
    assert engine.statuses() == ALL_PASSED | {"a.py": "failed"}


def test_a_trial_whose_worker_cannot_start_shows_nothing(lane):
    engine = lane(workers=2, cards=2)
    worker = engine.start(["a.py::one"])
    worker.ends_test(*ECC)
    worker.exits()
    (trial,) = engine.queued
    assert trial.kind.only == ("0",) and engine.reserved == {"0"}
    engine.start(tests=None).exits(4)
    engine.play(["a.py::one"])
    assert (engine.bad, engine.reserved) == ([], ())
    assert engine.statuses()["a.py"] == "failed"


def test_the_trial_of_an_exclusive_file_does_not_wait_for_a_worker_that_needs_its_card(lane):
    engine = lane(workers=2, cards=2, exclusive=("b.py",))
    endings = {"a.py::one": Ending("skipped"), "b.py::one": ECC}
    engine.play(["a.py::one", "b.py::one"], lambda test, worker: endings[test])
    assert engine.statuses() == {"a.py": "skipped", "b.py": "failed"}


def test_a_lone_failure_gets_no_trial_and_is_reported_at_the_end(lane):
    engine = lane(workers=2, cards=2)
    runs = engine.play(MANY, lambda test, worker: FAILS if test == "a.py::0" else Ending())
    assert len(runs) == len(MANY) and engine.reports()[-1] == "a.py::0 failed"


def test_with_maxfail_only_a_hardware_fault_waits_for_a_trial(lane):
    engine = lane(workers=2, cards=2, options={"maxfail": 1})
    assert len(engine.play(MANY, on_card_0(FAILS))) == 2
    engine = lane(workers=2, cards=2, options={"maxfail": 1})
    engine.play(MANY, on_card_0(ECC))
    assert engine.statuses() == ALL_PASSED | {"a.py": "flaky"}


def test_a_retry_avoids_the_card_on_which_it_failed(lane):
    engine = lane(workers=2, cards=2, enable_retry=True, retry_wait_seconds=0)
    assert engine.play(["a.py::one"], on_card_0(FAILS)) == [("a.py::one", "0"), ("a.py::one", "1")]
    assert engine.statuses() == {"a.py": "flaky"}


def test_a_marked_test_gets_the_devices_that_it_asks_for(lane):
    engine = lane(workers=4, cards=4)
    runs = engine.play(MANY, needs=[(0, 2, False), (1, 4, False), (2, 8, False)])
    widths = {test: len(devices.split(",")) for test, devices in runs}
    assert widths == dict.fromkeys(MANY, 1) | {"a.py::0": 2, "a.py::1": 4, "a.py::2": 4}
    assert len(runs) == len(MANY) and engine.statuses() == ALL_PASSED


@pytest.mark.parametrize(("question", "width"), [(DEVICE_COUNT, 2), (FREE_MEMORY, 1)])
def test_only_the_run_that_has_plain_pytests_answer_counts(lane, question, width):
    def ending(test, worker):
        if test != "a.py::one":
            return Ending()
        return Ending(asks=question) if worker.kind.is_usual else FAILS

    engine = lane(workers=4, cards=2, sharers=2)
    assert len(places_of("a.py::one", engine.play(TESTS, ending))[1].split(",")) == width
    assert [report for report in engine.reports() if "a.py::one" in report] == ["a.py::one failed"]


def test_a_test_that_runs_out_beside_others_runs_again_alone_and_only_that_counts(lane):
    engine = lane(workers=2, cards=1, sharers=2)
    runs = engine.play(MANY, lambda test, w: NO_MEMORY if test == "a.py::1" and w.kind.is_usual else Ending())  # fmt: skip
    assert len(places_of("a.py::1", runs)) == 2 and runs[-1][0] == "a.py::1"
    assert engine.statuses() == ALL_PASSED


@pytest.mark.parametrize(("used", "status"), [(2000, "failed"), (CARD_MB - 100, "flaky")])
def test_a_failure_beside_others_is_judged_by_the_next_two_readings(lane, used, status):
    engine = lane(workers=2, cards=1, sharers=2)
    first, _ = engine.start(), engine.start()
    first.ends_test()
    assert first.ends_test(*FAILS) is None
    engine.read_memory(2000)
    assert first.read_answer() is None and "a.py::two failed" not in engine.reports()
    engine.read_memory(used)
    assert ("a.py::two failed" in engine.reports()) == (status == "failed")
    engine.read_memory(0)
    engine.play(TESTS)
    assert engine.statuses() == {"a.py": status, "b.py": "passed"}


def test_a_failure_does_not_wait_for_ever_for_a_reading(lane):
    engine = lane(workers=2, cards=1, sharers=2)
    first, _ = engine.start(), engine.start()
    first.ends_test()
    first.ends_test(*FAILS)
    engine.wait(3)
    assert "a.py::two failed" in engine.reports()


def test_a_large_test_waits_until_its_neighbour_has_ended(lane):
    engine = lane(workers=2, cards=1, sharers=2, peaks={"a.py::one": 50_000, "b.py::one": 50_000})
    first, second = engine.start(), engine.start()
    assert (first.test, second.test) == ("a.py::one", None)
    engine.wait(1)
    first.ends_test(usage=messages.Usage(48_000, 0, 0))
    assert second.read_answer() == "b.py::one"
    engine.play(TESTS)
    assert engine.results()[0].peaks == {"a.py::one": 48_000}


def test_a_worker_that_runs_out_in_an_import_beside_another_fails_nothing(lane):
    engine = lane(workers=2, cards=1, sharers=2)
    engine.start()
    second = engine.start(tests=None)
    second.send(messages.CaseEnded("b.py", "/r/b.py", "error", exceptions=NO_MEMORY.raised))
    assert engine.expired == [second.job.id]
    second.exits(-15)
    engine.play(TESTS)
    assert engine.statuses() == {"a.py": "passed", "b.py": "passed"}
    assert any("at times only 1 on each" in notice for notice in engine.notices)


def test_a_second_controller_starts_only_once_the_first_workers_have_left_their_devices(lane):
    engine = lane(workers=2, cards=2, ready=False)
    worker = engine.admit()
    engine.pytest.exits(4)
    assert worker.received() == [messages.Exit()] and len(engine.controllers) == 1
    worker.exits()
    assert engine.controllers[1:] == [ControllerStart.WITH_A_DEVICE]


@pytest.mark.parametrize("seed", range(150))
def test_whatever_happens_the_lane_ends_and_reports_each_test_once(lane, seed):
    chance = random.Random(seed)
    cards, sharers = chance.choice([1, 2, 4]), chance.choice([1, 1, 3])
    engine = lane(
        workers=cards * sharers,
        cards=cards,
        sharers=sharers,
        enable_retry=chance.random() < 0.4,
        retry_wait_seconds=2,
        exclusive=chance.choice([(), ("b.py",)]),
        locks=chance.choice([{}, {"port": ("a.py", "c.py")}]),
    )
    endings = [Ending()] * 8 + [Ending("skipped"), FAILS, ECC, NO_MEMORY, Ending(exit_code=-11)]
    groups = [chance.choice(["", "", "", "group"]) for _ in MANY]
    needs = [(chance.randrange(len(MANY)), 2, False)]
    engine.play(MANY, lambda test, worker: chance.choice(endings), groups=groups, needs=needs)
    crashes = [one.test for one in engine.reported() if isinstance(one, messages.Failure)]
    assert sorted([*crashes, *(report.split()[0] for report in engine.reports())]) == MANY
    assert sorted(case.test for result in engine.results() for case in result.cases) == MANY
