"""The text parsers, on what real pytest and unittest print."""

import subprocess
import sys

import pytest

from ci_toolkit.model.result import Counts
from ci_toolkit.parsers import parse
from tests.harness import linux_only
from tests.stand_ins.github import actions_log

PYTEST = """
import pytest
@pytest.mark.parametrize("text", ["a b", "[x] - PASSED"])
def test_passes(text): print("chatter")
@pytest.mark.parametrize("text", ["c - d"])
def test_fails(text): assert [1] == [2]
@pytest.fixture
def broken(): raise OSError
def test_error(broken): pass
def test_skips(): pytest.skip("no (gpu)")
@pytest.mark.xfail
def test_xfail(): assert 0
@pytest.mark.xfail
def test_xpass(): pass
"""
UNITTEST = """
import unittest
class T(unittest.TestCase):
    def test_passes(self): pass
    def test_documented(self):
        "It has a docstring."
    def test_chatty(self): print("chatter")
    def test_fails(self):
        for n in range(3):
            with self.subTest(n=n): self.fail()
    def test_error(self): 1 / 0
    def test_skips(self): self.skipTest("no gpu")
    @unittest.expectedFailure
    def test_xfail(self): self.fail()
class Broken(unittest.TestCase):
    @classmethod
    def setUpClass(cls): 1 / 0
    def test_never(self): pass
"""


