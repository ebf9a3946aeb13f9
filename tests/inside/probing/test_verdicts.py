"""Green means it ran and passed: one set of files, judged the same cold, warm and with fast exit."""

import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.harness import MAIN, Repo, need

PASSING = "import unittest\nclass T(unittest.TestCase):\n    def test_a(self): pass\n"
FAILING = PASSING + "    def test_b(self): self.assertEqual(1, 2)\n"
BARE = "import pytest\ndef test_a(): pass\n"
BARE_FAILING = BARE + "def test_b(): assert 1 == 2\n"
SUITE = "unittest.defaultTestLoader.loadTestsFromTestCase(T)"
UNITTEST = MAIN + "unittest.main()"
PYTEST = MAIN + "pytest.main([__file__])"

#: Source, status, words of the reason, and counts.
FILES = {
    "no_main_block": (BARE_FAILING, "failed", "exit status 1", {"passed": 1, "failed": 1}),
    "no_main_block_unittest": (FAILING, "failed", "exit status 1: 1 passed, 1 failed", {"passed": 1, "failed": 1}),
    "no_main_block_passing": (BARE, "passed", "1 passed", {"passed": 1}),
    "unittest_passing": (PASSING + UNITTEST, "passed", "1 passed", {"passed": 1}),
    "dropped_pytest": (BARE_FAILING + PYTEST, "failed", "dropped", {"passed": 1, "failed": 1}),
    "dropped_unittest": (FAILING + MAIN + "unittest.main(exit=False)", "failed", "dropped", {"passed": 1, "failed": 1}),
    "dropped_runner": (FAILING + MAIN + f"unittest.TextTestRunner().run({SUITE})", "failed", "dropped", {"passed": 1, "failed": 1}),
    "dropped_own_result": (FAILING + MAIN + f"{SUITE}.run(unittest.TestResult())", "failed", "dropped", {"passed": 1, "failed": 1}),
    "dropped_usage_error": (BARE + MAIN + "pytest.main(['--nonsense'])", "failed", "status 4", {}),
    "dropped_first_session": (BARE_FAILING + PYTEST + "; sys.exit(pytest.main([__file__, '-k', 'test_a']))", "failed", "dropped", {"passed": 2, "failed": 1}),
    "dropped_by_os_exit": (BARE_FAILING + PYTEST + "; os._exit(0)", "failed", "dropped", {"passed": 1, "failed": 1}),
    "exits_in_a_test": (BARE + "def test_b(): os._exit(0)", "failed", "before its tests had ended", {"passed": 1}),
    "pytest_exit": (BARE + "def test_b(): pytest.exit('bye', returncode=0)", "failed", "before", {"passed": 1}),
    "exits_in_set_up": (PASSING + "    @classmethod\n    def setUpClass(c): sys.exit(0)" + UNITTEST, "failed", "before", {}),
    "broken_set_up": (PASSING + "    @classmethod\n    def setUpClass(c): 1/0" + UNITTEST, "failed", "exit status 1: 1 error", {"error": 1}),
    "failing_subtest": (PASSING + "    def test_b(self):\n        for n in 0, 1:\n            with self.subTest(n): assert n" + MAIN + "unittest.main(exit=False)", "failed", "1 passed, 1 failed, yet the file dropped", {"passed": 1, "failed": 1}),
    "collection_error": ("import absent_module\n" + BARE, "failed", "exit status 2: 1 error", {"error": 1}),
    "empty_unittest": ("import unittest" + UNITTEST, "empty", "no test", {}),
    "empty_pytest": ("import pytest" + PYTEST, "empty", "no test", {}),
    "all_deselected": (BARE + MAIN + "sys.exit(pytest.main([__file__, '-k', 'zzz']))", "empty", "it ran no test", {}),
    "all_skipped": (PASSING + "    test_a = unittest.skip('no gpu')(test_a)" + UNITTEST, "skipped", "no gpu", {"skipped": 1}),
    "all_skipped_pytest": (BARE + "pytestmark = pytest.mark.skip('no gpu')", "skipped", "no gpu", {"skipped": 1}),
    "module_skipped": (BARE + "pytest.importorskip('absent_module')", "skipped", "absent_module", {"skipped": 1}),
    "script_skipped": (BARE + "pytest.importorskip('absent_module')" + PYTEST, "skipped", "absent_module", {}),
    "script_skiptest": (PASSING + "raise unittest.SkipTest('no gpu')" + UNITTEST, "skipped", "no gpu", {}),
    "inner_run_is_its_own": (FAILING + f"class Outer(unittest.TestCase):\n    def test_a(self): assert not unittest.TextTestRunner().run({SUITE}).wasSuccessful()" + MAIN + "unittest.main(defaultTest='Outer')", "passed", "1 passed", {"passed": 1}),
    "output_is_not_believed": ("print('1 failed'); print('Ran 0 tests')", "passed", "neither pytest nor unittest", {}),
    "a_fork_raises": ("if not os.fork(): raise OSError\nos.wait()", "passed", "neither", {}),
    "plain_script_failing": ("sys.exit(3)", "failed", "exit status 3", {}),
    "uncaught": ("raise ValueError('é')", "failed", "ValueError: é", {}),
    "crash": ("import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); os.kill(os.getpid(), 11)", "failed", "SIGSEGV", {}),
}  # fmt: skip
WARM = ["--preload", "unittest,pytest"]


