"""Makes a repository with one planted cause of failure, from a seed."""

import random
from typing import NamedTuple

from tests.stand_ins import gpus

CAUSES = ("flaky", "device", "order", "base", "commit")
TEST = "test_b.py::test_it"
#: Each run of the failing test leaves one letter, outside the checkout.
VICTIM = """import os, random, lib
def test_it():
    with open(os.environ["RUNS"], "a") as runs:
        runs.write("x")
        chance = random.Random(f"{{os.environ['RUNS'][-12:]}} {{runs.tell()}}")
    assert {}, f"at {{id(chance):#x}} in {{os.getcwd()!r}}"
"""


class Planted(NamedTuple):
    #: What triage must find.
    finding: dict
    #: The command that shows the failure.
    command: list


def plant(repo, seed, cause=None, commits=None, tests=None):
    chance = random.Random(seed)
    cause = cause or CAUSES[seed % len(CAUSES)]
    commits, tests = commits or chance.randint(2, 20), tests or chance.randint(3, 40)
    is_suite = chance.random() < 0.3
    finding = {"test": TEST, "cause": cause}
    repo.env["RUNS"] = str(repo.root.parent / f"runs-{seed}")
    condition = {
        "flaky": f"chance.random() > {chance.uniform(0.2, 0.5):.2f}",
        "device": "os.environ['CUDA_VISIBLE_DEVICES'] != '1'",
        "order": "not lib.state",
    }.get(cause, "lib.value() == 1")
    spoiler = chance.randrange(tests) if cause == "order" else None
    others = "".join(
        f"def test_{n}(): {'lib.state.append(1)' if n == spoiler else 'pass'}\n"
        for n in range(tests)
    )
    # In a suite, only the tests of one file share a process.
    files = {"test_a.py": f"import lib\n{others}", "test_b.py": VICTIM.format(condition)}
    if is_suite:
        files = {"test_b.py": files["test_a.py"] + files["test_b.py"]}
        backend = "cuda" if cause == "device" else "cpu"
        repo.write(
            "ci.toml", f"[suites.s]\nfiles = ['test_b.py']\nbackend = '{backend}'\ndevices = 1"
        )
    repo.write(".gitignore", "__pycache__\n")
    for name, text in files.items():
        repo.write(name, text)
    _write_library(repo, 2 if cause == "base" else 1)
    repo.commit()
    repo.git("checkout", "-qb", "topic")
    culprit = chance.randrange(commits) if cause == "commit" else commits
    # One commit cannot be imported, but it is not next to the culprit, which would leave a doubt.
    broken = chance.choice(
        [n for n in range(commits + 3) if n not in (culprit - 1, culprit, commits - 1)]
    )
    for number in range(commits):
        value = 2 if number >= culprit or cause == "base" else 1
        _write_library(repo, value, f"# {number}" + "\n)" * (number == broken))
        commit = repo.commit()
        finding |= {"commit": commit} if number == culprit else {}
    command = ["run", "s"] if is_suite else ["pytest", "--jobs", "1"]
    if cause == "device":
        gpus.install(repo, count=3)
        finding["device"] = "cuda 1"
        command += ["--devices", "1,0,2", *(() if is_suite else ("--devices-per-worker", "1"))]
    elif cause == "order":
        finding["after"] = f"{'test_b.py' if is_suite else 'test_a.py'}::test_{spoiler}"
    return Planted(finding, command)


def _write_library(repo, value, more=""):
    repo.write("lib.py", f"state = []\ndef value():\n    return {value}\n{more}\n")
