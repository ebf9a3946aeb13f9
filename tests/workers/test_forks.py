"""Forked workers beside cold ones, on each way in which a preloaded library could be noticed."""

import importlib.util
import json
import re
import shutil
from typing import NamedTuple

import pytest

from tests.environments import COMPILERS, packages_of
from tests.harness import need
from tests.stand_ins import gpus
from tests.workers.driving import MEET, case, spread, with_plugins, write_tests

#: Every library begins with this, so that we know which workers have run its top level.
NOTE = """
import os
with open(os.environ["IMPORTS"], "a") as _log:
    _log.write(f"{__name__} {os.path.basename(os.environ['TMPDIR'] if 'TMPDIR' in os.environ else '')}\\n")
"""
HEAD = f"""
import json, os, sys, time, warnings, pytest
{MEET}
def tell(fact):
    meet()
    with open(f"fact.{{os.environ['PYTEST_CURRENT_TEST'].split('::')[0]}}", "w") as file:
        json.dump([os.environ["TMPDIR"], repr(fact)], file)
"""
COLD = "[lanes.pytest]\nspread = true\npreload = []"
IN_A_WORKER = "'PYTEST_XDIST_WORKER' in os.environ"


class Trap(NamedTuple):
    library: str
    #: What each test file does at its top, and the expression that its test tells.
    top: str
    fact: str
    #: The libraries that a forked worker must still import for itself, and what the run says.
    imported: str = ""
    said: str = ""
    files: dict = {}  # noqa: RUF012
    flags: tuple = ()


def conftest(text):
    return {"conftest.py": f"import os, sys, types, warnings\n{text}"}