@pytest.fixture(
    scope="module", params=[[], WARM, [*WARM, "--fast-exit"]], ids=["cold", "warm", "fast"]
)
def judged(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("verdicts")
    repo = Repo(folder / "repo", folder / "leases")
    for name, (source, *_) in FILES.items():
        repo.register(f"test_{name}.py", source)
    repo.run("s", "--continue-on-error", "--jobs", "3", *request.param, status=1)
    assert "run cold" not in repo.output
    return repo


def test_each_file_gets_the_status_that_it_earned(judged):
    results = judged.results()
    for name, (_, status, words, counts) in FILES.items():
        result = results[f"test_{name}.py"]
        counted = {key: count for key, count in result["counts"].items() if count}
        assert (name, result["status"], counted) == (name, status, counts)
        assert words and words in result["reason"], name
    suites = ElementTree.parse(judged / "out/junit.xml").getroot()
    red = {s.get("name") for s in suites if int(s.get("failures")) + int(s.get("errors"))}
    assert red == {
        f"test_{name}.py" for name, row in FILES.items() if row[1] in ("failed", "empty")
    }


def test_the_probe_imports_neither_framework_and_leaves_no_trace(repo):
    repo.write("test/probe.py", "OURS = True")
    repo.register(
        "test/a.py",
        """
        assert not {"unittest", "pytest", "json", "re"} & set(sys.modules)
        assert "CI_TOOLKIT_PROBE" not in os.environ
        assert sys.path[0] == os.path.dirname(__file__) and sys.argv == [__file__, "-f"]
        import probe
        assert probe.OURS
        raise KeyError
        """,
    )
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", repo / "../bare"], check=True)
    repo.write("ci.toml", '[defaults]\nargs = ["-f"]\npython = "../bare/bin/python"')
    assert "KeyError" in repo.run("s", status=1)["test/a.py"]["reason"]
    assert repo.log("test/a.py").count("File ") == 1


def test_a_file_started_by_pytest_imports_its_neighbours_and_takes_fail_fast(repo):
    repo.write("test/__init__.py", "")
    repo.write("test/neighbour.py", "")
    repo.register("test/a.py", "import neighbour\ndef test_a(): assert 0\ndef test_b(): pass")
    repo.write("ci.toml", '[defaults]\nargs = ["-f"]')
    (case,) = repo.run("s", status=1)["test/a.py"]["cases"]
    assert (case["id"], case["message"]) == ("test/a.py::test_a", "AssertionError: assert 0")


def test_a_missing_interpreter_or_pytest_is_the_environments_fault(repo):
    repo.register("a.py", BARE)
    assert "could not start" in repo.run("s", "--python", "./absent", status=3)["a.py"]["reason"]
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", repo / "../bare"], check=True)
    result = repo.run("s", "--python", "../bare/bin/python", status=3)["a.py"]
    assert result["status"] == "error" and "needs pytest" in result["reason"]


@pytest.mark.parametrize(
    "script",
    ["true", "exit 1", f'exec env -u CI_TOOLKIT_PROBE {sys.executable} "$@"'],
    ids=["passes", "fails", "hides the probe"],
)
def test_a_wrapper_that_does_not_start_the_file_under_the_probe_is_not_green(repo, script):
    repo.register("a.py", FILES["dropped_unittest"][0])
    repo.write("wrapper", f"#!/bin/sh\n{script}", executable=True)
    result = repo.run("s", "--python", "./wrapper", status=3)["a.py"]
    assert result["status"] == "error" and "no sign that the file was started" in result["reason"]


@pytest.mark.parametrize("flags", [[], ["--preload", "unittest", "--fast-exit"]])
def test_files_run_under_python_3_9(repo, flags):
    found = [shutil.which("python3.9"), *Path.home().glob(".pyenv/versions/3.9*/bin/python")]
    working = [
        p for p in found if p and subprocess.run([p, "-V"], capture_output=True).returncode == 0
    ]
    need(working, "Python 3.9")
    repo.register("a.py", "assert sys.version_info[:2] == (3, 9)\n" + FILES["dropped_unittest"][0])
    assert "dropped" in repo.run("s", "--python", working[0], *flags, status=1)["a.py"]["reason"]
    assert "run cold" not in repo.output
