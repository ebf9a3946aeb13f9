import pytest

from ci_toolkit.model.config import Suite
from ci_toolkit.suites.jobs import time_limit
from tests.harness import overlap

RETRY = ["--enable-retry", "--retry-wait-seconds", "0"]
ONCE = "def once(error):\n    name = __file__ + '.tried'\n    if not os.path.exists(name):\n        mark(name); print('first try'); raise error\n"
FORMS = {
    "script": ONCE + "once({})",
    "pytest": ONCE + "def test_a(): once({})",
    "unittest": ONCE
    + "import unittest\nclass T(unittest.TestCase):\n    def test_a(self): once({})\nunittest.main()",
}


def test_after_a_failure_running_files_finish_and_no_other_starts(repo):
    repo.register("a.py", "sys.exit(1)", est=3)
    repo.register("b.py", "while not os.path.getsize('out/events.jsonl'): time.sleep(0.01)", est=2)
    repo.register("c.py")
    repo.run("s", "--jobs", "2", status=1)
    assert repo.statuses() == {"a.py": "failed", "b.py": "passed", "c.py": "cancelled"}
    repo.run("s", "--jobs", "2", "--continue-on-error", status=1)
    assert repo.statuses()["c.py"] == "passed"


def test_kill_on_failure_stops_running_files(repo):
    repo.register("a.py", "until('up'); sys.exit(1)")
    repo.register("b.py", "mark('up'); time.sleep(120)")
    repo.run("s", "--jobs", "2", "--kill-on-failure", status=1)
    assert repo.statuses() == {"a.py": "failed", "b.py": "cancelled"}


@pytest.mark.parametrize("form", FORMS)
def test_only_assertions_and_timeout_errors_are_retried(repo, form):
    errors = {
        "AssertionError('accuracy 0.7 < 0.8')": "flaky",
        "AssertionError('expected no ImportError: here')": "flaky",
        "type('Slow', (TimeoutError,), {})()": "flaky",
        "ModuleNotFoundError('x')": "failed",
        "SyntaxError('x')": "failed",
        "MemoryError()": "failed",
        "ValueError('AssertionError')": "failed",
        "AssertionError('CUDA out of memory')": "failed",
    }
    for n, error in enumerate(errors):
        repo.register(f"t{n}.py", FORMS[form].format(error))
    results = repo.run("s", *RETRY, "--continue-on-error", "--jobs", "3", status=1)
    assert dict(zip(errors, repo.statuses().values(), strict=True)) == errors
    first, second = results["t0.py"]["steps"]
    assert "first try" in (repo / "out" / first["log"]).read_text()
    assert "first try" not in repo.log("t0.py")
    assert results["t0.py"]["duration_s"] == second["duration_s"]


def test_crashes_and_our_own_limit_are_not_retried(repo):
    repo.register("a.py", "print('AssertionError: x'); os.kill(os.getpid(), 9)")
    repo.register("b.py", "print('TimeoutError: x'); time.sleep(120)")
    limits = ["--timeout-per-file", "1", "--retry-timeout-increase", "1"]
    results = repo.run("s", *RETRY, *limits, "--continue-on-error", status=1)
    assert [result["attempts"] for result in results.values()] == [1, 1]
    assert results["b.py"]["reason"] == "timed out after 2 s"


def test_attempts_are_bounded_and_patterns_can_be_changed(repo):
    repo.register("a.py", "print('NCCL error: reset'); sys.exit(1)")
    repo.write("ci.toml", "[defaults]\nretry_on = ['NCCL error']")
    result = repo.run("s", *RETRY, "--max-attempts", "3", status=1)["a.py"]
    assert (result["status"], result["attempts"]) == ("failed", 3)


def test_a_retrys_wait_holds_no_device(repo):
    repo.register("a.py", FORMS["script"].format("AssertionError"), est=2, backend="cuda")
    repo.register("b.py", backend="cuda")
    results = repo.run("s", "--devices", "0", "--enable-retry", "--retry-wait-seconds", "1")
    first, second = results["a.py"]["steps"]
    assert first["start_s"] < results["b.py"]["start_s"] < second["start_s"]
    assert second["start_s"] >= first["start_s"] + 1 and not overlap(second, results["b.py"])


def test_the_default_limit_grows_with_the_estimate():
    assert [time_limit(Suite(), seconds) for seconds in (10, 18000)] == [1800, 36000]


#: As SGLang's base class does it, and then in the two other ways of chaining.
REPLACING = """
import unittest
class Base(unittest.TestCase):
    def _callTestMethod(self, method):
        try:
            method()
        except Exception as error:
            raise Exception("retry() exceed maximum number of retries."){link}
class T(Base):
    def test_a(self):
        if not os.path.exists(__file__ + ".tried"):
            mark(__file__ + ".tried")
            raise {error}
if __name__ == "__main__":
    unittest.main()
"""
WRAPPING = """
def measure(): assert 0.7 > 0.8, "too low"
def test_a():
    try:
        measure()
    except AssertionError as error:
        raise RuntimeError("wrapped") from error
"""


def test_a_replaced_assertion_is_retried_and_is_the_one_shown(repo):
    low = "AssertionError('too low')"
    repo.register("context.py", REPLACING.format(link="", error=low))
    repo.register("cause.py", REPLACING.format(link=" from error", error=low))
    repo.register("hidden.py", REPLACING.format(link=" from None", error=low))
    repo.register("barred.py", REPLACING.format(link="", error="ImportError('no torch')"))
    repo.register("pytest_form.py", WRAPPING)
    results = repo.run("s", *RETRY, "--continue-on-error", "--jobs", "3", status=1)
    assert {name: result["attempts"] for name, result in results.items()} == {
        "barred.py": 1,
        "cause.py": 2,
        "context.py": 2,
        "hidden.py": 1,
        "pytest_form.py": 2,
    }
    for case, line in (
        (results["context.py"]["steps"][0]["cases"][0], "raise AssertionError"),
        (results["pytest_form.py"]["cases"][0], "measure()"),
    ):
        assert case["message"].startswith("AssertionError: too low")
        assert (
            (repo / case["file"])
            .read_text()
            .splitlines()[case["line"] - 1]
            .strip()
            .startswith(line)
        )


def test_a_failure_that_was_not_retried_says_why(repo):
    notes = {
        "raise ImportError('no torch')": "'ImportError: no torch' matches retry_never",
        "raise KeyError(1)": "'KeyError: 1' matches nothing in retry_on",
        "assert 0, 'CUDA out of memory'": "its log says 'CUDA out of memory'",
        "os.kill(os.getpid(), 9)": "it was killed by a signal",
        "assert 0": "it has had all of its 2 attempt(s)",
    }
    for n, source in enumerate(notes):
        repo.register(f"t{n}.py", source)
    results = repo.run("s", *RETRY, "--continue-on-error", status=1)
    for result, note in zip(results.values(), notes.values(), strict=True):
        start = "given up after attempt 2" if result["attempts"] == 2 else "not retried"
        assert result["notes"] == [f"{start}: {note}"]
        assert note in repo.output
