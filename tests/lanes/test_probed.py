"""A lane is judged by what pytest was seen to do, however pytest is started."""

import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.harness import need

FIRST = "import os, pytest, resource, signal, time\ndef test_first(): pass\n"
LAST = "\ndef test_last(): assert 0\n"
#: The test in the middle, the lane's status, words of the reason, and whether a stack is logged.
ENDINGS = {
    "pytest_exit": ("pytest.exit('enough', returncode=0)", "failed", "during test_a.py::test_middle", False),
    "os_exit": ("os._exit(0)", "failed", "test_middle", False),
    "segfault": ("resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); os.kill(os.getpid(), 11)", "failed", "test_middle", True),
    "sigkill": ("os.kill(os.getpid(), 9)", "failed", "test_middle", False),
    "hang": ("time.sleep(120)", "timeout", "during test_a.py::test_middle", True),
}  # fmt: skip


def lane(repo, *arguments, **options):
    (result,) = repo.run("unit", *arguments, command="lane", **options).values()
    return result


def outcomes(result):
    return {case["test"].partition("::")[2]: case["status"] for case in result["cases"]}


def source_of(ending):
    return f"{FIRST}def test_middle(): {ENDINGS[ending][0]}{LAST}"


def check_ending(repo, result, ending):
    """pytest-xdist outlives a worker, and reports its death as that test's failure."""
    _, status, words, has_stack = ENDINGS[ending]
    assert result["status"] == status
    assert outcomes(result)["test_first"] == "passed"
    assert words in result["reason"] or outcomes(result)["test_middle"] == "failed"
    assert not has_stack or "line 3 in test_middle" in repo.log(result["id"])


def through_uv(repo):
    """Offline: pytest comes from this interpreter's own packages."""
    need(shutil.which("uv", path=repo.env["PATH"]), "uv")
    repo.write("pyproject.toml", '[project]\nname = "a"\nversion = "1"\nrequires-python = ">=3.11"')
    repo.env |= {
        "UV_OFFLINE": "1",
        "UV_PYTHON": sys.executable,
        "UV_CACHE_DIR": str(repo.root.parent / "uv"),
        "PYTHONPATH": next(path for path in sys.path if path.endswith("site-packages")),
    }
    subprocess.run(["uv", "sync", "-q"], cwd=repo.root, env=repo.env, check=True)
    return "uv = { frozen = true }"


WAYS = {
    "plain": lambda repo: "",
    "xdist": lambda repo: "args = ['-p', 'xdist', '-n', '1', '--max-worker-restart=0']",
    "uv": through_uv,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_lane_that_is_cut_short_keeps_its_results_and_names_the_test(repo, way, ending):
    repo.write("test_a.py", source_of(ending))
    limit = 6 if ending == "hang" else 120
    repo.write("ci.toml", f"[lanes.unit]\ntimeout = {limit}\n{WAYS[way](repo)}")
    check_ending(repo, lane(repo, status=1), ending)


@pytest.mark.parametrize("workers", [[], ["-p", "xdist", "-n", "2"]])
def test_reruns_and_subtests_count_as_one_test(repo, workers):
    repo.write(
        "test_a.py",
        """
        import os, pytest, unittest
        def test_flaky():
            first = not os.path.exists("tried")
            open("tried", "w")
            assert not first
        def test_broken(): assert 0
        class T(unittest.TestCase):
            def test_one_skips(self):
                for n in range(3):
                    with self.subTest(n):
                        if n == 1: self.skipTest("not this one")
            def test_one_fails(self):
                for n in range(3):
                    with self.subTest(n): assert n != 1
        """,
    )
    repo.write("ci.toml", "[lanes.unit]\nargs = ['-p', 'pytest_rerunfailures', '--reruns', '1']")
    result = lane(repo, "--", *workers, status=1)
    assert outcomes(result) == {
        "test_flaky": "passed",
        "test_broken": "failed",
        "T::test_one_skips": "passed",
        "T::test_one_fails": "failed",
    }
    assert result["counts"] == {"passed": 2, "failed": 2, "error": 0, "skipped": 0}
    assert [case["id"] for case in result["cases"] if case.get("flaky")] == ["test_a::test_flaky"]
    assert repo.output.splitlines()[-1].startswith("FAILED unit: 2 passed, 2 failed in")


def test_a_conftest_that_forces_status_0_hides_no_failure(repo):
    repo.write("conftest.py", "def pytest_sessionfinish(session): session.exitstatus = 0")
    repo.write("test_a.py", FIRST + LAST)
    repo.write("ci.toml", "[lanes.unit]")
    assert lane(repo, status=1)["cause"] == "tests_failed"


@pytest.mark.parametrize("flag", ["--collect-only", "--setup-only", "--version"])
def test_a_lane_that_only_lists_its_tests_is_not_green(repo, flag):
    repo.write("test_a.py", FIRST)
    repo.write("ci.toml", "[lanes.unit]")
    assert lane(repo, "--", flag, status=1)["status"] == "empty"


def test_a_lane_that_does_not_exit_is_ended(repo):
    repo.write(
        "test_a.py",
        FIRST + "import threading\ndef test_b(): threading.Timer(120, print).start()",
    )
    repo.write("ci.toml", "[lanes.unit]\nexit_wait = 0.5")
    result = lane(repo, status=1)
    assert (result["cause"], result["counts"]["passed"]) == ("no_exit", 2)


def test_a_lane_in_which_every_test_skipped_is_pointed_out(repo):
    repo.write("test_a.py", "import pytest\ndef test_a(): pytest.skip('no TPU')")
    repo.write("ci.toml", "[lanes.unit]")
    lane(repo)
    assert "no test ran" in repo.report()["warnings"][0]
    lane(repo, "--fail-on-unrun", status=1)


@pytest.mark.parametrize(
    ("given", "files"),
    [
        ([], "ab"),
        (["tests/test_a.py"], "a"),
        (["./tests/sub/"], "b"),
        (["-x", "tests/test_a.py::test_it"], "a"),
        (["tests"], "ab"),
        (["extra"], "abc"),
        (["tests/test_a.py", "extra"], "ac"),
        (["--ignore", "tests/sub"], "a"),
        (["--deselect", "tests/test_a.py::test_it"], "b"),
        (["--rootdir", "tests"], "ab"),
        (["-p", "xdist", "-n", "2", "tests/sub"], "b"),
    ],
    ids=str,
)
def test_a_path_inside_the_lanes_tests_narrows_it(repo, given, files):
    for path in ("tests/test_a.py", "tests/sub/test_b.py", "extra/test_c.py"):
        repo.write(f"lib/{path}", "def test_it(): pass")
    repo.write("ci.toml", "[lanes.unit]\ncwd = 'lib'\ntests = ['tests']")
    assert "".join(sorted(case["file"][-4] for case in lane(repo, "--", *given)["cases"])) == files


def test_the_users_own_junit_file_is_written(repo):
    repo.write("test_a.py", FIRST)
    repo.write("ci.toml", "[lanes.unit]")
    assert lane(repo, "--", "--junitxml", "mine.xml")["counts"]["passed"] == 1
    assert ElementTree.parse(repo / "mine.xml").find("*/testcase").get("name") == "test_first"
