"""The projects from which commits 3b2758a and 366d1a0 wrote their folders in `stored`.

`python -m tests.released.recording FOLDER` makes the runs of `stored/366d1a0`, with whichever toolkit is
installed.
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


COMPILES = """
import os, pathlib
def test_compiles():
    entry = pathlib.Path(os.environ["JAX_COMPILATION_CACHE_DIR"], "kernel-cache")
    if not entry.exists():
        pathlib.Path("compiled").touch()
        entry.write_text("machine code")
    assert entry.read_text() == "machine code"
"""
SHARING_FLAGS = ("-n", "2", "--enable-retry", "--retry-wait-seconds", "0")


def sharing_project(repo):
    gpus.install(repo, count=1)
    repo.write(".gitignore", "out\n__pycache__\ntried\n.pytest_cache\n")
    repo.write(
        "test_a.py", f"import os\ndef test_flaky(): {FIRST_TRY_FAILS}\ndef test_fails(): 1/0"
    )
    repo.write("test_b.py", "import torch\ndef test_large(): torch.empty(30720)")
    repo.commit()


def compiling_project(repo):
    repo.write(".gitignore", "out\n__pycache__\ncompiled\n.pytest_cache\n")
    repo.write("test_a.py", COMPILES)


def record(scratch, stored):
    def project(make):
        (scratch / make.__name__).mkdir()
        repo = Repo(scratch / make.__name__ / "repo", scratch / "leases")
        repo.env["SLURMD_NODENAME"] = "runner"
        make(repo)
        return repo

    def keep(repo, name):
        (stored / name).mkdir()
        for file in ("results.json", "events.jsonl"):
            shutil.copy(repo / "out" / file, stored / name)

    repo = project(sharing_project)
    for _ in range(2):
        repo.run(*SHARING_FLAGS, command="pytest", status=1)
    keep(repo, "shared")
    shutil.copy(repo / ".ci-toolkit/history.sqlite", stored)
    (stored / "history.json").write_text(repo.cli("history", "--json"))

    repo = project(compiling_project)
    for _ in range(2):
        repo.run("--compile-cache", "--reuse", "exact", command="pytest")
    keep(repo, "reused")
    shutil.copytree(repo / ".ci-toolkit/passes", stored / "passes")
    # As an archive, since the folder has a .gitignore.
    shutil.make_archive(stored / "compile-cache", "gztar", repo.env["CI_TOOLKIT_CACHE"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        Path(sys.argv[1]).mkdir()
        record(Path(scratch), Path(sys.argv[1]).absolute())
