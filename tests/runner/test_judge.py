import pytest

from ci_toolkit.model.job import Step
from ci_toolkit.model.result import Case, Cause, Status, Verdict
from ci_toolkit.runner.host.supervisor import Ending
from ci_toolkit.runner.judge import judge
from ci_toolkit.runner.probe_report import ProbeReport

COMMAND = {}
SETUP = {"prepares": True}
TESTS = {"probed": True}
WORKER = {**TESTS, "worker": True}
PASS, FAIL, SKIP = (Case("t", status, message="why") for status in ("passed", "failed", "skipped"))
OUT_OF_MEMORY = Verdict(Status.FAILED, Cause.OUT_OF_MEMORY, "from the helper")


def exited(code):
    return Ending("exited", code)


def session(*cases, status=0, **more):
    ended = {"sessions": 1, "finished_sessions": 1, "statuses": [status]}
    return {"began": True, "cases": list(cases), **ended, **more}


@pytest.mark.parametrize(
    ("step", "ending", "report", "status", "cause", "words"),
    [
        (COMMAND, exited(0), {}, "passed", None, ""),
        (COMMAND, exited(124), {}, "failed", "exit_status", "exit status 124"),
        (COMMAND, exited(-9), {}, "failed", "crash", "killed by SIGKILL"),
        (COMMAND, exited(137), {"verdict": OUT_OF_MEMORY}, "failed", "out_of_memory", "from the helper"),
        (COMMAND, Ending("unstarted", error="no sh"), {}, "error", "not_started", "could not start: no sh"),
        (COMMAND, Ending("lost"), {}, "error", "environment", "the process that watched it was killed"),
        (COMMAND, Ending("stopped"), {}, "cancelled", "other", "stopped"),
        (SETUP, exited(1), {}, "error", "setup_failed", "exit status 1"),
        (SETUP, exited(-11), {}, "error", "setup_failed", "killed by SIGSEGV"),
        (TESTS, exited(0), session(PASS, SKIP), "passed", None, "1 passed, 1 skipped"),
        (TESTS, Ending("exited", 0, survivors=(7,)), session(PASS), "error", "environment", "SIGKILL did not end pid 7"),
        (TESTS, Ending("timeout"), {"running": "t"}, "timeout", "time_limit", "timed out after 60 s, during t"),
        (TESTS, exited(-6), session(PASS), "failed", "crash", "killed by SIGABRT"),
        (TESTS, exited(0), session(PASS, FAIL), "failed", "tests_failed", "exit status 0: 1 passed, 1 failed, yet the file dropped"),
        (TESTS, exited(0), {}, "error", "not_started", "exit status 0 with no sign that the file was started"),
        (TESTS, exited(1), session(PASS, uncaught="KeyError: k\nmore"), "failed", "exception", "exit status 1: KeyError: k"),
        (TESTS, exited(0), session(PASS, finished_sessions=0), "failed", "unfinished", "exit status 0 before its tests had ended"),
        (TESTS, exited(0), session(PASS, status=4), "failed", "exit_status", "exit status 0: pytest ended with status 4 (a conftest did not load"),
        (TESTS, exited(2), session(PASS), "failed", "exit_status", "exit status 2"),
        (TESTS, exited(5), session(PASS), "failed", "exit_status", "exit status 5"),
        (TESTS, exited(5), session(status=5), "empty", "no_tests", "it ran no test"),
        (WORKER, exited(0), session(), "passed", None, "exit status 0"),
        (WORKER, exited(0), session(finished_sessions=0), "failed", "unfinished", "exit status 0 before"),
        (WORKER, exited(3), session(status=3), "failed", "exit_status", "exit status 3"),
        (TESTS, exited(5), session(SKIP, status=5), "skipped", "skipped_itself", "every test skipped itself: why"),
        (TESTS, exited(0), {"began": True, "module_skipped": ""}, "skipped", "skipped_itself", "skipped itself: no reason given"),
        (TESTS, exited(0), {"began": True}, "passed", None, "exit status 0; judged by that alone"),
        (TESTS, exited(3), {"began": True}, "failed", "exit_status", "exit status 3; judged by that alone"),
    ],
)  # fmt: skip
def test_each_ending_gets_its_status_cause_and_reason(step, ending, report, status, cause, words):
    step = Step(name="", argv=(), cwd="", timeout=60, pool="", **step)
    verdict = judge(step, ending, ProbeReport(**report))
    assert (verdict.status, verdict.cause) == (status, cause)
    assert verdict.reason.startswith(words) and bool(verdict.reason) == bool(words)
