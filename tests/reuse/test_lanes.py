"""Traced reuse under `ci-toolkit pytest`, where each file gets a process of its own."""

import json
import signal
from xml.etree import ElementTree

import pytest

from tests.environments import TRACING, python_of
from tests.harness import alive
from tests.stand_ins import gpus
from tests.workers.driving import MEET, case, spread, write_tests

LIBRARY = "import functools\nSIZE = 1\n@functools.cache\ndef a(): return SIZE\ndef b(): return 1\n"
NOTE = "def note(text): print(text, os.getpid(), file=open(os.environ['NOTES'], 'a'))\n"


@pytest.fixture
def project(repo, tmp_path):
    repo.env |= {"CI_TOOLKIT_PYTHON": str(python_of(TRACING)), "CI_TOOLKIT_REUSE": "traced"}
    repo.env |= {"NOTES": str(tmp_path / "notes"), "PYTHONDONTWRITEBYTECODE": "1"}
    repo.write(".gitignore", "out\n.pytest_cache\n*.xml\n.coverage\n")
    repo.write("lib.py", LIBRARY)
    repo.write("conftest.py", f"import lib, os\n{NOTE}note('conftest')\n")
    for name, function in (("a1", "a"), ("a2", "a"), ("b", "b")):
        write_tests(
            repo,
            f"test_{name}.py",
            f"assert lib.{function}(); note('test')",
            head=f"import lib\n{NOTE}",
        )
    return repo


def edit(repo, name, old, new):
    text = (repo / name).read_text()
    assert old in text
    repo.write(name, text.replace(old, new))


def ran(repo, *flags, **options):
    spread(repo, *flags, **options)
    return {id[5:-3] for id, status in repo.statuses().items() if status != "reused"}


def notes(repo, kind):
    lines = (line.split() for line in (repo / "../notes").read_text().splitlines())
    return [pid for text, pid in lines if text == kind]


@pytest.mark.parametrize("workers", [0, 2, "auto"])
def test_a_cached_helper_counts_for_each_of_its_users_and_the_rest_is_shown_as_reused(
    project, workers
):
    flags = ("-n", workers, "--junitxml=own.xml")
    assert ran(project, *flags) == {"a1", "a2", "b"}
    assert len(set(notes(project, "test"))) == 3
    edit(project, "lib.py", "SIZE = 1", "SIZE = 2")
    plan = project.cli("pytest", *flags, "--dry-run")
    assert "test_a2.py: not reused: uses `lib.SIZE`, which changed" in plan
    assert "test_a2.py" not in project.cli("pytest", *flags, "--dry-run", "test_b.py")
    assert "test_a2.py:" not in project.cli("pytest", *flags, "--dry-run", "--ignore=test_a2.py")
    assert ran(project, *flags) == {"a1", "a2"}
    assert "2 passed, 1 reused in" in project.output
    assert "2 passed, 1 file(s) reused in" in project.output and "; reuse spared " in project.output
    for path in ("own.xml", "out/junit.xml"):
        junit = ElementTree.parse(project / path)
        (skip,) = junit.iter("skipped")
        assert "it passed in run" in skip.get("message") and len(list(junit.iter("testcase"))) == 3
    assert ran(project, *flags) == set()


@pytest.mark.parametrize(
    ("start", "forks"),
    [
        ("", True),
        ("import threading, time; threading.Thread(target=time.sleep, args=[99], daemon=True).start()", False),
        ("def pytest_sessionfinish(): pass", False),
        ("def pytest_configure(config): config.add_cleanup(int)", False),
        ("import atexit; atexit.register(int)", False),
        ("KEPT = open(os.environ['NOTES'])", False),
        ("import subprocess; CHILD = subprocess.Popen(['sleep', '99'])", False),
    ],
)  # fmt: skip
def test_files_are_forked_after_the_conftests_unless_those_have_left_something_to_end(
    project, start, forks
):
    edit(project, "conftest.py", "note('conftest')", f"note('conftest')\n{start}")
    assert ran(project, "-n", 1) == {"a1", "a2", "b"}
    # The controller and one worker, or else the survey and a worker for each file.
    assert len(notes(project, "conftest")) == (2 if forks else 5)
    assert project.output.count("each file gets a new worker, which is slow, since") == (not forks)
    edit(project, "lib.py", "b(): return 1", "b(): return 2")
    assert ran(project, "-n", 1) == {"b"}


def test_a_fork_has_the_conftests_seed_and_temp_folder(project):
    start = "import random, tempfile\nrandom.seed(1)\nKEPT = tempfile.TemporaryDirectory()\n"
    project.write("conftest.py", start)
    check = (
        "assert random.random() == random.Random(1).random() and os.path.isdir(conftest.KEPT.name)"
    )
    for name in "cd":
        write_tests(project, f"test_{name}.py", check, head="import conftest, random")
    assert set(spread(project, "-n", 1).values()) == {"passed"}


