"""Real JAX, torch, Triton and ccache on the CPU. Each edit is one that the cache's own key misses."""

import importlib.util
import os
import random
import re
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from ci_toolkit.inside.frameworks import inductor
from tests.environments import COMPILERS, OLD_COMPILERS, UNKNOWN_TRITON, packages_of
from tests.harness import need, wait_until

JAX = """
import jax, os, pytest
from code_under_test import FACTOR, SCOPE

def scaled(x):
    with jax.named_scope(SCOPE):
        return (x * FACTOR).sum()

@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("n", range(int(os.environ.get("SHAPES", 1))))
def test_it(n):
    compiled = jax.jit(scaled).lower(ones := jax.numpy.ones(n + 2)).compile()
    assert compiled(ones) == 2 * (n + 2) and "first_name" in compiled.as_text()
"""
JAX_CODE = "FACTOR = 2\nSCOPE = 'first_name'\n"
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
LOWERING = """
from torch._inductor import lowering
lowering.register_lowering(torch.ops.own.double)(lambda x: lowering.mul(x, 2.0))
"""
DECOMPOSITION = """
from torch._inductor import decomposition
decomposition.register_decomposition(torch.ops.own.double.default)(lambda x: x * 2.0)
"""
TORCH = """
import torch
from code_under_test import double

def test_it():
    x = torch.ones(8, requires_grad=True)
    total = torch.compile(lambda x: double(x).sum())(x)
    total.backward()
    print("GRAPHS", torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"])
    assert total == 16 and x.grad.tolist() == [2] * 8
"""
TRITON = """
import code_under_test, triton, triton.language as tl
from triton.backends.compiler import GPUTarget
triton.knobs.compilation.listener = lambda cache_hit, **_: cache_hit or print("MISS")

@triton.jit
def kernel(p):
    tl.static_print("FRONT END")
    tl.store(p, code_under_test.A)

def test_it():
    source = triton.compiler.ASTSource(kernel, {"p": "*i32"})
    assert "constant 41 " in triton.compile(source, target=GPUTarget("cuda", 80, 32)).asm["ttir"]
"""
TRITON_CODE = "import triton.language as tl\nA = tl.constexpr(41)"
#: Runs the test of `inner.py` in another Python. With -E, that ignores our PYTHONPATH.
IN_A_CHILD = """
import subprocess, sys
def test_it():
    flags = {flags}
    path = f"import sys; sys.path += {{sys.path}}; " * bool(flags)
    subprocess.run([sys.executable, *flags, "-c", f"{{path}}import inner; inner.test_it({arguments})"], check=True)
"""
each_release = pytest.mark.parametrize("release", [COMPILERS, OLD_COMPILERS])


@pytest.fixture
def project(repo, tmp_path, tmp_path_factory):
    # The tests of one worker share Inductor's precompiled header, which takes long to make.
    (temp := tmp_path_factory.getbasetemp() / "temp").mkdir(exist_ok=True)
    repo.env |= {"PYTHONPATH": str(packages_of(COMPILERS)), "JAX_PLATFORMS": "cpu"}
    repo.env |= {"TMPDIR": str(temp), "HOME": str(tmp_path / "home")}
    repo.write("pytest.ini", "[pytest]\npythonpath = .\naddopts = -rP")
    return repo


def run(repo, *flags, **options):
    repo.run("--jobs", 1, *flags, command="pytest", **options)
    return repo.output


def misses(repo, *flags, **options):
    run(repo, *flags, **options)
    return repo.report()["compile_cache"]["misses"]


def edit(repo, old, new):
    # The length changes too, or Python's own bytecode could hide the edit.
    repo.write(
        "code_under_test.py", (repo / "code_under_test.py").read_text().replace(old, f"{new} ")
    )


def move_on(repo):
    """Another commit in another folder, where every line has moved, with a copy of the cache."""
    for file in repo.root.glob("*.py"):
        file.write_text(f"# A new first line.\n{file.read_text()}")
    repo.write("unrelated.py", repr(repo.root))
    repo.commit()
    repo.root = repo.root.rename(f"{repo.root}-next")
    cache = repo.env["CI_TOOLKIT_CACHE"]
    repo.env["CI_TOOLKIT_CACHE"] = shutil.move(cache, f"{cache}-next", shutil.copyfile)


