"""Replays a project's last commits with traced reuse, and then plants faults in the last one.

Every run has a new folder and a new home, as on a fresh runner. The peers are `xdist -n auto` with
lasting caches, which is also the oracle, and pytest-testmon with the same flag and caches.
BENCHMARK_PROJECT names a clone, and BENCHMARK_ARGUMENTS its tests. BENCHMARK_PYTHON is an
interpreter from 3.12 on that has the project's dependencies, pytest-xdist and pytest-testmon.
"""

import json
import os
import shutil
import statistics
import subprocess
import time
import tomllib
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import tomli_w

from benchmarks import faults
from benchmarks.harness import Rows, lasting_caches, ratios

COMMITS, PEERS_EVERY = int(os.environ.get("BENCHMARK_COMMITS", "30")), 3
_NO_TESTMON = ("-p", "no:pytest-testmon")
#: A test that fails by chance would look like a miss.
_SEEDING = """
import random, sys
def pytest_runtest_setup():
    random.seed(0)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed(0)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(0)
"""


class Outcome(NamedTuple):
    seconds: float
    #: The test functions or files that failed. It has "." if pytest did not get as far as those.
    failed: set[str]
    #: The time of each file that ran, or for a peer of each test.
    ran: dict[str, float]
    #: The files that we reused, and our commonest reason for running one.
    reused: frozenset[str] = frozenset()
    reason: str = ""

    @property
    def red(self) -> set[str]:
        return {name.partition("::")[0] for name in self.failed}


class Runner:
    """What a contender carries from one run to the next is in `kept`."""

    def __init__(self, scratch: Path, project: str, python: str, first: str) -> None:
        self.folder, self.kept = scratch / "runner/checkout", scratch / "kept"
        self._project, self._python, self._runs = project, python, 0
        self._tests = os.environ.get("BENCHMARK_ARGUMENTS", "").split()
        self.paths = tuple(word for word in self._tests if not word.startswith("-"))
        self._config = ""
        self.check_out(first)
        subprocess.run(["ci-toolkit", "init"], cwd=self.folder, check=True, capture_output=True)
        proposed = tomllib.loads((self.folder / "ci.toml").read_text())
        self._config = tomli_w.dumps({"reuse": proposed["reuse"]})
        self.kept.mkdir()
        (scratch / "plugins").mkdir()
        (scratch / "plugins/seeding.py").write_text(_SEEDING)

    def leave_out(self, names: set[str]) -> None:
        self._tests += (f"--{'deselect' if '::' in n else 'ignore'}={n}" for n in sorted(names))

    def check_out(self, commit: str, fault: faults.Fault | None = None) -> None:
        runner, self._runs = self.folder.parent, self._runs + 1
        shutil.rmtree(runner, ignore_errors=True)
        (runner / "tmp").mkdir(parents=True)
        self.folder = runner / f"checkout-{self._runs}"
        subprocess.run(["git", "clone", "-qns", self._project, self.folder], check=True)
        subprocess.run(["git", "checkout", "-q", commit], cwd=self.folder, check=True)
        if self._config:
            (self.folder / "ci.toml").write_text(self._config)
        if fault:
            fault.plant(self.folder)

    def ours(self, commit: str, fault: faults.Fault | None = None, mode: str = "traced") -> Outcome:
        self.check_out(commit, fault)
        out = self.folder.parent / "out"
        flags = ["--python", self._python, "-n", "auto", "--reuse", mode, f"--out={out}", "--"]
        stores = {
            "CI_TOOLKIT_PASSES": f"{self.kept}/passes",
            "CI_TOOLKIT_CACHE": f"{self.kept}/compiled",
        }
        seconds, status = self._timed(["ci-toolkit", "pytest", *flags, *_NO_TESTMON], stores)
        results = json.loads((out / "results.json").read_text())["results"]
        reused = frozenset(r["id"] for r in results if r["status"] == "reused")
        red = {r["id"] for r in results if r["status"] not in ("passed", "reused", "skipped")}
        ran = {r["id"]: r["duration_s"] for r in results if r["id"] not in reused}
        notes = Counter(note for r in results for note in r["notes"][:1])
        reason = "".join(f"; {count} {note}" for note, count in notes.most_common(1))
        return Outcome(seconds, red or ({"."} if status else red), ran, reused, reason)

    def xdist(self, commit: str, fault: faults.Fault | None = None) -> Outcome:
        return self._peer(commit, fault, "xdist", *_NO_TESTMON)

    def testmon(self, commit: str, fault: faults.Fault | None = None) -> Outcome:
        return self._peer(commit, fault, "testmon", "--testmon-forceselect")

    def _peer(self, commit: str, fault: faults.Fault | None, name: str, *flags: str) -> Outcome:
        self.check_out(commit, fault)
        # pytest writes no report if a conftest.py fails.
        (report := self.folder.parent / "junit.xml").write_text("<testsuites/>")
        own = ["-n", "auto", f"--junitxml={report}", *flags]
        stores = lasting_caches(self.kept / name) | {"TESTMON_DATAFILE": f"{self.kept}/testmon.db"}
        command = [self._python, "-m", "pytest", *own]
        seconds, status = self._timed(command, stores | {"OMP_NUM_THREADS": "1"})
        cases = list(ElementTree.parse(report).iter("testcase"))
        red = {
            _function_of(c, self.folder) for c in cases if {p.tag for p in c} & {"failure", "error"}
        }
        ran = {f"{c.get('classname')} {c.get('name')}": float(c.get("time", 0)) for c in cases}
        return Outcome(seconds, red or ({"."} if status not in (0, 5) else red), ran)

    def _timed(self, command: list[str], variables: dict[str, str]) -> tuple[float, int]:
        runner = self.folder.parent
        env = os.environ | variables | {"HOME": f"{runner}/home", "TMPDIR": f"{runner}/tmp"}
        env |= {"PYTHONPATH": f"{runner.parent}/plugins", "PYTEST_PLUGINS": "seeding"}
        began = time.perf_counter()
        with (runner.parent / f"{self._runs}.log").open("w") as log:
            status = subprocess.call(
                [*command, "-q", *self._tests], cwd=self.folder, env=env, stdout=log, stderr=log
            )
        return time.perf_counter() - began, status


