"""Commit 366d1a0 wrote `stored/366d1a0`. Every later version must read each file whole."""

import json
import shutil
from pathlib import Path

import pytest

from tests.released import recording
from tests.released.comparing import (
    assert_events_are_whole,
    assert_results_are_whole,
    like,
    use_passes,
)

STORED = Path(__file__).with_name("stored") / "366d1a0"


@pytest.mark.parametrize(("run", "count"), [("shared", 3), ("reused", 1)])
def test_results_and_events_keep_every_field_and_give_a_report(repo, run, count):
    assert_results_are_whole(repo, STORED / run)
    assert_events_are_whole(STORED / run, count)


def test_the_history_gives_the_answers_that_it_gave(repo):
    recording.sharing_project(repo)
    repo.env["CI_TOOLKIT_HISTORY"] = shutil.copy(STORED / "history.sqlite", repo.root.parent)
    released = json.loads((STORED / "history.json").read_text())
    del released["quarantine"]  # Its dates are counted from today.
    assert like(released, repo.json("history")) == released
    (result,) = repo.run("--failed", command="pytest", status=1).values()
    assert [case["test"] for case in result["cases"]] == ["test_a.py::test_fails"]


def test_the_history_knows_the_memory_of_its_large_test(repo):
    """Only a test that was known to be large is reported as no longer large."""
    recording.sharing_project(repo)
    repo.env["CI_TOOLKIT_HISTORY"] = shutil.copy(STORED / "history.sqlite", repo.root.parent)
    repo.write("test_b.py", "import torch\ndef test_large(): torch.empty(1)")
    result = repo.run("-n", "2", "test_b.py", command="pytest")["test_b.py"]
    assert result["peaks"] == {"test_b.py::test_large": None}


def test_a_pass_of_the_pytest_command_is_reused(repo):
    recording.compiling_project(repo)
    flags = ("--compile-cache", "--reuse", "exact")
    repo.run(*flags, command="pytest")
    run_id = use_passes(repo, STORED / "passes")
    result = repo.run(*flags, command="pytest")["test_a.py"]
    assert result["status"] == "reused" and run_id in result["reason"]


@pytest.mark.parametrize("is_damaged", [False, True])
def test_the_compile_cache_keeps_its_entries_and_their_checksums(repo, tmp_path, is_damaged):
    """A folder's name stands for its host and packages, so it is given that of today."""
    recording.compiling_project(repo)
    repo.run("--compile-cache", command="pytest")
    home = Path(repo.env["CI_TOOLKIT_CACHE"])
    (today,) = home.glob("1/main/jax-*")
    shutil.rmtree(home)
    (repo / "compiled").unlink()
    shutil.unpack_archive(STORED / "compile-cache.tar.gz", home, filter="data")
    next(home.glob("1/main/jax-*")).rename(today)
    if is_damaged:
        (today / "kernel-cache").write_text("machine c0de")
    repo.run("--compile-cache", command="pytest")
    assert (repo / "compiled").exists() == is_damaged
