"""Real JAX, torch, Triton and ccache on the CPU. Each edit is one that the cache's own key misses."""

import importlib.util
import os
import random
import shutil
import signal
import time
from contextlib import suppress

import psutil
import pytest

from tests.environments import COMPILERS, packages_of
from tests.harness import need, wait_until

JAX = """
import jax, jax.monitoring, os, pytest
from code_under_test import FACTOR
jax.monitoring.register_event_listener(lambda event, **_: event.endswith("_misses") and print("MISS"))

@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("n", range(int(os.environ.get("SHAPES", 2))))
def test_it(n):
    assert jax.jit(lambda x: (x * FACTOR).sum())(jax.numpy.ones(n + 1)) == 2 * (n + 1)
"""
OP = """
import torch

@torch.library.custom_op("own::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2

@double.register_fake
def _(x):
    return torch.empty_like(x)

def backward(context, gradient):
    print("BACKWARD")
    return gradient * 2

double.register_autograd(backward)
"""
TORCH = """
import torch
from code_under_test import double

def test_it():
    x = torch.ones(8, requires_grad=True)
    torch.compile(lambda x: double(x).sum())(x).backward()
    assert x.grad.tolist() == [2] * 8
"""
TRITON = """
import code_under_test, triton, triton.language as tl
from triton.backends.compiler import GPUTarget
triton.knobs.compilation.listener = lambda cache_hit, **_: cache_hit or print("MISS")

@triton.jit
def kernel(p):
    tl.store(p, code_under_test.A)

def test_it():
    source = triton.compiler.ASTSource(kernel, {"p": "*i32"})
    assert "constant 41 " in triton.compile(source, target=GPUTarget("cuda", 80, 32)).asm["ttir"]
"""


@pytest.fixture
def project(repo, tmp_path):
    (tmp_path / "tmp").mkdir()
    repo.env |= {"PYTHONPATH": str(packages_of(COMPILERS)), "JAX_PLATFORMS": "cpu"}
    repo.env |= {"TMPDIR": str(tmp_path / "tmp"), "HOME": str(tmp_path / "home")}
    repo.write("pytest.ini", "[pytest]\npythonpath = .\naddopts = -rP")
    return repo


def run(repo, *flags, **options):
    repo.run("--jobs", 1, *flags, command="pytest", **options)
    return repo.output


def edit(repo, old, new):
    # The length changes too, or Python's own bytecode could hide the edit.
    repo.write(
        "code_under_test.py", (repo / "code_under_test.py").read_text().replace(old, f"{new} ")
    )


def entries(repo, pattern="*"):
    found = (repo.root.parent / "compiled").glob(f"1/*/*/**/{pattern}")
    return [path for path in found if path.is_file() and path.name[0] != "."]


def need_torch():
    need(importlib.util.find_spec("torch") and shutil.which("g++"), "torch")


def test_jax_hits_after_a_move_heals_and_sees_an_edit(project, tmp_path):
    project.write("test_a.py", JAX)
    project.write("code_under_test.py", "FACTOR = 2")
    assert "MISS" in run(project, "--compile-cache")
    project.env["CI_TOOLKIT_CACHE"] = shutil.copytree(
        tmp_path / "compiled", str(tmp_path / "moved"), copy_function=shutil.copyfile
    )
    output = run(project, "--compile-cache")
    assert "MISS" not in output and "this run added 0.0 MB" in output and "warning" not in output
    # The time and the size are kept, so only JAX can notice, and it must not warn.
    for path in (tmp_path / "moved").glob("1/main/jax-*/*-cache"):
        before = path.stat()
        path.write_bytes(b"x" * before.st_size)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "MISS" in run(project, "--compile-cache")
    assert "MISS" not in run(project, "--compile-cache")
    edit(project, "2", "3")
    run(project, "--compile-cache", status=1)


def test_triton_hits_on_one_checkout_and_sees_a_constant_of_another_module(project):
    project.write("test_a.py", TRITON)
    project.write("code_under_test.py", "import triton.language as tl\nA = tl.constexpr(41)")
    run(project)
    assert "MISS" in run(project, "--compile-cache")
    assert "MISS" not in run(project, "--compile-cache")
    edit(project, "41", "42")
    run(project)  # This is the stale pass that pytest gives too.
    run(project, "--compile-cache", status=1)
    run(project, "--reuse", "exact", status=1)
    own = {"TRITON_CACHE_DIR": f"{project.env['HOME']}/.triton/cache"}
    assert "TRITON_CACHE_DIR is set" in run(project, "--compile-cache", status=1, env=own)


