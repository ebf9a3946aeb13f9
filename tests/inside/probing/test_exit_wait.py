"""A process whose tests have ended does not keep its device until the time limit."""

import pytest

from tests.harness import MAIN

STUCK = "import threading\ndef stuck_here(): time.sleep(120)\n"
START = "threading.Thread(target=stuck_here).start()"
CASE = "import unittest\nclass T(unittest.TestCase):\n    def test_a(self): "
FILES = {
    "thread.py": STUCK + CASE + START + MAIN + "unittest.main()",
    "pytest_thread.py": STUCK + f"def test_a(): {START}",
    "exit_handler.py": STUCK + "import atexit; atexit.register(stuck_here)\ndef test_a(): pass",
    "plain_call.py": STUCK + f"def test_a(): {START}" + MAIN + "test_a()",
    "own_alarm.py": STUCK + "import signal; signal.signal(signal.SIGALRM, signal.SIG_IGN)\n" + CASE + START + MAIN + "unittest.main()",
}  # fmt: skip


@pytest.mark.parametrize("warm", [[], ["--preload", "unittest", "--fast-exit"]])
def test_it_is_ended_with_its_stacks_and_a_reason_that_says_so(repo, warm):
    for name, source in FILES.items():
        repo.register(name, source)
    # A busy machine needs a while to get from the last test to the exit handlers.
    flags = ["--exit-wait", "3", "--continue-on-error", "--jobs", "5", *warm]
    for name, result in repo.run("s", *flags, status=1).items():
        assert (name, result["status"], result["cause"]) == (name, "timeout", "no_exit")
        assert "its tests had ended" in result["reason"]
        assert "stuck_here" in repo.log(name)
    assert "(1 passed)" in repo.results()["thread.py"]["reason"]


def test_with_the_wait_turned_off_the_time_limit_still_says_that_the_tests_had_ended(repo):
    repo.register("a.py", FILES["thread.py"])
    repo.write("ci.toml", "[suites.s]\nexit_wait = 0\ntimeout = 3")
    result = repo.run("s", status=1)["a.py"]
    assert result["reason"] == "timed out after 3 s; its tests had ended (1 passed)"
    assert "stuck_here" in repo.log("a.py")


def test_a_script_may_go_on_working_after_a_session(repo):
    later = "; time.sleep(1.5); unittest.main()"
    repo.register("a.py", CASE + "pass" + MAIN + "unittest.main(exit=False)" + later)
    repo.register(
        "b.py", "import pytest\n" + CASE + "pass" + MAIN + "pytest.main([__file__])" + later
    )
    results = repo.run("s", "--exit-wait", "1", "--jobs", "2")
    assert [result["counts"]["passed"] for result in results.values()] == [2, 2]
