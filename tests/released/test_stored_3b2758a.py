"""Commit 3b2758a wrote `stored/3b2758a`. Every later version must read each file whole."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.harness import need_python
from tests.released import recording
from tests.released.comparing import assert_events_are_whole, assert_results_are_whole, use_passes

STORED = Path(__file__).with_name("stored") / "3b2758a"


def stored(name):
    return json.loads((STORED / name).read_text())


def ran_tests(repo):
    return [case["test"] for result in repo.results().values() for case in result["cases"]]


def use_the_history(repo):
    repo.env["CI_TOOLKIT_HISTORY"] = shutil.copy(STORED / "history.sqlite", repo.root.parent)


@pytest.mark.parametrize(
    ("run", "count"),
    [("spread", 3), ("pytest-part-1", 1), ("measured", 2), ("packed", 2), ("reused", 2)],
)
def test_results_and_events_keep_every_field_and_give_a_report(repo, run, count):
    assert_results_are_whole(repo, STORED / run)
    assert_events_are_whole(STORED / run, count)


def test_the_results_of_a_spread_lane_are_merged_and_name_its_failed_tests(repo):
    recording.spread_project(repo)
    repo.run(STORED / "spread", command="merge", status=1)
    assert repo.statuses() == {
        "test_a.py": "flaky",
        "test_b.py": "quarantined",
        "test_c.py": "failed",
    }
    assert repo.report()["problems"] == []
    assert "clean end" not in repo.output
    first = next(ElementTree.parse(repo / "out/junit.xml").iter("testcase"))
    assert (first.get("classname"), first.get("name")) == ("test_a", "test_passes")
    repo.run("unit", "--failed-from", STORED / "spread", command="lane", status=1)
    assert ran_tests(repo) == ["test_b.py::test_excused", "test_c.py::test_fails"]


def test_a_part_of_the_pytest_command_and_its_waiting_times_join_a_new_part(repo):
    recording.spread_project(repo)
    shutil.copytree(STORED / "waiting-durations", repo / ".ci-toolkit/durations")
    flags = ["--jobs", "1", "--part", "2/2", "--store-durations", "--out", "part-2"]
    repo.cli("pytest", *flags, "test_a.py", "test_b.py")
    assert list(json.loads((repo / ".test_durations").read_text())["files"]) == [
        "test_a.py",
        "test_b.py",
    ]
    assert list(repo.run(STORED / "pytest-part-1", "part-2", command="merge")) == [
        "test_a.py",
        "test_b.py",
    ]


def test_the_history_gives_its_flaky_tests_its_memory_and_its_failures(repo):
    recording.spread_project(repo)
    use_the_history(repo)
    shown = repo.json("history")
    assert shown.keys() >= {
        *("slowest", "flakiest", "slowing", "largest", "packing", "suites"),
        *("flaky_tests", "passing_in_quarantine"),
    }
    assert [trend["test"] for trend in shown["flaky_tests"]] == ["test_a.py::test_flaky"]
    assert {file["job"]: file["peak_mb"] for file in shown["largest"]} == {
        "large.py": 30720,
        "small.py": 2048,
    }
    repo.run("unit", "--failed", command="lane", status=1)
    assert ran_tests(repo) == ["test_b.py::test_excused", "test_c.py::test_fails"]
    assert repo.json("history")["largest"] == shown["largest"]


def test_the_history_gives_the_durations_file_that_it_gave(repo):
    """That needs its figures, and its record of the run whose times were shared."""
    recording.packed_project(repo)
    use_the_history(repo)
    repo.cli("update-est-times", "--local", "--min-samples", "1")
    now, released = json.loads((repo / "times.json").read_text()), stored("times.json")
    assert now["memory"] == released["memory"]
    assert now["files"] == pytest.approx(released["files"], abs=0.2)


def test_a_durations_file_gives_its_times_and_keeps_its_figures_when_it_is_rewritten(repo):
    recording.packed_project(repo)
    shutil.copy(STORED / "times.json", repo.root)
    assert {r["file"]: r["est_time"] for r in repo.json("list")} == stored("times.json")["files"]
    log = repo.write("../run.log", "filename='/w/small.py', elapsed=90, estimated_time=1\n")
    repo.cli("update-est-times", "--from", log, "--min-samples", "1")
    expected = stored("times.json")
    expected["files"]["small.py"] = 90
    assert json.loads((repo / "times.json").read_text()) == expected


def test_a_pipelines_durations_give_its_parts(repo):
    recording.pipeline_project(repo)
    shutil.copy(STORED / "steps.json", repo.root)
    assert list(repo.run("p", "--part", "1/2", command="pipeline")) == ["examples/c:native:cpu"]


def test_passes_keep_their_trees_traces_and_failures(repo):
    need_python("python3.12")
    recording.reused_project(repo)
    repo.run("s", status=1)
    run_id = use_passes(repo, STORED / "passes")

    def plan_after(name, text):
        repo.write(name, text)
        return repo.cli("run", "s", "--dry-run")

    reused = f"reuse passes.py: it passed in run {run_id}"
    plan = plan_after("not_imported.py", "")
    assert reused in plan and "not reused: it did not pass last time" in plan
    # Such a trace has no names, so any edit of a module that it imported counts.
    assert reused not in plan_after("library.py", "def used(): return 1\ndef unused(): return 2\n")
    assert reused not in plan_after("library.py", "def used(): return 2\ndef unused(): return 1\n")
