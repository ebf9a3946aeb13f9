"""A test has one name, however it is run."""

from tests.harness import MAIN

BASE = "import unittest\nclass Base(unittest.TestCase):\n    def test_inherited(self): pass\n"
CLASSES = """
import base, pytest, unittest
class T(base.Base):
    def test_own(self): pass
Made = type("Other", (base.Base,), {})
"""
NAMES = {"T::test_own", "T::test_inherited", "Made::test_inherited"}


def ids(results):
    return {case["test"] for result in results.values() for case in result["cases"]}


def test_unittest_pytest_and_a_lane_name_a_test_alike(repo):
    repo.write("lib/pytest.ini", "")
    repo.write("lib/tests/base.py", BASE)
    repo.write("ci.toml", "[defaults]\ncwd = 'lib/tests'\n[lanes.unit]\ncwd = 'lib'")
    expected = {f"lib/tests/test_a.py::{name}" for name in NAMES}
    for ending in ("", MAIN + "unittest.main()", MAIN + "pytest.main([__file__])"):
        repo.register("lib/tests/test_a.py", CLASSES + ending)
        assert ids(repo.run("s")) == expected
    assert ids(repo.run("unit", command="lane")) == expected


def test_parameters_and_failed_set_ups_are_named_too(repo):
    broken = "class T(unittest.TestCase):\n    @classmethod\n    def setUpClass(c): 1/0\n    def test_a(self): pass"
    repo.register("test_class.py", f"import unittest\n{broken}{MAIN}unittest.main()")
    repo.register("test_import.py", "import absent_module\ndef test_a(): pass")
    repo.register(
        "test_x.py",
        "import pytest\n@pytest.mark.parametrize('n', ['a.b::c/d'])\ndef test_x(n): pass",
    )
    named = {"test_import.py", "test_x.py::test_x[a.b::c/d]"}
    assert ids(repo.run("s", "--continue-on-error", status=1)) == {*named, "test_class.py::T"}
    repo.write("ci.toml", "[lanes.unit]\nargs = ['--continue-on-collection-errors']")
    assert ids(repo.run("unit", command="lane", status=1)) == {*named, "test_class.py::T::test_a"}


def test_a_retried_attempt_keeps_its_cases_and_the_flaky_test_is_named(repo):
    shaky = "def test_shaky():\n    if not os.path.exists('once'): mark('once'); assert 0"
    repo.register("a.py", f"def test_steady(): pass\n{shaky}")
    result = repo.run("s", "--enable-retry", "--retry-wait-seconds", "0")["a.py"]
    first, second = result["steps"]
    assert [case["status"] for case in first["cases"]] == ["passed", "failed"]
    assert (first["cause"], second["cause"], result["cause"]) == ("tests_failed", None, None)
    assert [case["test"] for case in result["cases"] if case.get("flaky")] == ["a.py::test_shaky"]
