"""Replays the last commits of any git checkout with traced reuse, beside pytest-testmon.

BENCHMARK_CHECKOUT is the checkout, and BENCHMARK_PYTHON an interpreter from 3.12 on that has its
dependencies, pytest and pytest-testmon. Its tests must be in `tests`, or in BENCHMARK_TESTS.
"""

import ast
import json
import os
import random
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.harness import Rows

COMMITS, FAULTS = int(os.environ.get("BENCHMARK_COMMITS", "30")), 10
TESTS = os.environ.get("BENCHMARK_TESTS", "tests")
CONFIG = """
[reuse]
ignore = ["docs/**", "*.md", "*.rst", ".github/**", ".pre-commit-config.yaml"]
[suites.s]
files = ["{tests}"]
backend = "cpu"
launch = "pytest"
python = "{python}"
env.PYTHONPATH = "{path}"
continue_on_error = true
"""


def measure(scratch: Path) -> Rows:
    source, python = os.environ.get("BENCHMARK_CHECKOUT"), os.environ.get("BENCHMARK_PYTHON")
    if not (source and python):
        yield "a real history", "not measured: set BENCHMARK_CHECKOUT and BENCHMARK_PYTHON"
        return
    folder = scratch / "checkout"
    subprocess.run(["git", "clone", "-q", source, folder], check=True)
    (folder / "ci.toml").write_text(CONFIG.format(tests=TESTS, python=python, path=_path(folder)))
    (folder / ".git/info/exclude").write_text(".testmondata*\n__pycache__\n")
    first, *commits = _git(
        folder, "rev-list", "--first-parent", "--reverse", f"-{COMMITS + 1}", "HEAD"
    ).split()
    _git(folder, "checkout", "-q", first)
    _one_round(folder, python)
    rounds = {
        f"{len(commits)} commits": (_git(folder, "checkout", "-q", commit) for commit in commits),
        f"{FAULTS} faults, each in one function": _faults(folder),
    }
    for title, changes in rounds.items():
        total: Counter[str] = Counter()
        for _ in changes:
            total.update(_one_round(folder, python))
        yield f"{title}: failing files", f"{total['failing']}"
        for name, whole in (("ci-toolkit", "every file"), ("testmon", "pytest")):
            share, wall = (total[f"{name} {k}"] / total[f"{whole} {k}"] for k in ("work", "wall"))
            missed = total[f"{name} missed"]
            yield (
                name,
                f"{share:.2f} of the test time, {wall:.2f} of the wall time, missed {missed}",
            )


def _faults(folder: Path) -> Iterator[None]:
    """Few real commits break a test, so they alone would say little about misses."""
    chance = random.Random(1)
    files = [
        f
        for f in _git(folder, "ls-files", "*.py").split()
        if not f.startswith((TESTS, "examples", "docs"))
    ]
    places = [
        (folder / file, node.body[-1])
        for file in files
        for node in ast.walk(ast.parse((folder / file).read_bytes()))
        if isinstance(node, ast.FunctionDef) and _begins_its_line(node.body[-1], folder / file)
    ]
    for path, statement in chance.sample(places, FAULTS):
        lines = (before := path.read_text()).splitlines(keepends=True)
        lines.insert(statement.lineno - 1, f"{' ' * statement.col_offset}raise SystemError\n")
        path.write_text("".join(lines))
        yield
        path.write_text(before)


def _begins_its_line(statement: ast.stmt, path: Path) -> bool:
    """Otherwise a line put above it would be a syntax error, and not a fault in one function."""
    line = path.read_bytes().splitlines()[statement.lineno - 1]
    return not (line[: statement.col_offset].strip() or getattr(statement, "decorator_list", ()))


def _one_round(folder: Path, python: str) -> dict[str, float]:
    figures: dict[str, float] = {}
    truth, figures["every file wall"] = _ours(folder, "off")
    own, figures["ci-toolkit wall"] = _ours(folder, "traced")
    failing = {file for file, (_, status) in truth.items() if status == "failed"}
    reused = {file for file, (_, status) in own.items() if status == "reused"}
    figures["every file work"] = sum(seconds for seconds, _ in truth.values())
    figures["ci-toolkit work"] = sum(truth[file][0] for file in truth.keys() - reused)
    tests, figures["pytest wall"] = _pytest(folder, python, "-p", "no:pytest-testmon")
    chosen, figures["testmon wall"] = _pytest(folder, python, "--testmon-forceselect")
    figures["pytest work"] = sum(seconds for seconds, _ in tests.values())
    figures["testmon work"] = sum(tests[test][0] for test in tests.keys() & chosen.keys())
    red, seen = (
        {test[0] for test, (_, failed) in one.items() if failed} for one in (tests, chosen)
    )
    misses = {"ci-toolkit missed": len(failing & reused), "testmon missed": len(red - seen)}
    return figures | misses | {"failing": len(failing)}


def _ours(folder: Path, mode: str) -> tuple[dict[str, tuple[float, str]], float]:
    """The run that tells the truth has a store of its own, so that the other learns nothing."""
    out, passes = folder.parent / "out", folder.parent / f"passes-{mode}"
    command = ["ci-toolkit", "run", "s", "--reuse", mode, "--out", str(out)]
    (out / "results.json").unlink(missing_ok=True)
    wall = _timed(folder, command, CI_TOOLKIT_PASSES=str(passes))
    results = json.loads((out / "results.json").read_text())["results"]
    return {r["id"]: (r["duration_s"], r["status"]) for r in results}, wall


def _pytest(
    folder: Path, python: str, *flags: str
) -> tuple[dict[tuple[str, str], tuple[float, bool]], float]:
    report = folder.parent / "junit.xml"
    # pytest writes no report if a conftest.py fails, and the last one must not count in its place.
    report.write_text("<testsuites/>")
    command = [python, "-m", "pytest", TESTS, "-q", f"--junitxml={report}", *flags]
    wall = _timed(folder, command, PYTHONPATH=_path(folder))
    return {
        (case.get("classname", ""), case.get("name", "")): (
            float(case.get("time", 0)),
            any(child.tag in ("failure", "error") for child in case),
        )
        for case in ElementTree.parse(report).iter("testcase")
    }, wall


def _path(folder: Path) -> str:
    """Only the tests get it, since the project may be one that the toolkit itself imports."""
    return f"{folder}/src:{folder}"


def _timed(folder: Path, command: list[str], **variables: str) -> float:
    began = time.perf_counter()
    subprocess.run(command, cwd=folder, env=os.environ | variables, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def _git(folder: Path, *arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=folder, text=True)
