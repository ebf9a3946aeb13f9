"""Commit 366d1a0 wrote `stored/366d1a0`. Every later version must read each file whole."""

import json
import re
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
    repo.env["JAX_COMPILATION_CACHE_DIR"] = str(repo.root.parent)
    flags = ("--compile-cache", "--reuse", "exact")
    repo.run(*flags, command="pytest")
    run_id = use_passes(repo, STORED / "passes")
    result = repo.run(*flags, command="pytest")["test_a.py"]
    assert result["status"] == "reused" and run_id in result["reason"]


def test_the_compile_cache_is_shown_and_left_whole_until_the_limit_needs_its_room(repo):
    """Its keys could hide an edit, so its entries are never run."""
    home = Path(repo.env["CI_TOOLKIT_CACHE"])
    shutil.unpack_archive(STORED / "compile-cache.tar.gz", home, filter="data")
    (entry,) = home.glob("1/main/jax-*/kernel-cache")
    assert re.search(r"jax +\d+ kB", repo.cli("doctor"))
    test = """
        from ci_toolkit.inside.caching import store
        def test_it():
            store.note("miss", "jax"), store.save("jax", "key", files={})
    """
    repo.write("test_a.py", test)
    repo.run(command="pytest")
    assert entry.read_text() == "machine code"
    assert repo.report()["compile_cache"]["size_mb"] > repo.report()["compile_cache"]["added_mb"]
    repo.run(command="pytest", env={"CI_TOOLKIT_CACHE_MB": "0.005"})
    assert not entry.parent.exists() and list(home.glob("2/main/jax-*"))
