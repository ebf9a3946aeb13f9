"""Replays real commits, each in a new folder and on a fresh runner, with one worker.

The peers are pytest with its defaults, and pytest with lasting caches that are set by hand.
BENCHMARK_CLONES is a folder with clones of optax, kornia and Liger-Kernel. BENCHMARK_PYTHON is an
interpreter that has JAX, torch, Triton and what those three need.
"""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from benchmarks.harness import Rows, lasting_caches, medians, ratios, repository
from benchmarks.pytest_runs import Runs

COMMITS = int(os.environ.get("BENCHMARK_COMMITS", "10"))
_OWN_FILE = "test_workload.py"
_TORCH = """
import kornia, pytest, torch
FUNCTIONS = {
    "gray": kornia.color.rgb_to_grayscale,
    "hsv": kornia.color.rgb_to_hsv,
    "blur": lambda x: kornia.filters.gaussian_blur2d(x, (3, 3), (1.5, 1.5)),
    "sobel": kornia.filters.sobel,
}
@pytest.mark.parametrize("name", FUNCTIONS)
def test_it(name):
    image = torch.rand(2, 3, 16, 16, requires_grad=True)
    result = torch.compile(FUNCTIONS[name])(image)
    result.sum().backward()
    torch.testing.assert_close(result, FUNCTIONS[name](image))
"""
_TRITON = """
import importlib, pytest, triton
from triton.backends.compiler import GPUTarget
KERNELS = [
    "swiglu._swiglu_forward_kernel", "swiglu._swiglu_backward_kernel",
    "geglu._geglu_tanh_forward_kernel", "geglu._geglu_tanh_backward_kernel",
    "softmax._softmax_single_block_forward_kernel", "softmax._softmax_single_block_backward_kernel",
    "layer_norm._layer_norm_forward_kernel", "layer_norm._layer_norm_backward_kernel",
    "rms_norm._rms_norm_forward_kernel", "rms_norm._rms_norm_backward_kernel",
]
@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("block", [512, 1024, 2048, 4096, 8192])
@pytest.mark.parametrize("name", KERNELS)
def test_it(name, block, dtype):
    module, function = name.split(".")
    kernel = getattr(importlib.import_module(f"liger_kernel.ops.{module}"), function)
    signature, constants = {}, {}
    for one in kernel.params:
        if one.is_constexpr:
            usual = triton.language.float32 if "dtype" in one.name else 1
            sized = one.name in ("BLOCK_SIZE", "n_cols")
            signature[one.name], constants[one.name] = "constexpr", block if sized else usual
        elif one.name.endswith("_ptr") or one.name in ("a", "b", "c", "dc"):
            signature[one.name] = f"*{dtype}"
        else:
            is_size = "stride" in one.name or one.name.startswith(("n_", "rows"))
            signature[one.name] = "i32" if is_size else "fp32"
    source = triton.compiler.ASTSource(kernel, signature, constants)
    assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
"""


class Workload(NamedTuple):
    clone: str
    #: The part of the repository that is needed, and where its package is found.
    folder: str
    python_path: str
    tests: list[str]
    own_file: str
    #: A glob for what a compile leaves in a cache that is set by hand.
    product: str


_OPTAX = [
    f"optax/_src/{name}_test.py"
    for name in ("base", "factorized", "linear_algebra", "numerics", "transform")
]
_WORKLOADS = {
    "jax": Workload("optax", "optax", ".", _OPTAX, "", "*-cache"),
    "torch": Workload("kornia", "kornia", ".", [_OWN_FILE], _TORCH, "*.so"),
    "triton": Workload("Liger-Kernel", "src", "src", [_OWN_FILE], _TRITON, "*.cubin"),
}


def measure(scratch: Path) -> Rows:
    python, clones = os.environ.get("BENCHMARK_PYTHON"), os.environ.get("BENCHMARK_CLONES")
    for name in os.environ.get("BENCHMARK_PARTS", "idle,jax,torch,triton").split(","):
        if name == "idle":
            yield from _idle(scratch / name)
        elif clones:
            yield from _replay(scratch / name, Path(clones), python or sys.executable, name)
        else:
            yield name, "not measured: set BENCHMARK_CLONES"


def _idle(scratch: Path) -> Rows:
    """The cache is large, and another project has filled it."""
    folder, entries = repository(scratch / "project", ""), scratch / "cache/2/main"
    (folder / "test_nothing.py").write_text("def test_it(): pass")
    entries.mkdir(parents=True)
    for number in range(50_000):
        (entries / f"jax-{number}").touch()
    runs = Runs(folder, sys.executable, [], scratch / "junit.xml")
    contenders = {"on": runs.ours("-n", "0"), "off": runs.ours("-n", "0", "--no-compile-cache")}
    with patch.dict(os.environ, CI_TOOLKIT_CACHE=str(scratch / "cache")):
        times = medians(contenders, rounds=21)
    yield f"one test that compiles nothing, over {times['off']:.2f} s", ratios(times, times["off"])


def _replay(scratch: Path, clones: Path, python: str, name: str) -> Rows:
    work, by_hand = _WORKLOADS[name], scratch / "by-hand"
    git = ["git", "-C", str(clones / work.clone)]
    listing = ["rev-list", "--first-parent", "--reverse", f"-{COMMITS}", "HEAD", "--", work.folder]
    variables = {
        "pytest": {},
        "by hand": lasting_caches(by_hand),
        "ci-toolkit": {"CI_TOOLKIT_CACHE": f"{scratch}/ours"},
    }
    rounds: list[tuple[dict[str, float], dict[str, int]]] = []
    for commit in subprocess.check_output([*git, *listing], text=True).split():
        archive = subprocess.check_output([*git, "archive", commit, work.folder])
        folder, out, times = scratch / commit, scratch / "out", {}
        runs = Runs(folder / "checkout", python, work.tests, scratch / "junit.xml")
        before = len(list(by_hand.rglob(work.product)))
        for contender, own in variables.items():
            checkout = repository(folder / "checkout", "")
            subprocess.run(["tar", "-x"], input=archive, cwd=checkout, check=True)
            (checkout / _OWN_FILE).write_text(work.own_file)
            fresh = {"HOME": f"{folder}/home", "TMPDIR": f"{folder}/tmp"}
            (folder / "tmp").mkdir()
            is_ours = contender == "ci-toolkit"
            with patch.dict(os.environ, own | fresh, PYTHONPATH=work.python_path):
                times[contender] = (
                    runs.ours("-n", "0", f"--out={out}") if is_ours else runs.plain()
                )()
            shutil.rmtree(folder)
        ours = json.loads((out / "results.json").read_text())["compile_cache"]["misses"]
        theirs = len(list(by_hand.rglob(work.product))) - before
        rounds.append((times, {"by hand": theirs, "ci-toolkit": ours}))
    for title, some in (
        ("the first commit", rounds[:1]),
        (f"the next {len(rounds) - 1}", rounds[1:]),
    ):
        total = {one: sum(times[one] for times, _ in some) for one in variables}
        compiled = sum((Counter(counts) for _, counts in some), Counter[str]())
        base = total.pop("pytest")
        counts = ", ".join(f"{one} {compiled[one]}" for one in total)
        yield (
            f"{work.clone}, {title}, over pytest's {base:.0f} s",
            f"{ratios(total, base, 2)}; compiled: {counts}",
        )
