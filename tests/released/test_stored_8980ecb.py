"""Commit 8980ecb wrote `stored/8980ecb`. Every later version must read each file whole."""

import contextlib
import json
import shutil
import tomllib
import zipfile
from pathlib import Path

import pytest

from ci_toolkit.parsers import parse
from tests.released.comparing import assert_events_are_whole, assert_results_are_whole, like
from tests.stand_ins.github import TOKEN, GitHub

STORED = Path(__file__).with_name("stored") / "8980ecb"


@pytest.mark.parametrize("run", ["suite", "stopped", "pipeline", "lane-part-1", "cloud"])
def test_results_keep_every_field_and_give_a_report(repo, run):
    assert_results_are_whole(repo, STORED / run)


def test_results_are_merged_and_parsed(repo):
    stored = json.loads((STORED / "suite/results.json").read_text())["results"]
    merged = repo.run(STORED / "suite", command="merge", status=1)
    for result in stored:
        where = {
            key: merged[result["id"]][key] for key in ("part", "host", "run_id", "log", "steps")
        }
        assert like(result, merged[result["id"]]) == like(result, result | where)
    assert "other_runner.py ran on no runner" in repo.output
    assert {timing.file: timing.elapsed for timing in parse(STORED / "suite").timings} == {
        result["id"]: result["duration_s"] for result in stored if result["attempts"]
    }


def test_events_keep_every_field():
    assert_events_are_whole(STORED / "suite", count=12)


def test_the_history_answers_and_still_does_when_runs_are_added(repo):
    shutil.copy(STORED / "history.sqlite", repo.root)
    repo.env["CI_TOOLKIT_HISTORY"] = str(repo / "history.sqlite")
    shown = repo.json("history")
    assert {cost["suite"]: cost["runs"] for cost in shown["suites"]} == {
        "s": 1,
        "t": 1,
        "p": 1,
        "unit": 2,
        "b": 1,
    }
    assert [trend["job"] for trend in shown["flakiest"]] == ["flaky.py"]
    for name in ("passes", "fails", "flaky", "hangs"):
        repo.register(f"{name}.py", backend="cuda")
    assert list(repo.run("s", "--failed", "--devices", "0")) == ["fails.py", "hangs.py"]
    assert {cost["suite"]: cost["runs"] for cost in repo.json("history")["suites"]}["s"] == 2


def test_a_durations_file_gives_the_same_parts_so_that_old_and_new_parts_merge(repo):
    for name in "abc":
        repo.write(f"tests/test_{name}.py", f"def test_{name}(): pass")
    repo.write("ci.toml", "[lanes.unit]\ntests = ['tests']")
    shutil.copy(STORED / "durations.json", repo / ".test_durations")
    repo.cli("lane", "unit", "--part", "2/2", "--out", "part-2")
    results = repo.run(STORED / "lane-part-1", "part-2", command="merge")
    assert [case["id"] for result in results.values() for case in result["cases"]] == [
        "tests.test_a::test_a",
        "tests.test_b::test_b",
        "tests.test_c::test_c",
    ]


def test_a_detached_slurm_run_is_resumed(repo):
    shutil.copytree(STORED / "slurm", repo / "out")
    repo.tool("squeue", "#!/bin/sh\n# Slurm has long forgotten these tasks.")
    repo.cli("run", "--resume", "out", status=1)
    assert repo.statuses() == {"u_a.py": "passed", "u_b.py": "failed"}
    stored = json.loads((STORED / "slurm/slurm.json").read_text())
    for (submission,) in stored["tries"].values():
        submission["end"] = "gone from the queue"
    assert like(stored, json.loads((repo / "out/slurm.json").read_text())) == stored


def test_the_github_cache_is_used_in_place_of_downloads(repo):
    repo.register("passes.py", est=9, backend="cuda")
    update = ["update-est-times", "--repo", "o/r", "--min-samples", "1"]
    with contextlib.closing(GitHub()) as github:
        github.add_run(("s", "success", b""), ("s (2)", "success", b""))
        repo.env |= {"GITHUB_API_URL": github.url, "GH_TOKEN": TOKEN}
        repo.cli(*update)
        (cache,) = repo.root.glob(".ci-toolkit/github/*")
        shutil.copytree(STORED / "github", cache, dirs_exist_ok=True)
        github.log_requests.clear()
        assert "the log has expired: s (2)" in repo.cli(*update)
        assert github.log_requests == [] and repo.json("list")[0]["est_time"] == 120


def test_a_bundles_manifest_says_what_it_said(repo):
    repo.write("tests/test_a.py", "def test_a(): pass\n")
    files = "{from = 'tests/test_a.py'}, {content = 'hello', to = 'note.txt'}"
    repo.write("ci.toml", f"[bundles.b]\nfiles = [{files}]")
    repo.cli("bundle", "b", "--out", "b.zip")
    stored = tomllib.loads((STORED / "MANIFEST.toml").read_text())
    with zipfile.ZipFile(repo / "b.zip") as archive:
        assert like(stored, tomllib.loads(archive.read("MANIFEST.toml").decode())) == stored