TRAPS = {
    "a conftest's variable": Trap("MODE = os.environ.get('MODE')", "import lib", "lib.MODE", files=conftest("os.environ['MODE'] = 'x'\nimport lib")),
    "a test file's variable": Trap("MODE = os.environ.get('MODE')", "os.environ['MODE'] = 'x'; import lib", "lib.MODE"),
    "a variable that only workers have": Trap("MODE = os.environ.get('MODE')", "import lib", "lib.MODE", "lib", "lib is imported under another MODE", conftest(f"os.environ['MODE'] = str({IN_A_WORKER})\nimport lib")),
    "a variable that the library does not read": Trap("", "import lib", "1", files=conftest("os.environ['MINE'] = str(os.getpid())\nimport lib")),
    "our thread counts": Trap("THREADS = os.environ.get('OMP_NUM_THREADS')", "import lib", "lib.THREADS", files=conftest("import lib")),
    "the worker's identity": Trap("ME = os.environ.get('PYTEST_XDIST_WORKER')", "import lib", "lib.ME == os.environ['PYTEST_XDIST_WORKER']", "lib", "read PYTEST_XDIST_WORKER"),
    "the worker's port": Trap("PORT = os.environ.get('MASTER_PORT')", "import lib", "lib.PORT == os.environ['MASTER_PORT']", "lib", "read MASTER_PORT"),
    "what the library sets": Trap("import sys; os.environ['SET'] = '1'; sys.path.append('/more')", "before = os.environ.get('SET'), '/more' in sys.path; import lib", "before, os.environ['SET'], sys.path.count('/more')", files={"test_0.py": "import os, sys; assert 'SET' not in os.environ and '/more' not in sys.path"}),
    "the temp folder": Trap("import tempfile; KEPT = tempfile.TemporaryDirectory()", "import lib, tempfile", "tempfile.gettempdir() == os.environ['TMPDIR'], os.path.isdir(lib.KEPT.name)"),
    "another path": Trap("WHO = 'installed'", "import lib", "lib.WHO", "", "another lib comes first", {"own/lib.py": "WHO = 'own'", **conftest(f"if {IN_A_WORKER}: sys.path.insert(0, 'own')\nimport lib")}),
    "a stub of the library": Trap("WHO = 'installed'", "import lib", "lib.WHO", files=conftest("sys.modules['lib'] = types.SimpleNamespace(WHO='stub')")),
    "a stub of its dependency": Trap("from other import WHO", "import lib", "lib.WHO", "lib", "taken the place of other", conftest("sys.modules['other'] = types.SimpleNamespace(WHO='stub')\nimport lib")),
    "an optional dependency": Trap("try: import optional\nexcept ImportError: optional = None", "import lib", "bool(lib.optional)", "lib", "lib would find optional", {"own/optional.py": "", **conftest(f"if {IN_A_WORKER}: sys.path.insert(0, 'own')\nimport lib")}),
    "the project's own code": Trap("import other, mine", "import lib", "lib.mine.ME == os.getpid()", "lib", "loaded mine", {"mine.py": "import os; ME = os.getpid()"}),
    "a warning": Trap("import warnings; warnings.warn('old', DeprecationWarning, stacklevel=2)", "with warnings.catch_warnings(record=True) as seen: import lib", "[(str(w.message), os.path.basename(w.filename)) for w in seen]"),
    "a warning as an error": Trap("import warnings; warnings.warn('old')", "import lib", "1", "lib", flags=("-W", "error")),
    "a warning that is ignored": Trap("import warnings; warnings.warn('old')", "import lib", "1", flags=("-W", "error", "-W", "ignore:old::lib")),
    "a plugin": Trap("def check(): assert 1 == 2", "import lib", "'1 == 2' in str(pytest.raises(AssertionError, lib.check).value)", "lib", flags=("-p", "lib")),
    "a dependency that is rewritten": Trap("import other", "import lib", "'1 == 2' in str(pytest.raises(AssertionError, lib.other.check).value)", "lib other", files=conftest("import pytest; pytest.register_assert_rewrite('other')")),
    "a module that is named like a test": Trap("import test_other", "import lib", "1"),
    "a thread": Trap("import other, threading, time; THREAD = threading.Thread(target=time.sleep, args=[99], daemon=True); THREAD.start()", "import lib, third", "lib.THREAD.is_alive()", "lib", "imports lib for itself, since that import started a thread"),
    "a native thread": Trap("import ctypes; C = ctypes.CDLL(None); C.pthread_create(ctypes.byref(ctypes.c_ulong()), None, C.pause, None)", "import lib", "len(os.listdir('/proc/self/task'))", "lib", "started a thread"),
    "an open file": Trap("FILE = open(__file__, 'rb', 0)", "import lib", "lib.FILE.read(9)", "lib", "changed the open files"),
    "a crash in the parent": Trap(f"if not {IN_A_WORKER.replace('os.environ', 'dict(os.environ)')}: os._exit(3)", "import lib, third", "1", "lib", "ended its process"),
    "a seed at import": Trap("import random; random.seed(5)", "import random, lib", "random.random()", "lib", "the seed of `random`"),
    "a handler": Trap("import signal; signal.signal(signal.SIGUSR1, print)", "import lib, signal", "signal.getsignal(signal.SIGUSR1)", "lib", "a signal's handler"),
    "not yet loaded": Trap("", "import importlib.util; found = importlib.util.find_spec('lib').origin; import lib", "found", files={"test_0.py": "import importlib.util, sys; importlib.util.find_spec('lib'); assert 'lib' not in sys.modules"}),
    "a submodule that is not yet loaded": Trap("", "import pack.inner", "pack.inner.__name__", files={"test_0.py": "import pack; assert not hasattr(pack, 'inner')"}),
}  # fmt: skip


@pytest.fixture
def project(repo, tmp_path):
    libraries = {"other": "WHO = 'installed'\ndef check(): assert 1 == 2", "third": "", "test_other": "", "pack/__init__": "", "pack/inner": ""}  # fmt: skip
    for name, text in libraries.items():
        repo.write(f"../site-packages/{name}.py", f"{NOTE}\n{text}")
    repo.env |= {
        "PYTHONPATH": str(tmp_path / "site-packages"),
        "IMPORTS": str(tmp_path / "imports"),
    }
    return repo


def run(repo, config, *flags):
    """The outcomes and the facts, and the libraries whose top level a worker has run."""
    repo.write("ci.toml", config)
    for path in (*repo.root.glob("met.*"), *repo.root.glob("fact.*"), repo / "../imports"):
        path.unlink(missing_ok=True)
    process = repo.start("pytest", "-n", 2, "--out", "out", *flags)
    repo.output = process.communicate(timeout=180)[0]
    told = {path.name: json.loads(path.read_text()) for path in repo.root.glob("fact.*")}
    workers = {folder.rpartition("/")[2] for folder, _ in told.values()}
    imports = repo / "../imports"
    lines = [line.split() for line in imports.read_text().splitlines()] if imports.exists() else []
    # The first worker shows what is needed, so a library counts only if both have run it.
    imported = {name for name, *_ in lines if all([name, one] in lines for one in workers)}
    facts = {name: fact for name, (_, fact) in told.items()}
    return (process.returncode, repo.statuses(), facts), imported


