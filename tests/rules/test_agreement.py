"""One table of failures, run through a suite, an ordinary lane and `ci-toolkit pytest`."""

from typing import NamedTuple

import pytest

from tests.harness import Repo

pytestmark = pytest.mark.xdist_group("agreement")

HEAD = """
import os, signal, sys, time, unittest, pytest
def first():
    '''Counts the attempts, and says whether this is the first.'''
    with open(os.environ["TRIES"] + os.path.basename(__file__), "a") as tries:
        tries.write("x")
        return tries.tell() == 1
class Slow(TimeoutError): pass
"""
CONFIG = """
[defaults]
backend = "cpu"
files = ["test_*.py"]
jobs = 2
timeout = 15
retry_timeout_increase = 0
continue_on_error = true
[suites.s]
[lanes.unit]
timeout = 15
[[quarantine]]
test = "test_quarantined.py::test_it"
reason = "known"
[[quarantine]]
test = "test_quarantined_crash.py::test_it"
reason = "known"
"""
RETRY = ["--enable-retry", "--retry-wait-seconds", "0"]


class Kind(NamedTuple):
    source: str
    #: With retry on, in a suite and under `ci-toolkit pytest`.
    status: str
    attempts: int = 1
    #: The same for `ci-toolkit pytest`, where the docs say that it differs.
    spread: tuple[str, int] | None = None


def once(statement):
    """A test that does this on its first attempt, and would pass on its second."""
    return f"def test_it():\n    if first(): {statement}"


def in_fixture(body):
    return f"@pytest.fixture\ndef it():\n    {body}\ndef test_it(it): pass"


KINDS = {
    "passes": Kind(once("pass"), "passed"),
    "skips": Kind(once("pytest.skip('no')"), "skipped"),
    "expected_failure": Kind("@pytest.mark.xfail\n" + once("assert 0"), "skipped"),
    "strict_xpass": Kind("@pytest.mark.xfail(strict=True)\n" + once("pass"), "failed"),
    "assertion": Kind(once("assert 0"), "flaky", 2),
    "lasting_assertion": Kind("def test_it(): first(); assert 0", "failed", 2),
    "pytest_fail": Kind(once("pytest.fail('no')"), "flaky", 2),
    "unittest_assertion": Kind("class T(unittest.TestCase):\n    def test_it(self): self.assertFalse(first())", "flaky", 2),
    "timeout_error": Kind(once("raise TimeoutError"), "flaky", 2),
    "its_subclass": Kind(once("raise Slow"), "flaky", 2),
    "wrapped_assertion": Kind(once("raise Exception('retried') from AssertionError()"), "flaky", 2),
    "value_error": Kind(once("raise ValueError"), "failed"),
    "import_error": Kind(once("import absent"), "failed"),
    "assertion_from_import_error": Kind(once("raise AssertionError from ImportError()"), "failed"),
    "memory_error": Kind(once("raise MemoryError"), "failed"),
    "out_of_memory_raised": Kind(once("assert 0, 'the server ran out' + ' of memory'"), "failed"),
    "out_of_memory_printed": Kind(once("print('CUDA out', 'of memory'); raise TimeoutError"), "failed"),
    "out_of_memory_in_a_child": Kind(once("os.system('echo CUBLAS_STATUS_ALLOC' + '_FAILED >&2'); assert 0"), "failed"),
    "memory_only_mentioned": Kind(once("print('so as not to run out of memory'); assert 0"), "flaky", 2),
    "device_fault": Kind(once("raise RuntimeError('CUDA error: misaligned address')"), "failed"),
    "fails_then_skips": Kind("def test_it(): assert not first(); pytest.skip()", "failed", 2),
    "fails_then_skips_beside_a_pass": Kind("def test_it(): assert not first(); pytest.skip()\ndef test_other(): pass", "failed", 2),
    "fails_then_crashes": Kind("def test_it(): assert not first(); os.abort()", "failed", 2),
    "setup_assertion": Kind(in_fixture("assert not first()"), "flaky", 2),
    "setup_error": Kind(in_fixture("first() and 1 / 0"), "failed"),
    "teardown_assertion": Kind(in_fixture("yield; assert not first()"), "flaky", 2),
    "teardown_error": Kind(in_fixture("yield; first() and 1 / 0"), "failed"),
    "system_exit": Kind(once("sys.exit(0)"), "failed"),
    "leaves_with_0": Kind(once("os._exit(0)"), "failed"),
    "pytest_exit": Kind(once("pytest.exit('enough', returncode=0)"), "failed"),
    "aborts": Kind(once("os.abort()"), "failed"),
    "is_killed": Kind(once("os.kill(os.getpid(), signal.SIGKILL)"), "failed"),
    "hangs": Kind(once("time.sleep(60)"), "timeout"),
    "quarantined": Kind(once("assert 0"), "quarantined"),
    "quarantined_crash": Kind(once("os.abort()"), "failed", spread=("quarantined", 1)),
    "assertion_on_import": Kind("if first(): raise AssertionError('no')\ndef test_it(): pass", "flaky", 2, spread=("failed", 1)),
}  # fmt: skip


def project(folder):
    repo = Repo(folder / "repo", folder / "leases")
    repo.write("ci.toml", CONFIG)
    for name, kind in KINDS.items():
        repo.write(f"test_{name}.py", HEAD + kind.source)
    repo.env["TRIES"] = f"{folder}/tries-"
    return repo


def outcome(repo, name):
    result, tries = repo.results()[f"test_{name}.py"], repo.root.parent / f"tries-test_{name}.py"
    # Each new worker imports every file, so the count of imports is no count of attempts.
    assert name.endswith("on_import") or len(tries.read_text()) == result["attempts"]
    return result["status"], result["attempts"]


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    repo = project(tmp_path_factory.mktemp("suite"))
    repo.run("s", *RETRY, status=1)
    return repo


@pytest.fixture(scope="module")
def spread(tmp_path_factory):
    repo = project(tmp_path_factory.mktemp("spread"))
    flags = ["--jobs", "2", "--test-timeout", "15", "--continue-on-collection-errors"]
    repo.run(*flags, *RETRY, command="pytest", status=1)
    return repo


@pytest.mark.parametrize("name", KINDS)
def test_a_suite_and_the_pytest_command_give_the_same_verdict_and_retries(suite, spread, name):
    kind = KINDS[name]
    assert outcome(suite, name) == (kind.status, kind.attempts)
    assert outcome(spread, name) == (kind.spread or (kind.status, kind.attempts))


@pytest.mark.parametrize("name", KINDS)
def test_an_ordinary_lane_gives_the_verdict_of_the_first_attempt(tmp_path, name):
    repo, kind = project(tmp_path), KINDS[name]
    expected = "failed" if kind.attempts > 1 else kind.status
    is_red = expected in ("failed", "timeout")
    (result,) = repo.run("unit", "--", f"test_{name}.py", command="lane", status=is_red).values()
    assert (result["status"], result["attempts"]) == (expected, 1)