def _function_of(case: ElementTree.Element, folder: Path) -> str:
    name = case.get("name", "").partition("[")[0]
    steps = f"{case.get('classname')}.{name}".strip(".").split(".")
    for end in range(len(steps), 0, -1):
        if (folder / (file := f"{'/'.join(steps[:end])}.py")).exists():
            return "::".join([file, *steps[end:]])
    return "."


def measure(scratch: Path) -> Rows:
    project, python = os.environ.get("BENCHMARK_PROJECT"), os.environ.get("BENCHMARK_PYTHON")
    if not (project and python):
        yield "a real history", "not measured: set BENCHMARK_PROJECT and BENCHMARK_PYTHON"
        return
    listing = ["git", "rev-list", "--first-parent", "--reverse", f"-{COMMITS + 1}", "HEAD"]
    commits = subprocess.check_output(listing, cwd=project, text=True).split()
    runner = Runner(scratch, project, python, commits[0])
    broken = runner.xdist(commits[-1]).failed | runner.xdist(commits[0]).failed
    runner.leave_out(broken)
    yield "left out, since they fail at the first or the last commit", f"{len(broken)} functions"
    for name in os.environ.get("BENCHMARK_PARTS", "commits,faults").split(","):
        yield from {"commits": _commits, "faults": _faults}[name](runner, commits)


def _commits(runner: Runner, commits: list[str]) -> Rows:
    """A share of the test time goes by each file's or test's latest time."""
    plain, full = runner.ours(commits[0], mode="off"), runner.ours(commits[0])
    yield (
        f"tracing and storing {len(full.ran)} files, over {plain.seconds:.0f} s",
        f"{full.seconds / plain.seconds:.2f}",
    )
    latest, shares, theirs = dict(full.ran), [], []
    walls, misses = Counter[str](), Counter[str]()
    for number, commit in enumerate(commits[1:], 1):
        own = runner.ours(commit)
        latest |= own.ran
        spent = sum(own.ran.values())
        shares.append(spent / (spent + sum(latest[file] for file in own.reused)))
        line = f"{shares[-1]:.2f} of the test time in {own.seconds:.0f} s, {len(own.red)} red"
        if number % PEERS_EVERY == 0:
            runner.testmon(commits[number - 1])  # Like us, it may know the commit before.
            truth, testmon = runner.xdist(commit), runner.testmon(commit)
            theirs.append(sum(truth.ran.get(t, 0) for t in testmon.ran) / sum(truth.ran.values()))
            walls.update(xdist=truth.seconds, testmon=testmon.seconds, ours=own.seconds)
            misses.update(_misses(truth, own, testmon))
            line += f"; xdist {truth.seconds:.0f} s, testmon {testmon.seconds:.0f} s"
            line += _disputed(truth, own)
        walls.update({"ours, at all commits": own.seconds / PEERS_EVERY})
        yield commit[:8], line + own.reason
    mean, median = statistics.mean(shares), statistics.median(shares)
    yield (
        "test time",
        f"mean {mean:.2f}, median {median:.2f}; testmon {statistics.mean(theirs):.2f}",
    )
    base = walls.pop("xdist")
    yield f"wall time, over xdist's {base / len(theirs):.0f} s", ratios(walls, base, 2)
    yield "red files", ", ".join(f"{name} {count}" for name, count in misses.items())


def _faults(runner: Runner, commits: list[str]) -> Rows:
    """Each fault meets the stores as the last commit has left them."""
    runner.ours(last := commits[-1])
    runner.testmon(last)
    chosen, clean, total = (
        faults.choose(runner.folder, runner.paths),
        runner.kept.with_name("clean"),
        Counter[str](),
    )
    shutil.copytree(runner.kept, clean)
    for fault in chosen:
        truth, own, testmon = (
            run(last, fault) for run in (runner.xdist, runner.ours, runner.testmon)
        )
        total.update(misses := _misses(truth, own, testmon))
        yield (
            f"{fault.kind}, near {fault.name} in {fault.path}",
            f"{misses}; we ran {len(own.ran)} files{_disputed(truth, own)}{own.reason}",
        )
        shutil.rmtree(runner.kept)
        shutil.copytree(clean, runner.kept)
    yield f"{len(chosen)} faults: red files", ", ".join(f"{k} {n}" for k, n in total.items())


def _misses(truth: Outcome, own: Outcome, testmon: Outcome) -> dict[str, int]:
    """A miss is a file that is red in the full run, and green in the other."""

    def missed(other: Outcome) -> int:
        if "." in truth.red | other.red:
            return 0 if other.red else len(truth.red)
        return len(truth.red - other.red)

    return {"in all": len(truth.red), "we missed": missed(own), "testmon missed": missed(testmon)}


def _disputed(truth: Outcome, own: Outcome) -> str:
    """Names the first few files that are red in only one of the two runs."""
    only = (f"only for {'us' if f in own.red else 'xdist'}: {f}" for f in truth.red ^ own.red)
    lines = (one + " (reused)" * (one.split()[-1] in own.reused) for one in sorted(only)[-4:])
    return "".join(f"; red {line}" for line in lines)