def test_inductor_keeps_its_kernels_and_sees_a_custom_ops_backward(project):
    need_torch()
    project.write("test_a.py", TORCH)
    project.write("code_under_test.py", OP)
    assert "BACKWARD" in run(project, "--compile-cache")
    built = {
        path: path.stat().st_mtime_ns
        for end in ("so", "gch")
        for path in entries(project, f"*.{end}")
    }
    assert {path.suffix for path in built} == {".so", ".gch"}
    assert "BACKWARD" not in run(project, "--compile-cache")
    edit(project, "gradient * 2", "gradient * 3")
    run(project, "--compile-cache", status=1)
    assert built == {path: path.stat().st_mtime_ns for path in built}


def test_without_the_flag_inductor_is_as_warm_as_under_pytest_until_a_pass_is_stored(
    project, tmp_path
):
    need_torch()
    project.register("test_a.py", TORCH)
    project.write("code_under_test.py", OP)
    assert "BACKWARD" in run(project)
    (header,) = (tmp_path / "tmp").glob("torchinductor_*/precompiled_headers/*.gch")
    built = header.stat().st_mtime_ns
    assert "BACKWARD" not in run(project) and header.stat().st_mtime_ns == built
    # A hit would leave the backward out of the trace.
    project.run("s", "--reuse", "traced")
    assert "BACKWARD" in project.log("test_a.py")
    edit(project, "gradient * 2", "gradient * 3")
    project.run("s", "--reuse", "traced", status=1)
    run(project, "--reuse", "exact", status=1)


def test_ccache_serves_a_pipeline_and_sees_a_header_that_hides_another(repo):
    need(shutil.which("ccache") and shutil.which("cmake"), "ccache")
    steps = """
        [pipelines.p]
        examples = ["example"]
        modes = ["cpu"]
        compile_cache = true
        steps = [
            { kind = "cmake", command = "cmake -S {source} -B {build} && cmake --build {build}" },
            { kind = "run", command = "{build}/main && ccache --print-stats" },
        ]
    """
    repo.write("ci.toml", steps)
    lists = "cmake_minimum_required(VERSION 3.17)\nproject(p C)\ninclude_directories(near far)\n"
    repo.write("example/CMakeLists.txt", f"{lists}add_executable(main main.c)")
    repo.write("example/main.c", "#include <status.h>\nint main(void) { return STATUS; }\n")
    os.utime(repo.write("example/far/status.h", "#define STATUS 0\n"), (1, 1))
    for hits in (0, 1):
        (cell,) = repo.run("p", command="pipeline")
        assert f"preprocessed_cache_hit\t{hits}" in repo.log(cell)
    repo.write("example/near/status.h", "#define STATUS 1\n")
    repo.run("p", command="pipeline", status=1)


def kill(process, chance):
    """The toolkit alone, by either signal, or else every process of the run at once."""
    family = psutil.Process(process.pid).children(recursive=True)
    how = chance.choice(["all", "all", signal.SIGKILL, signal.SIGTERM])
    process.send_signal(signal.SIGKILL if how == "all" else how)
    for member in family if how == "all" else ():
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.communicate()
    psutil.wait_procs(family, timeout=1)


@pytest.mark.parametrize("seed", range(int(os.environ.get("KILLS", "2"))))
def test_a_run_that_is_killed_while_it_compiles_harms_no_later_run(project, seed):
    """Every third run is torch's. KILLS=30 makes that many."""
    need_torch()
    chance = random.Random(seed)
    project.env["SHAPES"] = "40"
    project.write("code_under_test.py", f"FACTOR = 2\n{OP * (seed % 3 == 2)}")
    project.write("test_a.py", TORCH if seed % 3 == 2 else JAX)
    process = project.start("pytest", "--compile-cache", "-n", 2, "--out", "out")
    count = chance.randint(1, 12 if seed % 3 == 2 else 60)
    wait_until(lambda: len(entries(project)) >= count, 120)
    time.sleep(chance.uniform(0, 1 if seed % 3 == 2 else 0.02))
    assert process.poll() is None
    kill(process, chance)
    assert "damaged" not in run(project, "--compile-cache")
    assert not entries(project, "*.tmp")
