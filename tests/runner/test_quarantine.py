"""A quarantined test still runs and is shown, but its failure is not red."""

from xml.etree import ElementTree

import pytest

from ci_toolkit.inside.probing.id_patterns import matcher
from tests.harness import MAIN

CASE = "import unittest\nclass T(unittest.TestCase):\n    def test_flaky(self): assert 0\n    def test_other(self): {}"
PLAIN = "def test_flaky(): assert 0\ndef test_other(): {}"


def entry(test, more=""):
    return f"[[quarantine]]\ntest = '{test}'\nreason = 'flaky on H20'\n{more}\n"


@pytest.mark.parametrize(
    ("pattern", "test", "matches"),
    [
        ("a.py::test_x", "a.py::test_x[3]", True),
        ("a.py::test_x", "a.py::test_xy", False),
        ("a.py::test_x[3]", "a.py::test_x[3]", True),
        ("a.py::test_x[3]", "a.py::test_x3", False),
        ("a.py::test_x*", "a.py::test_xy[a]", True),
        ("a.py::T", "a.py::T::test_x", True),
        ("t/", "t/a.py::test_x", True),
        ("a.py", "t/a.py::test_x", False),
    ],
)
def test_a_pattern_names_a_test_or_what_holds_it(pattern, test, matches):
    assert bool(matcher((pattern,))(test)) == matches


def test_in_a_suite_it_hides_only_its_own_failure_even_with_failfast(repo):
    for name, other in (("good", "pass"), ("bad", "1/0")):
        repo.register(f"case_{name}.py", CASE.format(other) + MAIN + "unittest.main()")
        repo.register(f"plain_{name}.py", PLAIN.format(other))
    repo.register("crashes.py", "def test_flaky(): os.abort()\ndef test_other(): pass")
    repo.register("whole.py", "os.abort()")
    repo.write(
        "ci.toml",
        "[defaults]\nargs = ['-f']\njobs = 3\n" + entry("*::test_flaky") + entry("whole.py"),
    )
    results = repo.run("s", "--continue-on-error", status=1)
    quarantined = {id for id, result in results.items() if result["status"] == "quarantined"}
    assert quarantined == {"case_good.py", "plain_good.py", "whole.py"}
    for id in ("case_good.py", "plain_good.py"):
        assert [(c["status"], c.get("quarantined")) for c in results[id]["cases"]] == [
            ("failed", True),
            ("passed", None),
        ]
    repo.run("s", "-k", "good")
    assert "quarantined plain_good.py: 1 passed, 1 failed: plain_good.py::test_flaky" in repo.output
    junit = ElementTree.parse(repo / "out/junit.xml").getroot()
    assert (junit.get("failures"), junit.get("skipped")) == ("0", "2")


@pytest.mark.parametrize("flags", [[], ["--spread", "--jobs", "1"]], ids=["ordinary", "spread"])
def test_in_a_lane_it_counts_until_its_date(repo, flags):
    repo.write("test_a.py", PLAIN.format("pass"))
    repo.write(
        "ci.toml",
        "[lanes.unit]\nargs = ['-x']\n" + entry("test_a.py::test_fl*", "until = 2999-01-01"),
    )
    (result,) = repo.run("unit", *flags, command="lane").values()
    assert (
        result["status"] == "quarantined" and "PASSED unit: 1 passed, 1 quarantined" in repo.output
    )
    repo.write("ci.toml", "[lanes.unit]\n" + entry("test_a.py::test_fl*", "until = 2020-01-01"))
    repo.run("unit", *flags, command="lane", status=1)


def test_check_and_history_name_the_entries_that_can_go(repo):
    repo.register(
        "test_a.py",
        "import unittest\nclass T(unittest.TestCase):\n    def test_a(self): pass"
        + MAIN
        + "unittest.main()",
    )
    repo.write(
        "ci.toml",
        entry("test_*.py::T")
        + entry("test_a.py::old", "until = 2020-01-01")
        + entry("gone.py::test_a"),
    )
    output = repo.cli("check", status=1)
    assert "ci.toml:6: the quarantine of test_a.py::old ended on 2020-01-01" in output
    assert "ci.toml:10: the quarantine names gone.py::test_a, but there is no gone.py" in output
    assert "2 finding(s)" in output
    for _ in range(3):
        assert repo.json("history")["passing_in_quarantine"] == []
        repo.run("s")
    assert "3 in a row  s  test_a.py::T::test_a" in repo.cli("history")
