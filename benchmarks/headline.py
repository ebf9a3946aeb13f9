"""A real project under pytest, both modes of pytest-xdist and the toolkit, cold and a second time.

BENCHMARK_PROJECT names the checkout, BENCHMARK_ARGUMENTS its tests, and BENCHMARK_PYTHON an
interpreter that can run them and has pytest-xdist.
"""

import os
from pathlib import Path
from unittest.mock import patch

from benchmarks.harness import Rows, ratios
from benchmarks.pytest_runs import of_real_project


def measure(scratch: Path) -> Rows:
    if not (runs := of_real_project(scratch)):
        yield "a real project", "not measured: set BENCHMARK_PROJECT"
        return
    contenders = {
        "pytest": runs.plain(),
        "xdist": runs.plain("-n", "auto"),
        "xdist loadfile": runs.plain("-n", "auto", "--dist", "loadfile"),
        "ci-toolkit": runs.ours("-n", "auto", "--compile-cache"),
    }
    runs.compile_bytecode()
    base = 0.0
    for title in ("cold", "second run"):
        times = {}
        for number, (name, contender) in enumerate(contenders.items()):
            # Each has caches of its own, so that none is warmed by another.
            (own := scratch / str(number)).mkdir(exist_ok=True)
            places = {"CI_TOOLKIT_CACHE": own / "cache", "CI_TOOLKIT_HISTORY": own / "history"}
            with patch.dict(os.environ, {k: str(v) for k, v in (places | {"TMPDIR": own}).items()}):
                times[name] = contender()
        base = base or times["pytest"]
        heading = f"{runs.title()}, {title}, over pytest's {base:.0f} s"
        yield heading, ratios(times, base, 2)
