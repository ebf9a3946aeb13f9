"""A run that holds an accelerator is green only if that can have run its tests."""

import re
import sys
from xml.etree import ElementTree

import pytest

from tests.environments import COMPILERS, packages_of
from tests.harness import MAIN
from tests.stand_ins import gpus
from tests.workers.driving import spread

CONFIG = """
[defaults]
files = ["test_*.py"]
devices = 1
continue_on_error = true
[suites.s]
[lanes.unit]
devices = 1
[lanes.xdist]
devices = 1
args = ["-p", "xdist", "-n", "2"]
"""
KINDS = {
    "pytest": ["pytest"],
    "shared": ["pytest", "-n", "2"],
    "lane": ["lane", "unit"],
    "xdist": ["lane", "xdist"],
    "suite": ["run", "s"],
    "warm": ["run", "s", "--preload", "torch"],
}
GUARDED = "import pytest, torch\n@pytest.mark.skipif(not torch.cuda.is_available(), reason='no GPU')\ndef test_gpu(): torch.empty(10)\ndef test_cpu(): pass\n"
LOADER = "import torch\ndef test_loader(): pass\n"
COMPUTES = "import jax\ndef test_it(): jax.devices()[0]\n"
IN_A_CHILD = "import subprocess, sys\ndef test_it(): subprocess.run([sys.executable, '-c', 'import gpus, time; held = gpus.allocate(900); time.sleep(2)'], check=True)\n"
BLIND, FELL_BACK, IDLE = "cannot see it", "computed on the CPU", "no test used it"


@pytest.fixture
def host(repo):
    gpus.install(repo, count=1)
    repo.write("ci.toml", CONFIG)
    return repo


def said(repo, *arguments, cpu_builds="", status=0, **env):
    env["STAND_IN_CPU_BUILDS"] = cpu_builds
    repo.output = repo.cli(*arguments, "--out", "out", status=status, env=env)
    return [text for text in (BLIND, FELL_BACK, IDLE) if text in repo.output]


@pytest.mark.parametrize("kind", KINDS)
def test_a_cpu_build_on_a_gpu_host_is_red_in_every_kind_of_work(host, kind):
    host.write("test_a.py", GUARDED)
    assert said(host, *KINDS[kind], cpu_builds="torch", status=3) == [BLIND]
    assert "torch 2.11.0+cpu (built for the CPU)" in host.output and "--devices none" in host.output
    assert (host.report()["passed"], host.report()["cause"]) == (False, "no_device")
    assert ElementTree.parse(host / "out/junit.xml").getroot().get("errors") == "1"
    assert said(host, *KINDS[kind]) == [] and host.report()["accelerators"][0]["used"]


ROWS = {
    "jax_with_a_loader": ([COMPUTES, LOADER], "torch", {}, [], 0, []),
    "torch_beside_a_cpu_jax": ([COMPUTES, GUARDED], "jax", {}, [], 0, []),
    "readings": ([IN_A_CHILD, LOADER], "torch", {}, [], 0, []),
    "no_framework": (["def test_it(): pass"], "torch", {}, [], 0, []),
    "a_stub": (["import sys, unittest.mock\nsys.modules['torch'] = unittest.mock.MagicMock()\ndef test_it(): pass"], "", {}, [], 0, []),
    "hidden_by_the_tests": (["import os\nos.environ['CUDA_VISIBLE_DEVICES'] = ''\n" + GUARDED], "", {}, [], 0, []),
    "jax_meant_for_the_cpu": ([COMPUTES], "", {"JAX_PLATFORMS": "cpu"}, [], 0, []),
    "that_excuses_only_jax": ([COMPUTES + GUARDED], "torch", {"JAX_PLATFORMS": "cpu"}, [], 3, [BLIND]),
    "jax_only_imported": (["import jax\ndef test_it(): pass"], "jax", {}, [], 3, [BLIND]),
    "jax_fell_back": ([COMPUTES], "jax", {}, [], 3, [FELL_BACK]),
    "although_torch_sees_it": ([COMPUTES, LOADER], "jax", {}, [], 3, [FELL_BACK]),
    "torch_idle": ([LOADER], "", {}, [], 0, [IDLE]),
    "jax_idle": (["import atexit, jax, time\natexit.register(time.sleep, 0.6)\n" + LOADER], "torch", {}, [], 0, [IDLE]),
    "narrowed": ([GUARDED], "torch", {}, ["-k", "test"], 0, [BLIND]),
    "one_file": ([LOADER, COMPUTES], "torch", {}, ["test_0.py"], 0, [BLIND]),
    "left_by_os_exit": (["import os\n" + LOADER + MAIN + "test_loader(); os._exit(0)"], "torch", {}, [], 3, [BLIND]),
}  # fmt: skip