def place(repo, test, where):
    """The test runs in pytest's own process, or in a child of it."""
    if where == "here":
        return repo.write("test_a.py", test)
    repo.write("inner.py", test)
    given = {"flags": ["-E"] * (where == "unreached"), "arguments": "0" * (test is JAX)}
    return repo.write("test_a.py", IN_A_CHILD.format(**given))


def entries(repo, pattern="*"):
    return list(Path(repo.env["CI_TOOLKIT_CACHE"]).glob(f"2/*/{pattern}"))


def need_torch():
    need(importlib.util.find_spec("torch") and shutil.which("g++"), "torch")


@each_release
@pytest.mark.parametrize("where", ["here", "child"])
def test_jax_hits_at_the_next_commit_and_sees_a_value_and_a_name(project, release, where):
    project.env["PYTHONPATH"] = str(packages_of(release))
    place(project, JAX, where)
    project.write("code_under_test.py", JAX_CODE)
    assert misses(project)
    move_on(project)
    assert misses(project) == 0 and not project.report()["warnings"]
    assert re.search(r"had \d+ hits and 0 misses, with 0.0 s of compiling", project.output)
    for old, new in (("first_name'", "other_name'"), ("2", "3")):
        project.write("code_under_test.py", JAX_CODE)
        edit(project, old, new)
        assert misses(project, status=1) == 1


def test_jax_in_a_child_that_is_not_reached_has_no_cache_as_under_pytest(project):
    place(project, JAX, "unreached")
    project.write("code_under_test.py", JAX_CODE)
    run(project)
    edit(project, "first_name'", "other_name'")
    run(project, status=1)


@each_release
def test_tests_that_could_notice_jaxs_cache_pass_cold_and_warm_as_under_pytest(project, release):
    project.env["PYTHONPATH"] = str(packages_of(release))
    test = """
        import jax, logging, os, pytest
        from jax.experimental import serialize_executable
        from jax.experimental.compilation_cache import compilation_cache
        events = []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))

        def hits(n):
            events.clear()
            jax.jit(lambda x: x + n)(1)
            return sum(event.endswith("cache_hits") for event in events)

        def test_serialised():
            compiled = jax.jit(lambda x: jax.numpy.sin(x) * 2).lower(0.0).compile()
            assert serialize_executable.deserialize_and_load(*serialize_executable.serialize(compiled))(0.0) == 0

        def test_logged(caplog):
            with jax.log_compiles():
                hits(1)
            assert "Compiling" in caplog.text and "cache" not in caplog.text

        def test_dumped():
            jax.jit(lambda x: x - 7).lower(1).compile({"xla_dump_to": "dumps"})
            assert os.listdir("dumps")

        def test_own_folder(tmp_path):
            assert jax.config.jax_compilation_cache_dir is None
            jax.config.update("jax_compilation_cache_dir", str(tmp_path))
            if jax.__version_info__ < (0, 5):  # It reads its folder once.
                compilation_cache.reset_cache()
            assert hits(2) == 0 and not os.listdir(tmp_path)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
            assert [hits(2), hits(2)] == [0, 1] and os.listdir(tmp_path)
            jax.config.update("jax_compilation_cache_dir", None)
            compilation_cache.reset_cache()

        def test_switched_off():
            hits(3)
            jax.config.update("jax_enable_compilation_cache", False)
            assert hits(3) == 0
            jax.config.update("jax_enable_compilation_cache", True)

        def test_no_folder():
            jax.config.update("jax_compilation_cache_dir", None)
            assert hits(3) == 0
    """
    project.write("test_a.py", test)
    project.cli(program="pytest")
    for _ in range(2):
        shutil.rmtree(project / "dumps")
        run(project)
    assert project.report()["compile_cache"]["hits"] >= 3


