"""A file is judged by what it was seen to run, whatever its text suggests."""

import tomllib

import pytest

from tests.harness import MAIN, PROJECT, Repo

CASES = tomllib.loads((PROJECT / "tests/cases/verdicts.toml").read_text())
GOOD = "import unittest\nclass Good(unittest.TestCase):\n    def test_a(self): pass\n"
BAD = "import unittest\nclass Bad(unittest.TestCase):\n    def test_z(self): self.fail()\n"
TWO = "def test_a(): pass\ndef test_z(): assert 0\n"
UNITTEST = MAIN + "unittest.main()\n"
HELPERS = """
import subprocess, sys, unittest
def check_model(name): assert name
def launch(file): sys.exit(subprocess.call([sys.executable, "-c", "pass", file]))
def leave(): sys.exit(0)
class Mixin:
    def test_mixed(self): assert 0
def test_shared(): assert 0
"""

#: Source, status, words of the reason, and the tests that are named as not run.
FILES = {
    "inherits_from_a_mixin": ("import helpers\nclass TestIt(helpers.Mixin): pass", "failed", "1 failed", []),
    "imports_a_function": ("from helpers import test_shared", "failed", "1 failed", []),
    "imports_everything": ("from helpers import *", "failed", "1 failed", []),
    "made_by_type": ("import helpers\nTestIt = type('TestIt', (helpers.Mixin,), {})", "failed", "1 failed", []),
    "put_in_globals": ("for n in 0, 1: globals()[f'test_{n}'] = lambda n=n: 1 / n", "failed", "1 passed, 1 failed", []),
    "a_partial": ("import functools\ndef check(n): assert n\ntest_it = functools.partial(check, 0)", "failed", "1 failed", []),
    "nested_class": ("import helpers\nprint()\nOuter = type('Outer', (), {'TestIn': helpers.Mixin})\nTestOut = Outer", "failed", "1 failed", []),
    "calls_one_with_no_block": (TWO + "test_a()", "failed", "1 failed", []),
    "calls_all_with_no_block": ("def test_a(): pass\ntest_a()", "passed", "neither", []),
    "main_in_a_dead_branch": (BAD + "if os.environ.get('NEVER'): unittest.main()", "failed", "1 failed", []),
    "main_in_an_unused_function": (BAD + "def main(): unittest.main()\nprint()", "failed", "1 failed", []),
    "misspelt_main_block": (BAD + "if __name__ == 'main': unittest.main()", "failed", "1 failed", []),
    "needs_a_fixture": ("import helpers\nprint()\ndef test_a(tmp_path): assert tmp_path\nhelpers.check_model(1)", "passed", "1 passed", []),
    "block_passes": (TWO + MAIN + "pass", "empty", "calls nothing", []),
    "block_prints": (TWO + MAIN + "print('run me with pytest')", "empty", "calls nothing", []),
    "block_sets_up_logging": (TWO + MAIN + "import logging; logging.basicConfig()", "empty", "calls nothing", []),
    "block_names_a_test": (TWO + MAIN + "test_z", "empty", "calls nothing", []),
    "block_with_no_tests": (MAIN + "pass", "empty", "calls nothing", []),
    "block_idle_beside_an_exit_handler": ("import atexit, helpers\natexit.register(helpers.check_model, 1)" + MAIN + "pass", "empty", "calls nothing", []),
    "block_asserts": (MAIN + "assert 1 + 1 == 2", "passed", "neither", []),
    "block_calls_a_shared_check": ("import helpers" + MAIN + "helpers.check_model(1)", "passed", "neither", []),
    "block_calls_one_of_two": (TWO + MAIN + "test_a()", "passed", "neither", ["test_z"]),
    "block_calls_both": (TWO + MAIN + "test_a(); test_z()", "failed", "AssertionError", []),
    "block_calls_through_main": (TWO + "def main(): test_a()" + MAIN + "main()", "passed", "neither", ["test_z"]),
    "block_calls_a_method": ("class TestIt:\n    def test_a(self): pass\n    def test_z(self): assert 0" + MAIN + "TestIt().test_a()", "passed", "neither", ["TestIt::test_z"]),
    "block_calls_in_a_thread": ("import threading\ndef test_a(): pass" + MAIN + "threading.Thread(target=test_a).start()", "passed", "neither", []),
    "block_awaits": ("import asyncio\nasync def test_a(): pass" + MAIN + "asyncio.run(test_a())", "passed", "neither", []),
    "block_calls_a_decorated_test": ("def deco(f): return lambda: f()\n@deco\ndef test_a(): pass" + MAIN + "test_a()", "passed", "neither", []),
    "block_launches_through_a_helper": ("import helpers\n" + TWO + MAIN + "helpers.launch(__file__)", "passed", "neither", []),
    "block_spawns": ("import multiprocessing as mp\ndef test_a(): pass" + MAIN + "p = mp.get_context('spawn').Process(target=test_a); p.start(); p.join(); sys.exit(p.exitcode)", "passed", "neither", []),
    "block_execs": (TWO + MAIN + "os.execv(sys.executable, [sys.executable, '-c', 'pass'])", "passed", "neither", []),
    "block_execs_a_failure": (TWO + MAIN + "os.execv(sys.executable, [sys.executable, '-c', '1/0'])", "failed", "exit status 1", []),
    "block_starts_another_program": (TWO + MAIN + "os.system('true')", "passed", "neither", ["test_a", "test_z"]),
    "class_below_main": (GOOD + UNITTEST + BAD, "failed", "did not run", ["Bad::test_z"]),
    "class_below_main_that_returns": (GOOD + MAIN + "unittest.main(exit=False)\n" + BAD, "failed", "did not run", ["Bad::test_z"]),
    "class_in_the_block": (GOOD + MAIN + "unittest.main()\n    class Bad(Good): pass", "failed", "did not run", ["Bad::test_a"]),
    "mixed_in_below_main": (GOOD + UNITTEST + "class M:\n    def test_m(self): pass\nclass Bad(M, unittest.TestCase): pass", "failed", "did not run", ["Bad::test_m"]),
    "imported_below_main": (GOOD + UNITTEST + "from unittest import IsolatedAsyncioTestCase\nclass Bad(IsolatedAsyncioTestCase):\n    def test_z(self): pass", "failed", "did not run", ["Bad::test_z"]),
    "same_name_below_main": (GOOD + UNITTEST + GOOD, "failed", "did not run", ["Good::test_a"]),
    "model_below_main": (GOOD + UNITTEST + "\nclass Model(dict):\n    def test_step(self): pass", "passed", "1 passed", ["Model::test_step"]),
    "alias_below_main": (GOOD + UNITTEST + "\ntest_alias = Good", "passed", "1 passed", ["test_alias"]),
    "class_below_a_picked_suite": (GOOD + MAIN + "sys.exit(not unittest.TextTestRunner().run(Good('test_a')).wasSuccessful())\n" + BAD, "passed", "1 passed", ["Bad::test_z"]),
    "function_beside_unittest": (GOOD + "def test_z(): assert 0" + UNITTEST, "passed", "1 passed", ["test_z"]),
    "plain_class_beside_unittest": (GOOD + "class TestPlain:\n    def test_z(self): assert 0" + UNITTEST, "passed", "1 passed", ["TestPlain::test_z"]),
    "runner_gets_one_class": (GOOD + BAD + MAIN + "unittest.TextTestRunner().run(unittest.TestSuite([Good('test_a')]))", "passed", "1 passed", ["Bad::test_z"]),
    "selected_by_name": (GOOD + BAD + MAIN + "unittest.main(defaultTest='Good')", "passed", "1 passed", []),
    "selected_by_unittest_k": (GOOD + BAD + MAIN + "unittest.main(argv=['x', '-k', 'test_a'])", "passed", "1 passed", []),
    "selected_by_pytest_k": ("import pytest\n" + TWO + MAIN + "sys.exit(pytest.main([__file__, '-k', 'test_a']))", "passed", "1 passed", []),
    "a_mixin_is_no_test": ("import unittest\nclass TestMixin:\n    def test_a(self): pass\nclass T(TestMixin, unittest.TestCase): pass" + UNITTEST, "passed", "1 passed", []),
    "a_helper_named_test": ("import unittest\ndef test_server(url): pass\nclass T(unittest.TestCase):\n    def test_a(self): test_server(1)" + UNITTEST, "passed", "1 passed", []),
    "a_skipped_class": (GOOD + BAD + "    @classmethod\n    def setUpClass(c): raise unittest.SkipTest('no')" + UNITTEST, "passed", "1 passed, 1 skipped", []),
    "leaves_above_its_tests": ("sys.exit(0)\n" + BAD + UNITTEST, "skipped", "before it reached its tests", []),
    "leaves_by_os_exit": (BAD + "os._exit(0)" + UNITTEST, "skipped", "before it reached its tests", []),
    "leaves_through_a_helper": ("import helpers\n" + BAD + "helpers.leave()" + UNITTEST, "skipped", "before it reached its tests", []),
    "leaves_inside_its_block": (BAD + MAIN + "if not os.environ.get('GPU'): sys.exit()\n    unittest.main()", "skipped", "before it reached its tests", []),
    "leaves_inside_its_main": (BAD + "def main():\n    if not os.environ.get('GPU'): sys.exit(0)\n    unittest.main()" + MAIN + "main()", "skipped", "before it reached its tests", []),
    "a_generator_method": (GOOD + "    def test_z(self): yield" + UNITTEST, "failed", "1 passed, 1 error", []),
    "an_awaited_method": ("import unittest\nclass T(unittest.IsolatedAsyncioTestCase):\n    async def test_a(self): pass" + UNITTEST, "passed", "1 passed", []),
    "fakes_its_files": ("import unittest\nfrom pyfakefs.fake_filesystem_unittest import TestCase\nclass T(TestCase):\n    @classmethod\n    def setUpClass(c): c.setUpClassPyfakefs()\n    def test_a(self): assert not os.path.exists(__file__)\n    def test_b(self): pass" + UNITTEST, "passed", "2 passed", []),
    "fakes_its_files_under_pytest": ("pytest_plugins = ['pyfakefs.pytest_plugin']\nfrom pyfakefs.fake_filesystem_unittest import TestCase\nclass T(TestCase):\n    @classmethod\n    def setUpClass(c): c.setUpClassPyfakefs()\n    def test_a(self): assert not os.path.exists(__file__)\n    def test_z(self): self.fail()", "failed", "exit status 1: 1 passed, 1 failed", []),
    "mocks_the_os": ("from unittest import mock\n" + GOOD + "    @classmethod\n    def setUpClass(c):\n        for name in 'os.open', 'os.write', 'builtins.open': c.addClassCleanup(mock.patch(name).start() and mock.patch.stopall)" + UNITTEST, "passed", "1 passed", []),
}  # fmt: skip


