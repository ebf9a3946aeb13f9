"""Makes a repository with one planted cause of failure, from a seed."""

import random
import subprocess
import sys
from typing import NamedTuple

from tests.environments import BUILDERS, packages_of
from tests.harness import BIN
from tests.stand_ins import gpus

#: A commit is at fault in each of these, and a run in a copy would not show that.
HIDDEN = ("shallow", "ignored tool", "namespace package", "child's own env")
KINDS = ("flaky", "device", "order", "base", "commit", "renamed", "reverted", *HIDDEN)
TEST = "test_b.py::test_it"
#: Each run of the failing test leaves one letter, outside the checkout.
VICTIM = """import os, random, subprocess, sys
import lib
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


def plant(repo, seed, kind=None, commits=None, tests=None):
    chance = random.Random(seed)
    kind = kind or KINDS[seed % len(KINDS)]
    cause = "commit" if kind in KINDS[4:] else kind
    commits, tests = commits or chance.randint(2, 20), tests or chance.randint(3, 40)
    commits += 4 * (kind == "reverted")
    is_suite = chance.random() < 0.3 and kind not in ("renamed", *HIDDEN)
    finding = {"test": TEST, "cause": cause}
    repo.env["RUNS"] = str(repo.root.parent / f"runs-{seed}")
    child = "[sys.executable, '-Bc', 'import lib; exit(lib.value() - 1)']"
    condition = {
        "flaky": f"chance.random() > {chance.uniform(0.2, 0.5):.2f}",
        "device": "os.environ['CUDA_VISIBLE_DEVICES'] != '1'",
        "order": "not lib.state",
        "ignored tool": "not subprocess.call('build/tool', shell=True)",
        "child's own env": f"not subprocess.call({child}, env={{}})",
    }.get(kind, "lib.value() == 1")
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
    library = {"namespace package": "src/space/lib.py", "child's own env": "src/lib.py"}
    library = library.get(kind, "lib.py")
    for name, text in files.items():
        is_in_space = kind == "namespace package"
        repo.write(
            name, text.replace("import lib", "from space import lib") if is_in_space else text
        )
    former = _former_name(repo, chance) if kind == "renamed" else None
    repo.write(".gitignore", "__pycache__\nbuild\n*.egg-info\n.venv\n")
    repo.write("pyproject.toml", "[project]\nname = 'lib'\nversion = '1'\n")
    _write_library(repo, library, 2 if cause == "base" else 1)
    repo.commit()
    if kind in KINDS[:5] or chance.random() < 0.5:
        repo.git("checkout", "-qb", "topic")
    culprit = chance.randrange(commits) if cause == "commit" else commits
    earlier, moved = range(0), None
    if kind == "reverted":  # A search finds the earlier fault first, since it lasts longer.
        culprit = commits - 2
        earlier = range(chance.randrange(2), culprit - 1)
    elif former:
        moved = chance.randrange((culprit := min(culprit, commits - 2)) + 1, commits)
    # One commit cannot be imported, but it is not next to a change, which would leave a doubt.
    near = (culprit - 1, culprit, commits - 1, earlier.start - 1, earlier.start)
    broken = chance.choice([n for n in range(commits + 3) if n not in near])
    for number in range(commits):
        value = 2 if number >= culprit or number in earlier or cause == "base" else 1
        _write_library(repo, library, value, f"# {number}" + "\n)" * (number == broken))
        if number == moved:
            (repo / former).unlink()
            repo.write("test_b.py", files["test_b.py"])
        commit = repo.commit()
        finding |= {"commit": commit} if number == culprit else {}
    command = ["run", "s"] if is_suite else ["pytest", "--jobs", "1"]
    if kind in HIDDEN:
        finding = {"test": TEST, "cause": "unknown"}
        command += _hide(repo, kind)
    elif cause == "device":
        gpus.install(repo, count=3)
        finding["device"] = "cuda 1"
        command += ["--devices", "1,0,2", *(() if is_suite else ("--devices-per-worker", "1"))]
    elif cause == "order":
        finding["after"] = f"{'test_b.py' if is_suite else 'test_a.py'}::test_{spoiler}"
    return Planted(finding, command)


def install(repo, *flags):
    """Installs the project into a new .venv, and returns the flags that use that."""
    own = repo / ".venv"
    subprocess.run([BIN / "uv", "venv", "-q", "-p", sys.executable, own], check=True)
    (next(own.glob("lib/*/site-packages")) / "pytest.pth").write_text(str(packages_of("pytest9")))
    words = ["pip", "install", "-q", "-p", own, "--no-build-isolation", *flags, "."]
    repo.cli(*words, program=BIN / "uv", env={"PYTHONPATH": str(packages_of(BUILDERS))})
    repo.git("clean", "-fdq")
    return ["--python", ".venv/bin/python"]


def _former_name(repo, chance):
    """The test begins with another name, in another file, or both."""
    file, name = chance.choice(
        [("test_old.py", "it"), ("test_b.py", "old"), ("test_old.py", "old")]
    )
    text = (repo / "test_b.py").read_text()
    (repo / "test_b.py").unlink()
    repo.write(file, text.replace("test_it", f"test_{name}"))
    return file


def _hide(repo, kind):
    if kind == "shallow":
        whole = repo.root.rename(repo.root.with_name("whole"))
        subprocess.run(["git", "clone", "-q", "--depth=1", whole.as_uri(), repo.root], check=True)
    elif kind == "ignored tool":
        repo.write("build/tool", "#!/bin/sh\ngrep -q 'return 1' lib.py", executable=True)
    else:
        return install(repo, *["-e"] * (kind == "child's own env"))
    return []


def _write_library(repo, path, value, more=""):
    repo.write(path, f"state = []\ndef value():\n    return {value}\n{more}\n")