@pytest.mark.parametrize("where", ["here", "unreached"])
def test_the_users_folder_for_jax_is_used_safely_and_never_trimmed(project, tmp_path, where):
    place(project, JAX, where)
    project.write("code_under_test.py", JAX_CODE)
    project.env |= {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "own"), "CI_TOOLKIT_CACHE_MB": "0"}
    if where == "unreached":
        project.env["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    run(project)
    assert list((tmp_path / "own").glob("*-cache")) and not entries(project)
    if where == "here":
        project.write("test_a.py", f"\n{JAX}")
        assert misses(project) == 0
        for path in (tmp_path / "own").iterdir():
            path.write_bytes(path.read_bytes()[:50])
        assert misses(project) and misses(project) == 0
    edit(project, "first_name'", "other_name'")
    run(project, status=1)


def test_a_jax_with_other_private_names_keeps_entries_for_this_checkout(project, tmp_path):
    changed = shutil.copytree(packages_of(COMPILERS) / "jax", tmp_path / "changed/jax")
    file = changed / "_src/cache_key.py"
    file.write_text(file.read_text().replace("_hash_computation", "_hash_program"))
    project.env["PYTHONPATH"] = f"{changed.parent}:{project.env['PYTHONPATH']}"
    listener = "jax.monitoring.register_event_listener(lambda event, **_: print(event))"
    project.write("test_a.py", f"{JAX}\n{listener}")
    project.write("code_under_test.py", JAX_CODE)
    assert (
        "cache_misses" in run(project) and "does not know the insides of jax 0." in project.output
    )
    assert "cache_misses" not in run(project)
    edit(project, "first_name'", "other_name'")
    run(project, status=1)


@each_release
@pytest.mark.parametrize("where", ["here", "child"])
def test_triton_hits_at_the_next_commit_and_sees_a_constant_of_another_module(
    project, release, where
):
    project.env["PYTHONPATH"] = str(packages_of(release))
    place(project, TRITON, where)
    project.write("code_under_test.py", TRITON_CODE)
    assert misses(project) == 1 and project.output.count("FRONT END") == 1
    move_on(project)
    assert misses(project) == 0 and "MISS" not in project.output
    assert not project.report()["warnings"]
    edit(project, "41", "42")
    assert misses(project, status=1) == 1


@pytest.mark.parametrize(
    ("release", "where", "said"),
    [
        (COMPILERS, "unreached", "could not reach has used triton"),
        (UNKNOWN_TRITON, "here", "does not know the insides of triton 3.4.0"),
    ],
)
def test_triton_that_is_not_patched_keeps_entries_for_this_checkout(project, release, where, said):
    project.env["PYTHONPATH"] = str(packages_of(release))
    place(project, TRITON, where)
    project.write("code_under_test.py", TRITON_CODE)
    assert "MISS" in run(project) and said in project.output
    assert "MISS" not in run(project)
    edit(project, "41", "42")
    run(project, status=1)


@pytest.mark.parametrize("where", ["here", "unreached"])
def test_the_users_folder_for_triton_is_used_safely(project, tmp_path, where):
    place(project, TRITON, where)
    project.write("code_under_test.py", TRITON_CODE)
    project.env |= {"TRITON_CACHE_DIR": str(tmp_path / "own"), "CI_TOOLKIT_CACHE_MB": "0"}
    assert "MISS" in run(project) and list((tmp_path / "own").glob("*/kernel.cubin"))
    project.write("unrelated.py", "")
    assert ("MISS" in run(project)) == (where == "unreached")
    edit(project, "41", "42")
    run(project, status=1)


def test_switched_off_triton_is_as_stale_as_under_pytest_until_a_pass_is_stored(project):
    project.write("test_a.py", TRITON)
    project.write("code_under_test.py", TRITON_CODE)
    run(project, "--no-compile-cache")
    edit(project, "41", "42")
    run(project, "--no-compile-cache")
    run(project, "--no-compile-cache", "--reuse", "exact", status=1)
    assert not entries(project)


def test_tritons_launchers_last_too(project):
    test = """
        from triton.runtime.build import compile_module_from_src
        SOURCE = (
            '#include <Python.h>\\nstatic PyModuleDef d = {PyModuleDef_HEAD_INIT, "m"};'
            'PyMODINIT_FUNC PyInit_m(void) { return PyModule_Create(&d); }'
        )
        def test_it(): compile_module_from_src(SOURCE, "m")
    """
    project.write("test_a.py", test)
    run(project)
    run(project, env={"CC": "false"})


@pytest.mark.xdist_group("inductor")
@pytest.mark.parametrize("release", ["own", "other"])
def test_inductor_hits_at_the_next_commit_and_sees_every_edit_behind_an_op(project, release):
    """OTHER_TORCH names an environment with another release of torch."""
    need_torch()
    if release == "other":
        need(prefix := os.environ.get("OTHER_TORCH"), "other release of torch")
        project.env |= {"CI_TOOLKIT_PYTHON": f"{prefix}/bin/python", "CONDA_PREFIX": prefix}
    del project.env["PYTHONPATH"]
    place(project, TORCH, "here")
    project.write("code_under_test.py", OP)
    assert misses(project) and "GRAPHS 0" in project.output
    move_on(project)
    for where in ("here", "child"):
        place(project, TORCH, where)
        assert misses(project) == 0 and "GRAPHS 2" in project.output
        assert not project.report()["warnings"]
    edit(project, "gradient * 2", "gradient * 3")
    run(project, status=1)
    for more in (LOWERING, DECOMPOSITION)[: 1 + (release == "own")]:
        project.write("code_under_test.py", OP + more)
        run(project)
        edit(project, "2.0", "3.0")
        run(project, status=1)


@pytest.mark.xdist_group("inductor")
def test_inductor_is_safe_in_the_users_folder_in_an_unreached_child_and_under_a_trace(
    project, tmp_path
):
    need_torch()
    del project.env["PYTHONPATH"]
    project.env |= {
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "own"),
        "TORCH_COMPILE_CACHE_KEY_TAG": "mine",
    }
    project.write("code_under_test.py", OP)
    place(project, TORCH, "here")
    run(project)
    project.write("unrelated.py", "")
    assert misses(project) == 0 and "GRAPHS 2" in project.output
    assert not (tmp_path / "own/aotautograd").exists()
    project.register("traced.py", TORCH)
    project.run("s", "--reuse", "traced")
    assert "BACKWARD" in project.log("traced.py")
    place(project, TORCH, "unreached")
    run(project)
    edit(project, "gradient * 2", "gradient * 3")
    run(project, status=1)