@pytest.mark.parametrize(
    ("body", "text"),
    [("os._exit(0)", "pytest ended"), ("os.abort()", "SIGABRT"), ("time.sleep(99)", "in test_0"), ("assert 0", "assert")],
)  # fmt: skip
def test_however_a_fork_ends_only_its_own_test_fails(project, body, text):
    write_tests(project, "test_c.py", body, "pass")
    outcomes = spread(project, "-n", 1, "--test-timeout", 3, status=1)
    assert [test for test, outcome in outcomes.items() if outcome != "passed"] == [
        "test_c.py::test_0"
    ]
    assert len(outcomes) == 5 and text in case(project, "test_c.py::test_0")["message"]
    assert ran(project, "-n", 1, "--test-timeout", 3, status=1) == {"c"}


def test_a_stop_signal_ends_the_fork(project):
    write_tests(project, "test_c.py", "print(os.getpid(), file=open('../pid', 'w'), flush=True); open('../up', 'w'); time.sleep(99)")  # fmt: skip
    toolkit = project.start("pytest", "-n", 1)
    project.wait_for("../up")
    toolkit.send_signal(signal.SIGTERM)
    assert toolkit.wait(15) == 143 and not alive(int((project / "../pid").read_text()))


def test_a_file_that_is_another_alone_still_gives_pytests_outcomes(project):
    project.write("extra/helper.py", "")
    write_tests(project, "test_c.py", "pass", head="import sys; sys.path.append('extra')")
    write_tests(project, "test_d.py", "pass", head="import helper")
    project.write("test_e.py", "import os, pytest\n@pytest.mark.parametrize('x', [os.getpid(), -os.getpid()])\ndef test_it(x): pass")  # fmt: skip
    # It sees all tests, though it lies in another folder, and it keeps only every other of test_f.py.
    project.write("other/conftest.py", "import pytest\ndef pytest_collection_modifyitems(items):\n    for item in items:\n        if 'test_g' in item.nodeid: item.add_marker(pytest.mark.skip)\n    items[:] = [i for i in items if 'test_f' not in i.nodeid or (len(items) > 2) == ('test_0' in i.nodeid)]")  # fmt: skip
    write_tests(project, "other/test_h.py", "pass")
    write_tests(project, "test_f.py", "pass", "assert 0")
    write_tests(project, "test_g.py", "assert 0")
    plain = spread(project, "-n", 0, "--reuse", "off")
    assert sorted(spread(project).values()) == sorted(plain.values())
    edit(project, "lib.py", "b(): return 1", "b(): return 2")
    assert ran(project) == {"b", "g"}


def test_a_file_imports_the_package_that_another_files_folder_has_brought(project, tmp_path):
    project.write("../site-packages/own/__init__.py", "COPY = 'installed'")
    project.env["PYTHONPATH"] = str((project / "../site-packages").resolve())
    project.write("src/own/__init__.py", "COPY = 'checkout'")
    write_tests(project, "src/own/test_c.py", "pass")
    write_tests(project, "tests/test_d.py", "assert own.COPY == 'checkout'", head="import own")
    assert set(spread(project).values()) == {"passed"}
    edit(project, "lib.py", "b(): return 1", "b(): return 2")
    assert ran(project) == {"b"}


@pytest.mark.parametrize("line", ["x = 1 / lib.SIZE", "from lib import SIZE"])
def test_a_module_that_no_longer_imports_runs_its_importers(project, line):
    project.write("late.py", f"import lib\n{line}\ndef f(): pass")
    write_tests(project, "test_c.py", "import late; late.f()")
    spread(project)
    edit(project, "lib.py", "SIZE = 1", "SIZE = 0" if "/" in line else "")
    assert ran(project, status=1) == {"a1", "a2", "c"}
    assert "late.py: its import raises" in project.results()["test_c.py"]["notes"][0]


def test_a_change_that_runs_everything_is_named_and_an_audit_skips_nothing(project):
    spread(project)
    assert len(ran(project, "--reuse-audit")) == 3 and "3 of 3 job(s) would have" in project.output
    project.write("kernel.cu", "")
    assert len(ran(project)) == 3 and "3 of 3 have this reason: kernel.cu is new" in project.output


def test_an_older_python_traces_whole_modules_and_says_so(project):
    del project.env["CI_TOOLKIT_PYTHON"]
    spread(project)
    if "did not trace functions" not in project.output:
        pytest.skip("these tests run under Python 3.12 or later")
    project.write("unused.py", "")
    assert ran(project) == set()
    edit(project, "lib.py", "b(): return 1", "b(): return 2")
    assert len(ran(project)) == 3