@pytest.mark.parametrize("kind", ["pytest", "suite"])
@pytest.mark.parametrize("row", ROWS)
def test_the_first_row_that_fits_decides(host, row, kind):
    sources, cpu_builds, env, flags, status, lines = ROWS[row]
    for number, source in enumerate(sources):
        host.write(f"test_{number}.py", source)
    assert said(host, *KINDS[kind], *flags, cpu_builds=cpu_builds, status=status, **env) == lines


def test_whoever_asks_for_the_cpu_gets_it_and_so_does_an_id_that_nothing_discovered(repo):
    tools = dict(repo.env)
    gpus.install(repo, count=1)
    repo.write("ci.toml", CONFIG)
    repo.write("test_a.py", GUARDED)
    assert said(repo, "pytest", "--devices", "none", cpu_builds="torch") == []
    assert said(repo, "pytest", cpu_builds="torch", CUDA_VISIBLE_DEVICES="") == []
    assert said(repo, "run", "s", "--allow-cpu", cpu_builds="torch") == []
    repo.tool("nvidia-smi", "#!/bin/sh\n")
    (repo / "../tools/nvidia-smi").unlink()
    assert said(repo, "pytest", "--devices", "0", cpu_builds="torch", PATH=tools["PATH"]) == []


@pytest.mark.parametrize("kind", ["pytest", "lane", "suite"])
def test_parts_warn_and_merge_judges_them_together(host, kind):
    host.write("test_a.py", LOADER)
    host.write("test_b.py", COMPUTES)
    for cpu_builds, status in [("torch", 0), ("torch jax", 3)]:
        env = {"STAND_IN_CPU_BUILDS": cpu_builds}
        words = ([*KINDS[kind], "--part", f"{n}/2", "--out", f"parts/{n}"] for n in (1, 2))
        assert BLIND in "".join(host.cli(*command, env=env) for command in words)
        assert said(host, "merge", "parts", status=status) == ([FELL_BACK] if status else [])


@pytest.mark.parametrize("kind", ["pytest", "suite"])
def test_neither_reuse_nor_failed_turns_such_a_run_green(host, kind):
    host.write("test_a.py", GUARDED)
    host.write(".gitignore", "out\n")
    host.commit()
    for flags in (
        ["--reuse", "exact"],
        ["--reuse", "exact"],
        ["--failed"],
        ["--failed-from", "out"],
    ):
        assert said(host, *KINDS[kind], *flags, cpu_builds="torch", status=3) == [BLIND]
    assert said(host, *KINDS[kind], "--failed") == [] and "2 passed" in host.output
    said(host, *KINDS[kind], "--failed")
    assert "2 passed" not in host.output


def test_the_real_cpu_builds_of_torch_and_jax(host):
    env = {"PYTHONPATH": str(packages_of(COMPILERS))}
    host.write("test_a.py", GUARDED)
    assert said(host, "pytest", status=3, **env) == [BLIND]
    assert re.search(r"torch 2\.\S+ \(built for (the CPU|CUDA)", host.output)
    host.write("test_a.py", COMPUTES)
    assert said(host, "pytest", JAX_PLATFORMS="cpu", **env) == []
    host.write("test_a.py", "import jax\njax.config.update('jax_platforms', 'cpu')\n" + COMPUTES)
    assert said(host, "pytest", **env) == []
    # With no platform named, JAX would look for a TPU. This leaves it only the CPU to find.
    only_cpu = "from jax._src import xla_bridge\nxla_bridge._backend_factories.pop('tpu')\n"
    host.write("test_a.py", only_cpu + COMPUTES)
    assert said(host, "pytest", status=3, **env) == [FELL_BACK]
    assert "with no device plugin" in host.output


SKIPS = "import pytest\ndef test_it(): pytest.skip('no flash_attn')\n"