def output_of(repo, *command):
    done = subprocess.run(
        [sys.executable, "-u", "-m", *command],
        cwd=repo.root,
        env=repo.env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return done.stdout


@pytest.mark.parametrize(
    "flags", ["", "-q", "-v", "-v -s", "-rA", "-v -rA --color=yes", "-v -p xdist -n 2", "-q -rN"]
)
def test_pytest_output_gives_the_same_counts_in_every_style(repo, flags):
    repo.write("my tests/test_a.py", PYTEST)
    repo.write("test_broken.py", "import absent_module")
    text = output_of(repo, "pytest", "--continue-on-collection-errors", *flags.split())
    for content in (
        b"\0" * 9 + b"\n" + text.encode(),
        text.encode(),
        actions_log(*text.splitlines()),
        text.encode("utf-16"),
    ):
        parsed = parse(repo.write("log", content))
        assert parsed.counts == Counts(passed=3, failed=1, error=2, skipped=2), text
    named = {case.id: case.status for case in parsed.cases}
    if "-rN" not in flags:
        assert named["my tests/test_a.py::test_fails[c - d]"] == "failed"
        assert named["test_broken.py"] == "error"
    if "-v" in flags or "-rA" in flags:
        assert named["my tests/test_a.py::test_passes[[x] - PASSED]"] == "passed"


def test_what_a_failing_test_printed_is_not_counted(repo):
    inner = "=== test session starts ===\\nb.py::test_x FAILED\\n=== 1 failed in 0.1s ==="
    repo.write("test_a.py", f"def test_a():\n    print('{inner}')\n    assert 0")
    assert parse(repo.write("log", output_of(repo, "pytest", "-v"))).counts == Counts(failed=1)


@pytest.mark.parametrize("ending", ["{} passed in 0.1s", "Ran {} tests in 0.1s\nOK"])
def test_an_absurd_count_is_no_closing_line(repo, ending):
    log = repo.write("log", ending.format("9" * 5000) + "\n1 failed in 0.1s\n")
    assert parse(log).counts == Counts(failed=1)


def test_a_session_that_was_cut_short_is_an_error(repo):
    repo.write("test_a.py", "import os\ndef test_a(): pass\ndef test_b(): os._exit(0)")
    parsed = parse(repo.write("log", output_of(repo, "pytest", "-v")))
    assert [(case.id, case.status) for case in parsed.cases] == [
        ("test_a.py::test_a", "passed"),
        ("test_a.py::test_b", "error"),
    ]


@pytest.mark.parametrize("flags", [[], ["-v"]])
def test_unittest_output_gives_the_same_counts_in_every_style(repo, flags):
    repo.write("test_a.py", UNITTEST)
    parsed = parse(repo.write("log", output_of(repo, "unittest", *flags) * 2))
    assert parsed.counts == Counts(passed=6, failed=2, error=4, skipped=4)
    assert ("test_a.T.test_fails", "failed") in [(case.id, case.status) for case in parsed.cases]


def test_timing_lines_are_found_in_a_raw_actions_log(repo):
    log = actions_log("\x1b[32mfilename='/w/é.py', elapsed=120, estimated_time=100\x1b[0m")
    log += (
        b"\xff\xfe"
        + b"x" * 3_000_000
        + b" filename='/w/it\\'s.py', elapsed=3, suite='s', status='failed'\r"
    )
    log += b'unit (1)\tRun\t2026-01-02T03:04:06.0Z filename="/w/o\'k.py", elapsed=4,'
    repo.write("job.txt", log)
    first, second, third = repo.json("parse", "job.txt")["timings"]
    assert (first["file"], first["elapsed"], first["estimated_time"]) == ("/w/é.py", 120, 100)
    assert (second["file"], second["suite"], second["status"]) == ("/w/it's.py", "s", "failed")
    assert (third["file"], third["job"], third["at"]) == ("/w/o'k.py", "unit (1)", 1767323046)


@linux_only
def test_json_that_cannot_be_written_is_an_error(repo):
    repo.write("log", "1 passed in 0.1s\n")
    output = repo.cli("-c", "ci-toolkit parse log --json >/dev/full", program="sh", status=3)
    assert "No space" in output


RERUNS = """
import os
def test_flaky():
    first = not os.path.exists("tried")
    open("tried", "w")
    assert not first
def test_broken(): assert 0
def test_fine(): pass
"""
SUBTESTS = """
import unittest
class T(unittest.TestCase):
    def test_two_fail(self):
        for n in range(3):
            with self.subTest("a [label]", n=n): assert n == 0
    def test_fine(self):
        with self.subTest(n=1): pass
def test_fixture(subtests):
    with subtests.test(n=1): assert 0
"""


def test_a_rerun_test_counts_once_in_text_and_in_junit(repo):
    repo.write("test_a.py", RERUNS)
    flags = ["-v", "-p", "pytest_rerunfailures", "--reruns", "2", "--junitxml", "r.xml"]
    log = repo.write("a.log", output_of(repo, "pytest", *flags).encode())
    assert parse(log).counts == parse(repo / "r.xml").counts == Counts(passed=2, failed=1)
    assert [case.id for case in parse(repo / "r.xml").cases if case.flaky] == ["test_a::test_flaky"]


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests came with pytest 9")
@pytest.mark.parametrize("flags", ["", "-v", "-q -rA", "-v -p xdist -n 2"])
def test_a_test_with_failed_subtests_has_failed_once(repo, flags):
    repo.write("test_a.py", SUBTESTS)
    parsed = parse(repo.write("a.log", output_of(repo, "pytest", *flags.split()).encode()))
    assert parsed.counts == Counts(passed=1, failed=2)
    assert {case.id for case in parsed.cases if case.red} == {
        "test_a.py::T::test_two_fail",
        "test_a.py::test_fixture",
    }


@pytest.mark.parametrize("prefix", ["[2026-01-02T03:04:05Z] ", "\x1b_bk;t=1767323045000\x07"])
def test_buildkites_prefixes_change_nothing_but_the_time(repo, prefix):
    repo.write("test_a.py", PYTEST)
    repo.write("case.py", UNITTEST)
    text = output_of(repo, "pytest", "-v") + output_of(repo, "unittest", "-v", "case")
    text += "filename='/ci/a.py', elapsed=12, estimated_time=1\n"
    plain = parse(repo.write("plain.log", text.encode()))
    stamped = "".join(f"{prefix}{line}\r\n" for line in text.splitlines())
    parsed = parse(repo.write("stamped.log", stamped.encode()))
    assert (parsed.counts, parsed.cases) == (plain.counts, plain.cases) and plain.counts.failed
    assert [(timing.elapsed, timing.at) for timing in parsed.timings] == [(12, 1767323045)]