@pytest.mark.parametrize("mode", ["traced", "exact"])
@pytest.mark.parametrize("flags", [("-k", "not bad"), ("--deselect", "test_b.py::test_bad")])
def test_a_selection_has_passes_of_its_own(project, mode, flags):
    project.env["CI_TOOLKIT_REUSE"] = mode
    project.write("test_b.py", "def test_good(): pass\ndef test_bad(): assert 0\n")
    assert ran(project, *flags) == {"a1", "a2", "b"}
    assert ran(project, *flags) == set()
    assert ran(project, "test_b.py::test_good") == ran(project, "test_b.py::test_good") == {"b"}
    assert ran(project, status=1) == {"a1", "a2", "b"}


@pytest.mark.parametrize("mode", ["traced", "exact"])
def test_a_file_of_which_only_the_failed_tests_ran_gets_no_pass(project, mode):
    project.env["CI_TOOLKIT_REUSE"] = mode
    project.write(
        "test_b.py",
        "import lib\ndef test_1(): assert lib.b() == 1\ndef test_2(): assert lib.b() == 2\n",
    )
    ran(project, status=1)
    edit(project, "lib.py", "b(): return 1", "b(): return 2")
    assert ran(project, "--failed") == {"b"}
    assert "b" in ran(project, status=1)


def test_an_entry_point_uses_only_the_name_that_it_gives(project):
    project.write("other.py", "X = 1\nY = 1\n")
    edit(project, "conftest.py", "note('conftest')", "KEPT = [lib]")
    load = "importlib.metadata.EntryPoint('n', 'other:X', 'g').load()"
    write_tests(project, "test_b.py", f"assert {load}", head="import importlib.metadata")
    ran(project)
    edit(project, "lib.py", "SIZE = 1", "SIZE = 1\nUNUSED = 1")
    edit(project, "other.py", "Y = 1", "Y = 2")
    assert ran(project) == set()
    edit(project, "other.py", "X = 1", "X = 2")
    assert ran(project) == {"b"}


def test_a_future_import_counts_for_the_users_of_what_it_may_change(project):
    project.write("other.py", "def f(x: int): pass\n")
    edit(project, "conftest.py", "import lib", "import other, lib")
    write_tests(
        project, "test_b.py", "assert other.f.__annotations__['x'] is int", head="import other"
    )
    ran(project)
    edit(project, "other.py", "def", "from __future__ import annotations\ndef")
    assert ran(project, status=1) == {"b"}


def test_a_new_import_of_a_library_counts_only_where_it_may_hide_another_name(project):
    project.write("one.py", "def array(): return 1\n")
    project.write("two.py", "X = 1\n")
    project.write("both.py", "from one import *\nfrom two import *\n")
    body = "module = both; assert module.array() and 'math'"
    write_tests(project, "test_b.py", body, head="import both")
    ran(project)
    edit(project, "two.py", "X", "import math\nX")
    assert ran(project) == set()
    edit(project, "two.py", "X", "import array\nX")
    assert ran(project, status=1) == {"b"}


def test_removing_a_folder_elsewhere_uses_no_folder_of_the_same_name(project):
    project.write("data/old.md", "")
    project.write("ci.toml", "[reuse]\nignore = ['data/**']")
    body = "(top := tempfile.mkdtemp()), os.mkdir(top + '/data'), shutil.rmtree(top)"
    write_tests(project, "test_b.py", body, head="import shutil, tempfile")
    write_tests(project, "test_c.py", "assert list(os.fwalk('data'))")
    write_tests(project, "test_d.py", body.replace("/data", "/absent"), head="import shutil, tempfile")  # fmt: skip
    ran(project)
    project.write("data/new.md", "")
    project.write("absent/new.py", "")
    assert ran(project) == {"c"}


@pytest.mark.parametrize(
    "look_up",
    ["functools.reduce(getattr, [NAME], other)", "operator.attrgetter(NAME)(other)", "other.__dict__[NAME]"],
)  # fmt: skip
def test_a_childs_command_line_may_compute_any_name_of_a_module_that_it_has(project, look_up):
    project.write("other.py", "X = 1\n")
    code = f"import functools, operator, other; assert {look_up.replace('NAME', 'chr(88)')} == 1"
    runs = f"subprocess.run([sys.executable, '-c', {code!r}], check=True)"
    write_tests(project, "test_b.py", runs, head="import subprocess, sys")
    ran(project)
    project.write("other.py", "X = 2\n")
    assert ran(project, status=1) == {"b"}