@pytest.mark.parametrize("name", TRAPS)
def test_a_fork_gives_what_a_cold_start_gives(project, name):
    trap = TRAPS[name]
    project.write("../site-packages/lib.py", f"{NOTE}\n{trap.library}")
    for file, text in trap.files.items():
        project.write(file, text)
    for file in ("test_a.py", "test_b.py"):
        project.write(file, f"{HEAD}\n{trap.top}\ndef test_it(): tell(({trap.fact}))")
    cold, _ = run(project, COLD, *trap.flags)
    assert (cold[0], len(cold[2])) == ((1, 0) if "error" in name else (0, 2)), project.output
    forked, imported = run(project, "", *trap.flags)
    assert forked == cold, project.output
    assert imported == set(trap.imported.split()), project.output
    assert trap.said in project.output
    assert trap.said or "start cold" not in project.output or "error" in name


def test_a_library_that_coverage_measures_is_imported_by_each_worker(project):
    with_plugins(project, "pytest_cov")
    project.write("../site-packages/lib.py", f"{NOTE}\nimport other\nA = 1")
    for file in ("test_a.py", "test_b.py"):
        project.write(file, f"{HEAD}\nimport lib\ndef test_it(): tell(1)")
    for measured, imported in (("lib", {"lib"}), ("other", {"lib", "other"})):
        assert run(project, "", f"--cov={measured}", "--cov-report=json")[1] == imported, (
            project.output
        )
        (file,) = json.loads((project / "coverage.json").read_text())["files"].values()
        assert 2 in file["executed_lines"]


def test_each_fork_draws_its_own_numbers_unless_it_was_given_a_seed(project):
    project.env["PYTHONPATH"] += f":{packages_of(COMPILERS)}"
    library = "import random, numpy.random as n\nFREE = [random.Random(), n.default_rng(), n.RandomState(), random, n]"
    project.write(
        "../site-packages/lib.py",
        f"{NOTE}\n{library}\nSEEDED = [random.Random(1), n.default_rng(1)]",
    )
    fact = "[one.random() for one in lib.FREE + lib.SEEDED]"
    for file in ("test_a.py", "test_b.py"):
        project.write(file, f"{HEAD}\nimport lib\ndef test_it(): tell({fact})")
    project.write("conftest.py", "import lib")
    (_, _, facts), imported = run(project, "")
    first, second = map(json.loads, facts.values())
    assert [a == b for a, b in zip(first, second, strict=True)] == [False] * 5 + [True] * 2
    assert not imported


def test_replacements_and_the_last_worker_are_forks_with_their_own_thread_counts(project):
    path = project.env["PYTHONPATH"]
    gpus.install(project, count=1)
    project.env["PYTHONPATH"] += f":{path}"
    project.write("../site-packages/lib.py", f"{NOTE}\nTHREADS = os.environ.get('OMP_NUM_THREADS')")
    project.write("conftest.py", "import lib")
    is_alone = "lib.THREADS is None or pytest.skip()"
    write_tests(project, "test_a.py", "os._exit(1)", "os._exit(1)", "assert lib.THREADS", is_alone, head="import lib")  # fmt: skip
    assert list(spread(project, "-n", 2, status=1).values()) == ["failed"] * 2 + ["passed"] * 2
    # The controller, the parent of the workers that share, and that of the last.
    assert len((project / "../imports").read_text().splitlines()) == 3


def test_an_import_that_starts_the_driver_is_left_out_and_torch_is_kept(project, tmp_path):
    gpus.install(project, count=1)
    frameworks = project.env["PYTHONPATH"].split(":")[1]
    shutil.copytree(f"{frameworks}/torch", tmp_path / "site-packages/torch")
    shutil.copy(gpus.__file__, tmp_path / "site-packages")
    with (tmp_path / "site-packages/torch/__init__.py").open("a") as file:
        file.write(NOTE)
    project.env["PYTHONPATH"] = str(tmp_path / "site-packages")
    project.write("../site-packages/lib.py", f"{NOTE}\nimport torch; torch.cuda.init()")
    for file in ("test_a.py", "test_b.py"):
        project.write(file, f"{HEAD}\nimport lib, torch\ndef test_it(): tell(torch.empty(1) and 1)")
    (status, *_), imported = run(project, "")
    assert (status, imported) == (0, {"lib"}) and "initialised the cuda runtime" in project.output


