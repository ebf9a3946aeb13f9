"""Random changes to random projects, with a full run as the oracle.

CHANGES=250 makes that many of each kind, and ALWAYS_PYTEST=1 runs all through `ci-toolkit pytest`.
"""

import os
import random
import re
import shutil
from contextlib import contextmanager

import pytest

from tests.environments import TRACING, python_of
from tests.harness import Repo, need
from tests.reuse.chains import Package
from tests.reuse.changes import SUITE, Project

EACH = 10
SEEDS = range(int(os.environ.get("CHANGES", "40")) // EACH)
ALWAYS_PYTEST = bool(os.environ.get("ALWAYS_PYTEST"))


@pytest.fixture
def repo(tmp_path, seed):
    """A trace is read in another way if its paths need no escapes."""
    made = Repo(tmp_path / ("plain" if seed % 2 == 0 else "dépôt one"), tmp_path / "leases")
    yield made
    made.end_what_was_started()


@contextmanager
def applied(repo, change):
    before = {}
    for name, new in change.files.items():
        path = repo / name
        before[path] = (path.read_bytes(), path.stat().st_mode) if path.exists() else None
        if new is None:
            path.unlink()
        elif isinstance(new, int):
            path.chmod(new)
        else:
            repo.write(name, new)
    yield
    for path, old in before.items():
        path.unlink(missing_ok=True)
        if old:
            path.write_bytes(old[0])
            path.chmod(old[1])


def reused(repo, env, by_pytest, scratch):
    """A lane's dry run does not collect, so it really runs, with a copy of the passes."""
    if not by_pytest:
        plan = repo.dispatch("run", "s", "--dry-run", env=env)
        return set(re.findall(r"(?m)^  reuse (\S+):", plan))
    shutil.rmtree(copy := scratch / "passes", ignore_errors=True)
    shutil.copytree(repo / ".ci-toolkit/passes", copy)
    env = env | {"CI_TOOLKIT_PASSES": str(copy)}
    repo.start("pytest", "--out", scratch / "out", env=env).communicate()
    return {id for id, status in repo.statuses(scratch / "out").items() if status == "reused"}


def failing(repo, env, by_pytest, scratch):
    """In a full run. An error in a conftest or in collection keeps every file from passing."""
    env = env | {"CI_TOOLKIT_PASSES": str(scratch / "none")}
    command = ("pytest", "-n", 0, "--no-compile-cache") if by_pytest else ("run", "s")
    repo.start(*command, "--reuse", "off", "--out", scratch / "out", env=env).communicate()
    passed = {id for id, status in repo.statuses(scratch / "out").items() if status == "passed"}
    return {f"t/{path.name}" for path in repo.root.glob("t/test_*.py")} - passed


@pytest.mark.parametrize("kind", ["files", "names"])
@pytest.mark.parametrize("seed", SEEDS)
def test_no_file_that_a_change_breaks_is_reused(repo, seed, kind, tmp_path, record_property):
    need(shutil.which("make"), "make")
    chance, python = random.Random(seed), python_of(TRACING)
    mode, by_pytest = "exact" if seed % 8 == 3 else "traced", ALWAYS_PYTEST or seed % 4 in (0, 1)
    if kind == "files":
        project = Project(repo, chance, python, mode, by_pytest)
        (repo / "ignored/on_path").mkdir(parents=True, exist_ok=True)
    else:
        project, mode = Package(repo, chance, by_pytest, kernels=seed % 5 == 0), "traced"
        table = "lanes.pytest]\nspread = true" if by_pytest else SUITE
        repo.write("ci.toml", f"[{table}\nreuse = 'traced'\npython = '{python}'\njobs = 2")
        repo.write(".gitignore", ".pytest_cache")
        repo.env |= {"PYTHONPATH": str(repo.root), "PYTHONDONTWRITEBYTECODE": "1"}
        repo.env |= {"TRITON_HOME": str(tmp_path), "TRITON_ALWAYS_COMPILE": "1"}
    repo.cli(*(["pytest"] if by_pytest else ["run", "s"]))
    assert len(reused(repo, {}, by_pytest, tmp_path)) == len(list(repo.root.glob("t/test_*.py")))
    breaking = kept = 0
    for change in chance.sample(project.changes, EACH):
        with applied(repo, change):
            skipped = reused(repo, change.env, by_pytest, tmp_path)
            failed = failing(repo, change.env, by_pytest, tmp_path)
        assert not failed & skipped, (change, [(repo / id).read_text() for id in failed & skipped])
        breaking, kept = breaking + bool(failed), kept + len(skipped)
    record_property("breaking", breaking)
    record_property("reused", kept)
    assert breaking and (kept or mode == "exact")