def test_a_worker_that_must_start_again_cold_gives_its_file_back(project, tmp_path):
    project.env["PYTHONPATH"] = str(tmp_path / "site-packages")
    project.write("../site-packages/twin.py", "")
    project.write("own/twin.py", "")
    write_tests(project, "test_a1.py", "pass", head="import twin")
    for name in "cde":
        head = f"import sys; sys.path.insert(0, 'own'); import twin\n{MEET}"
        write_tests(project, f"test_{name}.py", "meet()", head=head)
    ran(project, "-n", 2, "test_a1.py", "test_c.py", "test_d.py", "test_e.py")
    assert "another twin comes first" in project.output
    assert set(project.statuses().values()) == {"passed"}


def test_under_coverage_everything_runs(project):
    for _ in range(2):
        assert len(ran(project, "-p", "pytest_cov", "--cov=lib")) == 3
        assert "100%" in project.output


def test_parts_share_their_passes_and_merge_adds_up_what_was_spared(project):
    spread(project)
    edit(project, "lib.py", "b(): return 1", "b(): return 2")
    for part in (1, 2):
        project.cli("pytest", "--part", f"{part}/2", "--out", f"out/parts/{part}")
    project.cli("merge", "out/parts", "--out", "out/merged")
    assert sorted(project.statuses("out/merged").values()) == ["passed", "reused", "reused"]
    assert project.report("out/merged")["spared_s"] > 0


def test_workers_that_share_a_gpu_reuse_too_and_the_last_one_still_finds_its_tests(project):
    gpus.install(project, count=2)
    wide = "',' in os.environ['CUDA_VISIBLE_DEVICES']"
    write_tests(project, "test_c.py", f"{wide} or pytest.skip(); assert lib.b()", head="import lib")
    project.write("test_d.py", f"import os, lib\nif {wide}:\n    def test_it(): assert lib.b()")
    assert list(spread(project, "-n", 4).values()) == ["passed"] * 5
    edit(project, "lib.py", "b(): return 1", "b(): return 0")
    assert ran(project, "-n", 4, status=1) == {"b", "c", "d"}


def test_what_a_set_up_line_runs_counts_for_every_file(project):
    project.write("maker.py", "def text(): return '1'\nopen('../made', 'w').write(text())")
    project.write(
        "ci.toml", f"[lanes.pytest]\nspread = true\nsetup = ['{python_of(TRACING)} maker.py']"
    )
    spread(project)
    edit(project, "lib.py", "b(): return 1", "b(): return 2")
    assert ran(project) == {"b"}
    edit(project, "maker.py", "'1'", "'2'")
    assert len(ran(project)) == 3


KERNELS = """
import jax, triton, triton.language as tl, sizes
from triton.backends.compiler import GPUTarget
@triton.jit
def callee(): return sizes.STEP + 1
@triton.jit
def first(p): tl.store(p, callee())
@triton.autotune([triton.Config({})], key=[])
@triton.jit
def second(p): tl.store(p, 2)
@jax.jit
def jitted(x): return x + 3
def build(kernel):
    source = triton.compiler.ASTSource(kernel, {"p": "*i32"})
    return triton.compile(source, target=GPUTarget("cuda", 100, 32)).asm["cubin"]
"""


def test_real_kernels_count_for_their_users_only_also_on_a_warm_cache(project):
    project.env["JAX_PLATFORMS"] = "cpu"
    project.write("kernels.py", KERNELS)
    project.write("sizes.py", "import triton.language as tl\nSTEP = tl.constexpr(4)\nOTHER = 5")
    uses = {"first": "build(k.first)", "second": "build(k.second.fn)", "jax": "jitted(1)"}
    for name, use in uses.items():
        write_tests(project, f"test_{name}.py", f"assert k.{use}", head="import kernels as k")
    spread(project, "--reuse", "off")
    spread(project)
    assert project.report()["compile_cache"]["misses"] == 0
    for name, old, new, due in [
        ("kernels.py", "STEP + 1", "STEP + 11", {"first"}),
        ("kernels.py", "(p, 2)", "(p, 12)", {"second"}),
        ("kernels.py", "x + 3", "x + 13", {"jax"}),
        ("sizes.py", "(4)", "(14)", {"first"}),
        ("sizes.py", "OTHER = 5", "OTHER = 15", set()),
    ]:
        edit(project, name, old, new)
        assert ran(project) == due, (
            old,
            json.dumps([r["notes"] for r in project.results().values()]),
        )


@pytest.mark.parametrize("sets_variable", [False, True])
def test_files_may_import_the_libraries_in_any_order(project, sets_variable):
    write_tests(project, "test_c.py", "pass", head="import jax")
    setting = "os.environ['JAX_ENABLE_X64'] = '1'" if sets_variable else ""
    check = f"assert jax.config.jax_enable_x64 == {sets_variable}"
    write_tests(project, "test_d.py", check, head=f"import os, numpy\n{setting}\nimport jax")
    assert set(spread(project, "-n", 1).values()) == {"passed"}
    assert ("workers start cold" in project.output) == sets_variable
