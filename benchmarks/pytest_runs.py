"""Times one set of tests under pytest and under the toolkit, and compares their outcomes."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.harness import run

_OUTCOMES = ("failure", "error", "skipped")


class Runs:
    """Every green run must give the outcomes of the first."""

    def __init__(self, folder: Path, python: str, tests: list[str], report: Path) -> None:
        self.folder, self._python, self._report = folder, python, report
        self._arguments = ["-q", "-p", "no:cacheprovider", f"--junitxml={report}", *tests]
        self._outcomes: dict[str, list[str]] = {}

    def plain(self, *flags: str) -> Callable[[], float]:
        return lambda: self._timed(self._python, "-m", "pytest", *flags)

    def ours(self, *flags: str, status: int = 0) -> Callable[[], float]:
        own = ["--python", self._python, *flags, "--"]
        return lambda: self._timed("ci-toolkit", "pytest", *own, status=status)

    def compile_bytecode(self) -> None:
        run(self.folder, self._python, "-m", "pytest", "--collect-only", *self._arguments)

    def title(self) -> str:
        return f"{self.folder.name}, {len(self._outcomes)} tests"

    def _timed(self, *command: str, status: int = 0) -> float:
        seconds = run(self.folder, *command, *self._arguments, status=status).seconds
        if status:
            return seconds
        outcomes = {
            f"{case.get('classname')} {case.get('name')}": [
                part.tag for part in case if part.tag in _OUTCOMES
            ]
            for case in ElementTree.parse(self._report).iter("testcase")
        }
        self._outcomes = self._outcomes or outcomes
        if outcomes != self._outcomes:
            raise SystemExit(f"{command} gave other outcomes in {self.folder}")
        return seconds


def of_real_project(scratch: Path) -> Runs | None:
    if not (project := os.environ.get("BENCHMARK_PROJECT")):
        return None
    python, tests = os.environ.get("BENCHMARK_PYTHON"), os.environ.get("BENCHMARK_ARGUMENTS", "")
    return Runs(Path(project), python or sys.executable, tests.split(), scratch / "junit.xml")
