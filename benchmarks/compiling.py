"""Runs with a warm compile cache, on one worker, beside plain pytest with its defaults.

BENCHMARK_PROJECT names a checkout that uses JAX, and BENCHMARK_ARGUMENTS its tests.
BENCHMARK_PYTHON is an interpreter that can run them.
"""

import os
import sys
from pathlib import Path

from benchmarks.harness import Rows, medians, ratios, repository
from benchmarks.pytest_runs import Runs, of_real_project

TORCH = """import torch

def test_it():
    x = torch.ones(64, requires_grad=True)
    torch.compile(lambda x: (x.sin() * 2).sum())(x).backward()
    assert torch.allclose(x.grad, 2 * x.cos())
"""


def measure(scratch: Path) -> Rows:
    os.environ["CI_TOOLKIT_CACHE"] = str(scratch / "cache")
    for name in os.environ.get("BENCHMARK_PARTS", "real,torch").split(","):
        yield from {"real": _real, "torch": _torch}[name](scratch)


def _real(scratch: Path) -> Rows:
    if not (runs := of_real_project(scratch)):
        yield "a real project", "not measured: set BENCHMARK_PROJECT"
        return
    cold = runs.ours("--jobs", "1", "--compile-cache")()
    times = medians(
        {"pytest": runs.plain(), "second run": runs.ours("--jobs", "1", "--compile-cache")}
    )
    base = times.pop("pytest")
    title = f"{runs.title()}, over pytest's {base:.0f} s"
    yield title, ratios({"first run": cold} | times, base, 2)


def _torch(scratch: Path) -> Rows:
    folder, python, report = (
        repository(scratch / "torch", ""),
        sys.executable,
        scratch / "junit.xml",
    )
    (folder / "test_compile.py").write_text(TORCH)
    (folder / "test_nothing.py").write_text("def test_it(): pass")
    compiling, idle = (
        Runs(folder, python, [f"test_{n}.py"], report) for n in ("compile", "nothing")
    )
    contenders = {
        "pytest": compiling.plain(),
        "ours": compiling.ours("--jobs", "1"),
        "ours with the flag": compiling.ours("--jobs", "1", "--compile-cache"),
        "idle pytest": idle.plain(),
        "idle ours": idle.ours("--jobs", "1"),
    }
    medians(contenders, rounds=1)  # This fills the caches.
    times = medians(contenders, rounds=5)
    base, start = times.pop("pytest"), times.pop("idle ours") - times.pop("idle pytest")
    yield f"a cached torch.compile, over pytest's {base:.1f} s", ratios(times, base, 2)
    less = {name: seconds - start for name, seconds in times.items()}
    yield f"the same, less our fixed start of {start:.2f} s", ratios(less, base, 2)
