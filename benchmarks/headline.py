"""A real project under pytest, both modes of pytest-xdist and the toolkit, cold and a second time.

BENCHMARK_PROJECT names the checkout, BENCHMARK_ARGUMENTS its tests, and BENCHMARK_PYTHON an
interpreter that can run them and has pytest-xdist.
"""

import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest.mock import patch

from benchmarks.harness import Rows, medians, ratios
from benchmarks.pytest_runs import of_real_project


def measure(scratch: Path) -> Rows:
    if not (runs := of_real_project(scratch)):
        yield "a real project", "not measured: set BENCHMARK_PROJECT"
        return
    contenders = {
        "pytest": runs.plain(),
        "xdist": runs.plain("-n", "auto"),
        "xdist loadfile": runs.plain("-n", "auto", "--dist", "loadfile"),
        "ci-toolkit": runs.ours("-n", "auto"),
    }
    runs.compile_bytecode()
    turns = {
        f"{name}, {title}": partial(_once, contender, scratch / "own", is_cold)
        for name, contender in contenders.items()
        for title, is_cold in (("cold", True), ("second run", False))
    }
    times = medians(turns)
    base = times["pytest, cold"]
    for title in ("cold", "second run"):
        row = {name: times[f"{name}, {title}"] for name in contenders}
        yield f"{runs.title()}, {title}, over pytest's {base:.0f} s", ratios(row, base, 2)


def _once(contender: Callable[[], float], folder: Path, is_cold: bool) -> float:
    """`folder` has all that outlasts a run, so that no contender is warmed by another."""
    if is_cold:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
    places = {"CI_TOOLKIT_CACHE": f"{folder}/cache", "CI_TOOLKIT_HISTORY": f"{folder}/history"}
    with patch.dict(os.environ, places, TMPDIR=str(folder)):
        return contender()
