"""A Python that we stop runs its `finally` blocks, and nothing that it does changes the verdict."""

import importlib.util
import signal

import pytest

from tests.harness import CUES, need

HOLDS = """
def hold(name):
    try:
        mark(name + ".lock")
        time.sleep(120)
    finally:
        time.sleep(0.1)
        os.unlink(name + ".lock")
"""
CHILD = "import subprocess\nsubprocess.Popen([sys.executable, '-c', 'import holds; holds.hold(\"{}\")']).wait()"
FILES = {
    "script": "holds.hold('script')",
    "in_pytest": "def test_a(): holds.hold('in_pytest')",
    "in_unittest": "import unittest\nclass T(unittest.TestCase):\n    def test_a(self): holds.hold('in_unittest')\nunittest.main()",
    "child": CHILD.format("child"),
    "fork": "import multiprocessing\nmultiprocessing.get_context('fork').Process(target=holds.hold, args=['fork']).start()\ntime.sleep(120)",
    "deaf_to_int": "import signal; signal.signal(2, signal.SIG_IGN)\nholds.hold('deaf_to_int')",
    "swallows": "def test_a():\n    try: holds.hold('swallows')\n    except BaseException: pass",
    "leaves_with_0": "try: holds.hold('leaves_with_0')\nfinally: os._exit(0)",
    "own_handler": "import signal; signal.signal(15, lambda *_: (mark('got-term'), sys.exit(0)))\nholds.hold('own_handler')",
}  # fmt: skip


@pytest.fixture
def holders(repo):
    repo.write("holds.py", CUES + HOLDS)
    for name, body in FILES.items():
        repo.register(f"{name}.py", f"import holds\n{body}")
    repo.write("ci.toml", f"[defaults]\njobs = {len(FILES)}\ncontinue_on_error = true")
    return repo


@pytest.mark.parametrize("flags", [[], ["--preload", "pytest"]], ids=["cold", "warm"])
def test_ctrl_c_leaves_no_lock(holders, flags):
    toolkit = holders.start("run", "s", "--out", "out", *flags)
    for name in FILES:
        holders.wait_for(f"{name}.lock")
    toolkit.send_signal(signal.SIGINT)
    assert toolkit.wait(30) == 130 and set(holders.statuses().values()) == {"cancelled"}
    assert not list(holders.root.glob("*.lock")) and (holders / "got-term").exists()


def test_a_time_limit_leaves_no_lock_and_stays_a_timeout(holders):
    names = ["child.py", "swallows.py", "leaves_with_0.py"]
    results = holders.run(*names, "--timeout-per-file", "6", status=1)
    assert {result["status"] for result in results.values()} == {"timeout"}
    assert results["swallows.py"]["reason"].endswith("during swallows.py::test_a")
    assert all(" in hold" in holders.log(name) for name in names)
    assert not list(holders.root.glob("*.lock"))


def test_a_worker_unwinds_and_reports_nothing_more(holders):
    holders.write("test_a.py", f"import holds\n{FILES['swallows']}\ndef test_b(): pass")
    flags = ["--jobs", "1", "--test-timeout", "2"]
    (result,) = holders.run(*flags, command="pytest", status=1).values()
    assert result["status"] == "timeout" and not list(holders.root.glob("*.lock"))
    assert [case["status"] for case in result["cases"]] == ["failed", "passed"]


def test_until_it_is_stopped_a_test_sees_term_as_under_plain_python(repo):
    body = """
        import multiprocessing, signal
        def test_a():
            assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
            child.start(); child.terminate(); child.join()
            assert child.exitcode == -15
    """
    repo.register("a.py", body)
    repo.run("s")


def test_a_timeout_names_the_lock_of_torch_that_it_waited_for(repo):
    need(torch := importlib.util.find_spec("torch"), "torch")
    # The real module, without the seconds that all of torch takes to import.
    path = f"{torch.submodule_search_locations[0]}/utils/file_baton.py"
    load = f"import runpy\nBaton = runpy.run_path({path!r}, run_name='torch.utils.file_baton')['FileBaton']"
    repo.register("test_a.py", f"{load}\ndef test_a(): Baton('build/lock').wait()")
    repo.write("build/lock", "")
    for command, *flags in (("run", "s", "--timeout-per-file", "4"), ("pytest", "--test-timeout", "1")):  # fmt: skip
        repo.run(*flags, command=command, status=1)
        assert "waiting for the lock build/lock" in repo.output
