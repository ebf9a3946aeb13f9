"""The projects from which commit 3b2758a wrote `stored/3b2758a`, and the runs that it made in them.

`python -m tests.released.recording FOLDER` makes these runs with whichever toolkit is installed.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from tests.harness import Repo
from tests.stand_ins import gpus

FIRST_TRY_FAILS = "assert os.path.exists('tried') or open('tried', 'w').close()"
SPREAD_CONFIG = """
[lanes.unit]
spread = true
jobs = 1
enable_retry = true
retry_wait_seconds = 0
[[quarantine]]
test = "test_b.py::test_excused"
reason = "known"
"""


def spread_project(repo):
    repo.write("ci.toml", SPREAD_CONFIG)
    repo.write(
        "test_a.py", f"import os\ndef test_passes(): pass\ndef test_flaky(): {FIRST_TRY_FAILS}"
    )
    repo.write("test_b.py", "def test_excused(): 1/0\ndef test_passes(): pass")
    repo.write("test_c.py", "import pytest\ndef test_fails(): 1/0\ndef test_skips(): pytest.skip('no')\ndef test_passes(): pass")  # fmt: skip


def packed_project(repo):
    gpus.install(repo, count=1)
    repo.write("ci.toml", "[suites.packed]\npack_by_memory = true\njobs_per_device = 2\ndurations = 'times.json'")  # fmt: skip
    for name, megabytes in {"small": 2048, "large": 30720}.items():
        body = f"import gpus\nmemory = gpus.allocate({megabytes})\ntime.sleep(1)"
        repo.register(f"{name}.py", body, suite="packed", backend="cuda")


def reused_project(repo):
    repo.write("ci.toml", "[suites.s]\nreuse = 'traced'\ncontinue_on_error = true\npython = 'python3.12'")  # fmt: skip
    repo.write(".gitignore", "out\n__pycache__\n")
    repo.write("library.py", "def used(): return 1\ndef unused(): return 1\n")
    marker = "def register_cpu_ci(*facts): pass\nregister_cpu_ci(1, 's')\n"
    repo.write("passes.py", f"{marker}import library; library.used()")
    repo.write("fails.py", f"{marker}assert 0")


def pipeline_project(repo):
    for name in "abc":
        repo.write(f"examples/{name}/keep", "")
    steps = "[{kind = 'build', command = 'true'}, {kind = 'run', command = 'case {source} in *c) sleep 1; esac'}]"
    repo.write("ci.toml", f"[pipelines.p]\nexamples = ['examples/*']\ndurations = 'steps.json'\nsteps = {steps}")  # fmt: skip


def record(scratch, stored):
    def project(make):
        (scratch / make.__name__).mkdir()
        repo = Repo(scratch / make.__name__ / "repo", scratch / "leases")
        repo.env |= {
            "SLURMD_NODENAME": "runner",
            "CI_TOOLKIT_HISTORY": str(stored / "history.sqlite"),
        }
        make(repo)
        return repo

    def keep(repo, name):
        (stored / name).mkdir()
        for file in ("results.json", "events.jsonl"):
            shutil.copy(repo / "out" / file, stored / name)

    repo = project(spread_project)
    repo.run("unit", command="lane", status=1)
    keep(repo, "spread")
    repo.run(
        "--jobs",
        "1",
        "--part",
        "1/2",
        "--store-durations",
        "test_a.py",
        "test_b.py",
        command="pytest",
    )
    keep(repo, "pytest-part-1")
    shutil.copytree(repo / ".ci-toolkit/durations", stored / "waiting-durations")

    repo = project(packed_project)
    repo.run("packed")
    keep(repo, "measured")
    repo.run("packed")
    keep(repo, "packed")
    repo.cli("update-est-times", "--local", "--min-samples", "1")
    shutil.copy(repo / "times.json", stored)

    repo = project(reused_project)
    repo.run("s", status=1)
    repo.run("s", status=1)
    keep(repo, "reused")
    shutil.copytree(repo / ".ci-toolkit/passes", stored / "passes")

    repo = project(pipeline_project)
    repo.run("p", "--store-durations", command="pipeline")
    shutil.copy(repo / "steps.json", stored)
    (stored / "history.sqlite-journal").unlink(missing_ok=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        Path(sys.argv[1]).mkdir()
        record(Path(scratch), Path(sys.argv[1]).absolute())