@pytest.fixture(scope="module", params=["cold", "warm"])
def judged(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("what-ran")
    repo = Repo(folder / "repo", folder / "leases")
    repo.write("base.py", CASES["base"])
    repo.write("helpers.py", HELPERS)
    for name, case in CASES["cases"].items():
        repo.register(f"test_{name}.py", case["source"])
    for name, (source, *_) in FILES.items():
        repo.register(f"test_{name}.py", source)
    warm = ["--preload", "unittest,pytest", "--fast-exit"] if request.param == "warm" else []
    repo.run("s", "--continue-on-error", "--jobs", "3", *warm, status=1)
    return repo


def test_files_from_real_trees_get_their_right_status(judged):
    statuses = judged.statuses()
    wrong = {
        name: statuses[f"test_{name}.py"]
        for name, case in CASES["cases"].items()
        if statuses[f"test_{name}.py"] not in case["right"]
    }
    assert wrong == {}


def test_each_way_of_defining_and_starting_tests_gets_its_status(judged):
    results, wrong = judged.results(), {}
    for name, (_, status, words, unrun) in FILES.items():
        result = results[f"test_{name}.py"]
        named = [f"test_{name}.py::{test}" for test in unrun]
        if (result["status"], result["unrun"]) != (status, named) or words not in result["reason"]:
            wrong[name] = (result["status"], result["reason"], result["unrun"])
    assert wrong == {}


def test_a_test_that_cannot_run_is_red_and_a_doubtful_one_only_with_the_flag(repo):
    repo.register("a.py", FILES["class_below_main"][0])
    result = repo.run("s", "--enable-retry", status=1)["a.py"]
    assert (result["cause"], result["attempts"]) == ("unrun_tests", 1)
    assert "<failure" in (repo / "out/junit.xml").read_text()
    repo.run("s", "--no-fail-on-unrun")
    assert "a.py::Bad::test_z" in repo.report()["warnings"][0]
    assert "warning" in repo.output and "a.py::Bad::test_z" in repo.output
    repo.register("a.py", FILES["alias_below_main"][0])
    repo.run("s", "--strict")
    repo.write("ci.toml", "[suites.s]\nfail_on_unrun = true")
    repo.run("s", status=1)


DROPS = "def pytest_runtest_protocol(item):\n    if item.name == 'test_b': return True"
RENAMES = "import pytest\n@pytest.hookimpl(hookwrapper=True)\ndef pytest_runtest_makereport(item): (yield).get_result().nodeid = 'test_a.py::' + item.name.upper()"
RENUMBERS = "def pytest_sessionfinish(session): session.exitstatus = 5"


@pytest.mark.parametrize("command", [["run", "s"], ["lane", "unit"]])
@pytest.mark.parametrize(
    ("conftest", "cause"), [(DROPS, "unrun_tests"), (RENAMES, None), (RENUMBERS, "exit_status")]
)
def test_a_conftest_that_drops_a_test_or_sets_status_5_is_red(repo, command, conftest, cause):
    repo.write("ci.toml", "[lanes.unit]")
    repo.write("conftest.py", conftest)
    repo.register("test_a.py", "import pytest\ndef test_a(): pass\ndef test_b(): pass" + MAIN + "pytest.main([__file__])")  # fmt: skip
    (result,) = repo.run(command[1], command=command[0], status=int(bool(cause))).values()
    assert result["cause"] == cause


def test_a_run_in_which_every_file_skipped_itself_is_pointed_out(repo):
    repo.register("a.py", FILES["leaves_above_its_tests"][0])
    repo.register("b.py", "import pytest\n@pytest.mark.skip\ndef test_a(): pass")
    repo.register("c.py", more=", disabled='broken'")
    repo.run("s")
    assert repo.report()["warnings"] == [
        "no test ran, because every file skipped itself: a.py, b.py"
    ]
    repo.run("s", "--fail-on-unrun", status=1)
    assert repo.report()["cause"] == "skipped_itself"
    repo.register("d.py", GOOD + UNITTEST)
    repo.run("s", "--fail-on-unrun")
    assert repo.report()["warnings"] == []


def test_the_repositorys_own_names_for_tests_count(repo):
    repo.write("pytest.ini", "[pytest]\npython_functions = check_*\npython_classes = *Suite")
    repo.register("a.py", "def check_it(): assert 0")
    repo.register("b.py", "class ModelSuite:\n    def check_it(self): assert 0")
    repo.run("s", "--continue-on-error", status=1)
    assert repo.statuses() == {"a.py": "failed", "b.py": "failed"}


def test_a_file_run_by_pytest_imports_as_under_plain_pytest(repo):
    repo.write("tests/__init__.py", "")
    repo.write("tests/yaml/__init__.py", "")
    repo.write("tests/neighbour.py", "")
    repo.write("src_in_root/__init__.py", "")
    repo.write("other/conftest.py", "import sys; sys.path.append('lib')")
    repo.write("lib/through_conftest.py", "class Base:\n    def test_a(self): pass")
    repo.register("tests/test_installed.py", "import yaml\ndef test_a(): yaml.safe_load('1')")
    repo.register("tests/test_neighbour.py", "import neighbour\ndef test_a(): pass")
    repo.register("tests/test_relative.py", "from . import neighbour\ndef test_a(): pass")
    repo.register("other/test_from_root.py", "import src_in_root\ndef test_a(): pass")
    repo.register(
        "other/test_conftest.py",
        "import through_conftest\nclass Llama(through_conftest.Base): pass\nTestIt = Llama\ndef test_b(): pass\nprint()",
    )
    results = repo.run("s", "--continue-on-error")
    assert [result["counts"]["passed"] for result in results.values()] == [2, 1, 1, 1, 1]


def test_a_script_behaves_as_under_plain_python(repo):
    repo.write(
        "a.py",
        '''
        """Its docstring."""
        from __future__ import annotations
        from ci_toolkit import register_cpu_ci
        register_cpu_ci(1, "s")
        import pickle, sys
        "Not its docstring."
        def test_a(value: Undefined = 1): assert pickle.loads(pickle.dumps(test_a)) is test_a
        class Goodbye:
            def __del__(self): print("finalised")
        kept = Goodbye()
        if __name__ == "__main__":
            test_a()
            assert (__doc__, __spec__, sys.getprofile()) == ("Its docstring.", None, None)
        ''',
    )
    assert repo.run("s")["a.py"]["status"] == "passed"
    assert "finalised" in repo.log("a.py")


def test_a_scripts_own_profiler_is_left_alone(repo):
    repo.register(
        "a.py",
        "import cProfile\n"
        "def test_a(): pass" + MAIN + "with cProfile.Profile() as p: test_a()\n"
        "    assert any('test_a' in str(entry.code) for entry in p.getstats())",
    )
    result = repo.run("s")["a.py"]
    assert (result["status"], result["unrun"]) == ("passed", [])


@pytest.mark.parametrize("setting", ["pass", "gc.set_threshold(123)", "gc.set_threshold(0)"])
def test_a_file_has_the_collector_that_plain_python_would_give_it(repo, setting):
    repo.write("tuning.py", f"import gc\n{setting}")
    repo.register("test_a.py", "import gc, tuning\nprint('threshold', gc.get_threshold())")
    repo.run("s")
    assert repo.cli("test_a.py", program="python3") in repo.log("test_a.py")


@pytest.mark.parametrize("freezes", [True, False])
def test_what_a_files_imports_freeze_stays_frozen_and_their_garbage_is_collected(repo, freezes):
    source = f"""
        import gc, weakref
        {"gc.freeze()" * freezes}
        class Node: pass
        kept = [[] for _ in range(5000)]
        node = Node()
        node.itself, dead = node, weakref.ref(node)
        del node
    """
    repo.write("tuning.py", source)
    body = "import gc, tuning\ngc.collect()\nprint(gc.get_freeze_count() > 1000, tuning.dead())"
    repo.register("test_a.py", body)
    repo.run("s")
    assert f"{freezes} None" in repo.log("test_a.py")