@pytest.mark.parametrize(
    ("line", "counts"),
    [
        ("hasattr(torch, '_inductor') and torch._inductor.cudagraph_mark_step_begin()", False),
        ("from torch._inductor import config", False),
        ("self._decomp = zlib.decompressobj()", False),
        ("from torch._inductor import config, lowering", True),
        ("import torch._inductor as insides", True),
        ("torch._inductor.scheduler.Scheduler.can_fuse = never", True),
        ("from torch._decomp import register_decomposition", True),
    ],
)
def test_which_mentions_of_inductor_keep_its_graphs_to_the_run(line, counts):
    assert bool(inductor._REACHES_IN.search(line.encode())) == counts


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
    (cell,) = repo.run("p", command="pipeline", env={"CI_MERGE_REQUEST_IID": "8"})
    assert "preprocessed_cache_hit\t1" in repo.log(cell)
    assert not [
        path
        for path in (repo / "../compiled/2/pr-8").rglob("*")
        if path.is_file() and path.stat().st_nlink > 1
    ]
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
    """Every third run is torch's, and every third Triton's. KILLS=30 makes that many."""
    need_torch()
    chance = random.Random(seed)
    kernels = TRITON.replace(
        "def test_it():", "@__import__('pytest').mark.parametrize('n', range(20))\ndef test_it(n):"
    )
    kernels = kernels.replace("80, 32))", "80, 32), options={'maxnreg': 32 + n})")
    test, code, most = [(JAX, JAX_CODE, 50), (kernels, TRITON_CODE, 12), (TORCH, OP, 2)][seed % 3]
    project.env["SHAPES"] = "40"
    project.write("code_under_test.py", code)
    project.write("test_a.py", test)
    process = project.start("pytest", "-n", 2, "--out", "out")
    count = chance.randint(1, most)
    wait_until(lambda: len(entries(project)) >= count, 120)
    time.sleep(chance.uniform(0, 1 if test is TORCH else 0.02))
    assert process.poll() is None
    kill(process, chance)
    run(project)
    assert not project.report()["warnings"]
    assert not list(Path(project.env["TMPDIR"]).glob("ci-compiled-*"))
