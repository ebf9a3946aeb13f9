"""Random changes to random projects, with a full run as the oracle. CHANGES=500 runs many more."""

import os
import random
import re
import shutil
from contextlib import contextmanager

import pytest

from tests.harness import Repo, need, need_python
from tests.reuse.changes import Project

PYTHON = "python3.12"
EACH = 10
SEEDS = range(int(os.environ.get("CHANGES", "40")) // EACH)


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


def reused(repo, env):
    return set(re.findall(r"(?m)^  reuse (\S+):", repo.dispatch("run", "s", "--dry-run", env=env)))


@pytest.mark.parametrize("seed", SEEDS)
def test_no_file_that_a_change_breaks_is_reused(repo, seed, tmp_path, record_property):
    need_python(PYTHON)
    need(shutil.which("make"), "make")
    chance = random.Random(seed)
    project = Project(repo, chance, PYTHON, "exact" if seed % 4 == 3 else "traced")
    (repo / "ignored/on_path").mkdir(parents=True, exist_ok=True)
    repo.cli("run", "s")
    assert len(reused(repo, {})) == 12
    breaking = kept = 0
    for change in chance.sample(project.changes, EACH):
        with applied(repo, change):
            skipped = reused(repo, change.env)
            env = change.env | {"CI_TOOLKIT_PASSES": str(tmp_path / "none")}
            repo.start(
                "run", "s", "--reuse", "off", "--out", tmp_path / "out", env=env
            ).communicate()
        failed = {
            id for id, status in repo.statuses(tmp_path / "out").items() if status != "passed"
        }
        assert not failed & skipped, (change, [(repo / id).read_text() for id in failed & skipped])
        breaking, kept = breaking + bool(failed), kept + len(skipped)
    record_property("breaking", breaking)
    record_property("reused", kept)
    assert breaking and (kept or project.mode == "exact")