@pytest.mark.parametrize("kind", ["pytest", "lane", "suite"])
def test_a_whole_run_on_an_accelerator_must_run_a_test(host, kind):
    for name in "ab":
        host.write(f"test_{name}.py", SKIPS)
    said(host, *KINDS[kind], status=1)
    assert host.report()["cause"] == "skipped_itself" and "fail_on_unrun = false" in host.output
    on_cpu = ["--devices", "none", *(["--allow-cpu"] if kind != "pytest" else [])]
    for flags in (["--no-fail-on-unrun"], ["-k", "test"], on_cpu):
        assert "no test ran" in host.cli(*KINDS[kind], *flags)
    for source, status in [(SKIPS, 1), ("def test_it(): pass", 0)]:
        host.write("test_b.py", source)
        for n in (1, 2):
            host.cli(*KINDS[kind], "--part", f"{n}/2", "--out", f"parts/{n}")
        host.cli("merge", "parts", status=status)


def test_an_expected_failure_has_run(host):
    host.write("test_a.py", "import pytest\n@pytest.mark.xfail\ndef test_it(): assert 0")
    said(host, "pytest")
    host.write("test_a.py", "import pytest\n@pytest.mark.xfail(run=False)\ndef test_it(): pass")
    said(host, "pytest", status=1)


def test_a_unittest_case_can_still_be_pickled(host):
    test = "class T(unittest.TestCase):\n    def test_it(self): pickle.dumps(self._cleanups)"
    host.write("test_a.py", f"import pickle, torch, unittest\n{test}{MAIN}unittest.main()")
    host.run("s")


LAUNCH = "torch.cuda.launch_faulty_kernel"
CUBLAS = "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`"
FAULTS = f"""
import os, pytest, torch
from unittest import mock
@pytest.fixture
def late():
    yield
    {LAUNCH}()
def test_not_awaited(): {LAUNCH}()
def test_1(): torch.empty(1)
def test_from_cublas(): {LAUNCH}({CUBLAS!r}); torch.empty(1)
def test_2(): torch.empty(1)
def test_then_skips(): {LAUNCH}(); pytest.skip()
def test_3(): torch.empty(1)
@pytest.mark.xfail
def test_expected(): {LAUNCH}({CUBLAS!r}); torch.empty(1)
def test_4(): torch.empty(1)
@pytest.mark.xfail(raises=ValueError)
def test_expects_another(): {LAUNCH}(); raise ValueError
def test_in_its_teardown(late): pass
def test_5(monkeypatch):
    torch.empty(1)
    monkeypatch.setattr(torch.cuda, "synchronize", mock.Mock(side_effect=RuntimeError))
def test_the_last(): {LAUNCH}()
"""


@pytest.mark.parametrize("flags", [[], ["-n", "2"]])
def test_a_fault_fails_the_test_that_caused_it_and_no_other(host, flags):
    host.write("test_a.py", FAULTS)
    outcomes = {k.partition("::test_")[2]: v for k, v in spread(host, *flags, status=1).items()}
    assert outcomes == {
        **dict.fromkeys("12345", "passed"),
        **dict.fromkeys(
            ["not_awaited", "from_cublas", "then_skips", "the_last", "expects_another"], "failed"
        ),
        "expected": "skipped",
        "in_its_teardown": "error",
    }
    assert "did not wait for" in host.output and list(host.results()) == ["test_a.py"]


def test_a_fault_in_the_last_test_is_red_however_the_file_runs(host):
    case = f"class T(unittest.TestCase):\n    def test_it(self): {LAUNCH}()\n    def test_later(self): pass"
    host.write("test_function.py", f"import torch\ndef test_it(): {LAUNCH}()")
    host.write("test_case.py", f"import torch, unittest\n{case}{MAIN}unittest.main()")
    host.write("test_calls.py", f"import torch\ndef test_it(): {LAUNCH}(){MAIN}test_it()")
    results = host.run("s", status=1)
    assert {result["status"] for result in results.values()} == {"failed"}
    assert [c["status"] for c in results["test_case.py"]["cases"]] == ["error", "passed"]
    assert "device-side assert" in results["test_calls.py"]["reason"]
    for lane in ("unit", "xdist"):
        (result,) = host.run(lane, "--", "test_function.py", command="lane", status=1).values()
        assert [case["status"] for case in result["cases"]] == ["failed"]
    host.cli("-m", "pytest", "test_function.py", program=sys.executable)
