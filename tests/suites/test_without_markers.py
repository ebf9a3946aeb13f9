"""Suites of files that have no marker call, and estimates that live in a file of durations."""

import json
import sys

from tests.harness import MAIN

TEST = "def test_it(): pass"


def test_files_join_a_suite_unless_they_have_a_marker(repo):
    for name in ("t/test_a.py", "t/b_test.py", "t/helper.py", "u/named.py", "u/test_other.py"):
        repo.write(name, TEST)
    repo.register("t/test_marked.py", TEST, suite="own")
    repo.write(
        "ci.toml",
        "[suites.fast]\nfiles = ['t', 'u/named.py']\nbackend = 'cpu'\nest_time = 7\npreload = ['pytest']",
    )
    results = repo.run("fast")
    assert {
        id: (r["est_time"], r["counts"]["passed"]) for id, r in results.items()
    } == dict.fromkeys(["t/b_test.py", "t/test_a.py", "u/named.py"], (7, 1))
    assert repo.run("t/test_a.py")["t/test_a.py"]["suite"] == "fast"
    output = repo.cli("check", status=1)
    assert "u/test_other.py:1" in output and "1 finding(s)" in output
    repo.write("ci.toml", "[suites.fast]\nfiles = ['absent']")
    assert "[suites.fast] files names 'absent'" in repo.dispatch("run", "fast", status=2)


def test_launch_forces_pytest_or_a_script(repo):
    repo.register("test_a.py", TEST + MAIN + "sys.exit(3)")
    repo.register("test_b.py", TEST)
    repo.write("ci.toml", "[defaults]\nlaunch = 'pytest'")
    repo.run("s")
    repo.write("ci.toml", "[defaults]\nlaunch = 'script'")
    repo.run("s", "--continue-on-error", status=1)
    assert repo.statuses() == {"test_a.py": "failed", "test_b.py": "empty"}


def test_durations_decide_the_parts_and_are_refreshed_without_touching_source(repo):
    marked = repo.register("t/test_a.py", "", est=100)
    source = marked.read_bytes()
    for name in "bc":
        repo.write(f"t/test_{name}.py", "")
    repo.write("ci.toml", "[suites.s]\nfiles = ['t']\nest_time = 5\ndurations = 'times.json'")
    repo.write(
        "times.json", json.dumps({"t/test_b.py::x": 300, "t/test_b.py::y": 300, "other.py::x": 2})
    )
    repo.write("given.json", json.dumps({"t/test_c.py::x": 900}))
    assert [p["est_time"] for p in repo.json("plan", "s", "--parts", "2")["parts"]] == [600, 105]
    assert list(repo.run("s", "--part", "1/2", "--durations-file", "given.json")) == ["t/test_c.py"]
    repo.run("s")
    repo.cli("update-est-times", "--local", "--min-samples", "1")
    seconds = json.loads((repo / "times.json").read_text())["files"]
    assert seconds.pop("other.py") == 2 and len(seconds) == 3 and max(seconds.values()) < 5
    assert marked.read_bytes() == source


def test_the_durations_of_lanes_are_refreshed_too(repo):
    repo.write("lib/test_a.py", "import time\ndef test_a(): time.sleep(0.3)\ndef test_b(): pass")
    repo.write(
        "ci.toml",
        "[lanes.one]\ncwd = 'lib'\ndurations = 'one.json'\n[lanes.many]\ncwd = 'lib'\nspread = true\njobs = 1\n[lanes.unsplit]",
    )
    repo.cli("lane", "many")
    repo.cli("lane", "many", "--", "-k", "test_b")
    repo.cli("lane", "one", "--out", "out")
    for source, files in (
        (["--from", "out"], ["one.json"]),
        (["--local"], ["one.json", ".test_durations"]),
    ):
        repo.cli("update-est-times", *source, "--min-samples", "1")
        for name in files:
            assert 0.3 <= json.loads((repo / "lib" / name).read_text())["files"]["test_a.py"] < 5
            (repo / "lib" / name).unlink()
    assert not (repo / ".test_durations").exists()


def test_under_cov_files_keep_their_own_data(repo):
    repo.write("lib/logic.py", "def a():\n    return 1\ndef b():\n    return 2")
    for name in "ab":
        repo.register(f"test_{name}.py", f"import lib.logic\ndef test_it(): lib.logic.{name}()")
    repo.run("s", "--", "-p", "pytest_cov", "--cov=lib")
    repo.cli("-m", "coverage", "combine", program=sys.executable)
    assert "100%" in repo.cli("-m", "coverage", "report", program=sys.executable)


def test_init_in_a_plain_pytest_repository_writes_a_spread_lane_that_runs(repo):
    repo.write("tests/test_a.py", TEST)
    output = repo.cli("init")
    assert "try: ci-toolkit lane unit" in output and "unregistered" not in output
    assert "0 finding(s)" in repo.cli("check")
    assert "pytest worker(s)" in repo.cli("-s", "unit", "--", "--out", "out", program="nox")
    assert repo.statuses() == {"tests/test_a.py": "passed"}
    repo.write("scripts/test_b.py", TEST)
    assert "scripts/test_b.py:1" in repo.cli("check", status=1)
