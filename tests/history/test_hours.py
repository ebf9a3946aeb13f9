"""Where the time goes, for one run and for many."""

import pytest

from ci_toolkit.history.hours import Hours
from ci_toolkit.model.result import CacheUse, DeviceUse, Result, Run, Status, StepResult, TimeSplit
from ci_toolkit.runner.time_split import with_time_split
from tests.stand_ins import gpus

TESTS = """
import subprocess, sys, time, torch
time.sleep(0.5)
def test_before(): pass
def test_child(): subprocess.run([sys.executable, "-c", "sum(range(10**7))"])
def test_uses(): torch.cuda.Tensor(100); time.sleep(0.3)
def test_uses_cached_memory(): torch.cuda.Tensor(100)
def test_after(): time.sleep(0.3)
"""


def step(name, start, end):
    times = {"start_s": start, "duration_s": end - start, "wait_s": 0}
    place = {"pool": "cuda", "slots": ("0",), "log": ""}
    return StepResult(name=name, attempt=1, status=Status.PASSED, reason="", exit_code=0, **times, **place)  # fmt: skip


def test_workers_that_share_a_device_count_once_and_compiling_is_taken_from_the_tests():
    files = [step("test", 7, 12), step("test", 10, 15)]
    run = Run(
        name="l", kind="lane", run_id="", started="", duration_s=19,
        results=(Result(id="a.py", status=Status.PASSED, by_test=True, steps=tuple(files)),),
        device_use=(DeviceUse("cuda", "0", 16, 3), DeviceUse("cpu", "0", 19, 0)),
        compile_cache=CacheUse(0, 0, compile_s=2.5),
    )  # fmt: skip
    held = [step("setup", 0, 2), step("test", 3, 16), step("test", 5, 17)]
    device, cores = with_time_split(run, held, 2).device_use
    assert device.split == TimeSplit(setup_s=2, start_s=4, compile_s=2, tests_s=6, idle_s=2)
    assert cores.split is None


@pytest.mark.parametrize(
    ("facts", "advice"),
    [
        ({}, None),
        ({"off_device_s": 9}, None),
        ({"off_device_s": 30, "unreused_s": 50}, "never use the device"),
        ({"off_device_s": 30, "unreused_s": 90}, "traced"),
    ],
)
def test_one_change_is_proposed_if_it_saves_a_tenth(facts, advice):
    change = Hours(TimeSplit(start_s=5, tests_s=95), **facts).best_change()
    assert advice in change[0] if advice else change is None


@pytest.mark.parametrize("command", [("pytest",), ("lane", "l"), ("run", "s")])
def test_a_runs_device_time_adds_up_and_history_tells_pushes_from_pull_requests(repo, command):
    gpus.install(repo, count=1)
    repo.write("ci.toml", "[lanes.l]\ndevices = 1\n[suites.s]\nfiles = ['test_a.py']\nbackend = 'cuda'")  # fmt: skip
    repo.write("test_a.py", TESTS)
    repo.cli(*command, "--out", "../push")
    repo.cli(*command, "--out", "../pull", env={"GITHUB_EVENT_NAME": "pull_request"})
    run = repo.report("../pull")
    (use,) = [use for use in run["device_use"] if use["pool"] == "cuda"]
    for split, total in ((use["split"], use["busy_s"]), (run["split"], run["duration_s"])):
        assert sum(split.values()) == pytest.approx(total, abs=0.02)
        assert split["start_s"] >= 0.5 and split["tests_s"] >= 0.6
    off = [c["test"] for c in run["results"][0]["cases"] if c.get("off_device")]
    assert off == ["test_a.py::test_before", "test_a.py::test_after"]
    assert "2 of 5 tests (40%) never used the device" in (repo / "../pull/report.html").read_text()
    hours = repo.json("history")["hours"]
    assert hours["pull_requests_s"] == pytest.approx(use["busy_s"], abs=0.02)
    assert repo.json("history", "--from", "../push", "../pull")["hours"] == hours
    *_, events, share, change = (shown := repo.dispatch("history")).splitlines()
    assert "pull requests" in events and "pushes" in events and "4 of 10 tests" in share
    assert "to save up to" in change and "flaky" not in shown


def test_cores_have_no_device_hours(repo):
    repo.write("test_a.py", "def test_it(): pass")
    repo.cli("pytest", "--out", "../out")
    assert repo.report("../out")["split"]["start_s"] > 0
    assert "hours" not in repo.dispatch("history")
