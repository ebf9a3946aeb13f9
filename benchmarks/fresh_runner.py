"""Runs a project's commits as a fresh runner would: each in a new folder, and with a new home.

BENCHMARK_PROJECT names a clone, and BENCHMARK_ARGUMENTS its tests. BENCHMARK_PYTHON is an
interpreter from 3.12 on that has the project's dependencies, pytest-xdist and pytest-testmon.
"""

import json
import os
import shutil
import subprocess
import time
import tomllib
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import tomli_w

from benchmarks import faults
from benchmarks.harness import lasting_caches

COMMITS = int(os.environ.get("BENCHMARK_COMMITS", "30"))
UNSET = ("a real history", "not measured: set BENCHMARK_PROJECT and BENCHMARK_PYTHON")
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
    #: By file, how each test that ran has ended.
    tests: dict[str, dict[str, list[str]]]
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
        self._config, self.left_out = "", set[str]()
        self.check_out(first)
        subprocess.run(["ci-toolkit", "init"], cwd=self.folder, check=True, capture_output=True)
        proposed = tomllib.loads((self.folder / "ci.toml").read_text())
        self._config = tomli_w.dumps({"reuse": proposed["reuse"]})
        self.kept.mkdir()
        (scratch / "plugins").mkdir()
        (scratch / "plugins/seeding.py").write_text(_SEEDING)

    def leave_out(self, names: set[str]) -> None:
        self.left_out |= names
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
        seconds, status, cases = self._timed(["ci-toolkit", "pytest", *flags, *_NO_TESTMON], stores)
        tests = self._by_file(cases)
        results = json.loads((out / "results.json").read_text())["results"]
        reused = frozenset(r["id"] for r in results if r["status"] == "reused")
        red = {r["id"] for r in results if r["status"] not in ("passed", "reused", "skipped")}
        ran = {r["id"]: r["duration_s"] for r in results if r["id"] not in reused}
        notes = Counter(note for r in results for note in r["notes"][:1])
        reason = "".join(f"; {count} {note}" for note, count in notes.most_common(1))
        tests = {file: tests[file] for file in tests.keys() - reused}
        return Outcome(seconds, red or ({"."} if status else red), ran, tests, reused, reason)

    def plain(self, commit: str) -> Outcome:
        return self._peer(commit, None, {}, *_NO_TESTMON)

    def xdist(self, commit: str, fault: faults.Fault | None = None) -> Outcome:
        return self._peer(commit, fault, self._by_hand("xdist"), "-n", "auto", *_NO_TESTMON)

    def testmon(self, commit: str, fault: faults.Fault | None = None) -> Outcome:
        variables = self._by_hand("testmon") | {"TESTMON_DATAFILE": f"{self.kept}/testmon.db"}
        return self._peer(commit, fault, variables, "-n", "auto", "--testmon-forceselect")

    def _by_hand(self, name: str) -> dict[str, str]:
        return lasting_caches(self.kept / name) | {"OMP_NUM_THREADS": "1"}

    def _peer(
        self, commit: str, fault: faults.Fault | None, variables: dict[str, str], *flags: str
    ) -> Outcome:
        self.check_out(commit, fault)
        seconds, status, cases = self._timed([self._python, "-m", "pytest", *flags], variables)
        red = {
            _function_of(c, self.folder) for c in cases if {p.tag for p in c} & {"failure", "error"}
        }
        ran = {f"{c.get('classname')} {c.get('name')}": float(c.get("time", 0)) for c in cases}
        red = red or ({"."} if status not in (0, 5) else red)
        return Outcome(seconds, red, ran, self._by_file(cases))

    def _by_file(self, cases: list[ElementTree.Element]) -> dict[str, dict[str, list[str]]]:
        files: dict[str, dict[str, list[str]]] = {}
        for case in cases:
            own = files.setdefault(_function_of(case, self.folder).partition("::")[0], {})
            ending = {part.tag for part in case} & {"failure", "error", "skipped"}
            own[f"{case.get('classname')} {case.get('name')}"] = sorted(ending)
        return files

    def _timed(
        self, command: list[str], variables: dict[str, str]
    ) -> tuple[float, int, list[ElementTree.Element]]:
        runner = self.folder.parent
        env = os.environ | variables | {"HOME": f"{runner}/home", "TMPDIR": f"{runner}/tmp"}
        env |= {"PYTHONPATH": f"{runner.parent}/plugins", "PYTEST_PLUGINS": "seeding"}
        env["PYTHONHASHSEED"] = "0"  # xdist refuses workers that collect in different orders.
        # pytest writes no report if a conftest.py fails.
        (report := runner / "junit.xml").write_text("<testsuites/>")
        command = [*command, "-q", f"--junitxml={report}", *self._tests]
        began = time.perf_counter()
        with (runner.parent / f"{self._runs}.log").open("w") as log:
            status = subprocess.call(command, cwd=self.folder, env=env, stdout=log, stderr=log)
        seconds = time.perf_counter() - began
        return seconds, status, list(ElementTree.parse(report).iter("testcase"))


def _function_of(case: ElementTree.Element, folder: Path) -> str:
    name = case.get("name", "").partition("[")[0]
    steps = f"{case.get('classname')}.{name}".strip(".").split(".")
    for end in range(len(steps), 0, -1):
        if (folder / (file := f"{'/'.join(steps[:end])}.py")).exists():
            return "::".join([file, *steps[end:]])
    return "."


def of_real_history(scratch: Path) -> tuple[Runner, list[str]] | None:
    """The commits start with their base. Tests that fail at either end are left out."""
    project, python = os.environ.get("BENCHMARK_PROJECT"), os.environ.get("BENCHMARK_PYTHON")
    if not (project and python):
        return None
    listing = ["git", "rev-list", "--first-parent", "--reverse", f"-{COMMITS + 1}", "HEAD"]
    commits = subprocess.check_output(listing, cwd=project, text=True).split()
    runner = Runner(scratch, project, python, commits[0])
    runner.leave_out(runner.xdist(commits[-1]).failed | runner.xdist(commits[0]).failed)
    return runner, commits