def test_a_test_that_sets_a_variable_for_a_lazy_module_runs_again_in_a_cold_worker(project):
    project.write("../site-packages/torch/__init__.py", NOTE)
    project.write("../site-packages/torch/_dynamo.py", f"{NOTE}\nMODE = os.environ.get('MODE')")
    project.write("conftest.py", "import torch")
    test = "os.environ['MODE'] = 'x'; import torch._dynamo; assert torch._dynamo.MODE == 'x'"
    for name in "abcdef":
        write_tests(project, f"test_{name}.py", f"meet(); {test}", head=MEET)
    assert set(spread(project, "-n", 3).values()) == {"passed"}
    assert "start cold, since torch._dynamo is imported under another MODE" in project.output
    assert set(project.statuses().values()) == {"passed"}


def test_a_lane_can_list_more_modules_and_files_that_start_cold(project):
    project.write("../site-packages/lib.py", NOTE + "PID = os.getpid()")
    project.write("mine.py", NOTE + "PID = os.getpid()")
    project.write("conftest.py", "import lib")
    write_tests(project, "test_cold.py", "import lib; assert lib.PID == os.getpid()")
    write_tests(
        project, "test_warm.py", "os._exit(1)", "import mine; assert mine.PID != os.getpid()"
    )
    project.write("ci.toml", "[lanes.pytest]\nspread = true\npreload = ['mine']\npreload_exclude = ['test_cold.py']")  # fmt: skip
    spread(project, "-n", 2, status=1)
    assert [case(project, name)["status"] for name in ("cold.py::test_0", "test_1")] == [
        "passed"
    ] * 2


def test_a_fork_frees_its_own_objects_at_its_exit_and_not_the_librarys(project):
    freed = "import os\nclass Noting:\n    def __del__(self, make=os.mkdir, pid=os.getpid): make(f'freed-{NAME}-{pid()}')\n"
    project.write(
        "../site-packages/lib.py",
        freed.replace("{NAME}", "lib") + "KEPT = Noting()\nPID = os.getpid()",
    )
    project.write("mine.py", freed.replace("{NAME}", "mine") + "KEPT = Noting()")
    project.write("conftest.py", "import lib")
    is_fork = "import lib, mine; assert lib.PID != os.getpid(); os.mkdir(f'fork-{os.getpid()}')"
    write_tests(project, "test_a.py", "os._exit(1)", "os._exit(1)", is_fork)
    spread(project, "-n", 2, status=1)
    (pid,) = (path.name[5:] for path in project.root.glob("fork-*"))
    assert [path.name for path in project.root.glob(f"freed-*-{pid}")] == [f"freed-mine-{pid}"]


def test_real_torch_and_jax_are_forked_and_see_the_conftests_variables(project):
    need(importlib.util.find_spec("torch"), "torch")
    project.env |= {"PYTHONPATH": f"{project.env['PYTHONPATH']}:{packages_of(COMPILERS)}", "JAX_PLATFORMS": "cpu"}  # fmt: skip
    settings = "os.environ.update(JAX_ENABLE_X64='1', XLA_FLAGS='--xla_force_host_platform_device_count=3', TRITON_INTERPRET='1')"  # fmt: skip
    project.write("conftest.py", f"import os, sys\nassert not {{'torch', 'jax'}} & {{*sys.modules}}\n{settings}\nimport jax, torch, triton")  # fmt: skip
    test = """
        import gc, jax, torch, triton
        @triton.jit
        def kernel(): pass
        def test_it():
            torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
            open(f"drawn.{torch.rand(1).item()}", "w").close()
            total = (torch.ones(600, 600) @ torch.ones(600, 600)).sum().item()
            tell([jax.numpy.ones(1).dtype, jax.device_count(), type(kernel), torch.get_num_threads(), total])
            assert (gc.get_freeze_count() > 50_000) == ("preload" not in open("ci.toml").read())
    """.replace("\n        ", "\n")
    for file in ("test_a.py", "test_b.py"):
        project.write(file, HEAD + test)
    cold, _ = run(project, COLD)
    forked, _ = run(project, "")
    assert forked == cold and cold[0] == 0 and "float64'), 3" in cold[2]["fact.test_a.py"], (
        project.output
    )
    assert not re.search("for itself|start cold|leaked", project.output)
    assert len(list(project.root.glob("drawn.*"))) == 4
