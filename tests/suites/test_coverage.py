"""A coverage limit is for all of a suite's files together."""

import pytest

from tests.environments import python_of


@pytest.fixture
def suite(repo):
    del repo.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"]
    python = python_of("pytest9")
    repo.write("pkg/__init__.py", "def a():\n    return 1\ndef b():\n    return 2\n")
    for name in "ab":
        repo.write(f"t/test_{name}.py", f"import pkg\ndef test_it(): pkg.{name}()")
    repo.write(".gitignore", ".coverage*\n__pycache__\n")
    repo.write(
        "pyproject.toml",
        "[tool.pytest.ini_options]\naddopts = '--cov=pkg'\n[tool.coverage.report]\nfail_under = 100",
    )
    repo.write(
        "ci.toml",
        f"[suites.s]\nfiles = ['t']\nbackend = 'cpu'\njobs = 2\nreuse = 'exact'\npython = '{python}'",
    )
    return repo


def miss_a_line(repo):
    repo.write("t/test_b.py", "def test_it(): pass")


def test_the_whole_suite_meets_the_limit_or_is_red(suite):
    suite.run("s")
    assert {result["status"] for result in suite.run("s").values()} == {"passed"}
    miss_a_line(suite)
    suite.run("s", status=1)
    assert suite.report()["problems"] == ["the coverage is 75.00%, and its limit is 100%"]
    suite.run("t/test_a.py")
    assert "is not applied" in suite.report()["warnings"][0]


def test_parts_leave_the_limit_to_merge(suite):
    for n in (1, 2):
        assert "left to `merge`" in suite.cli("run", "s", "--part", f"{n}/2", "--out", f"parts/{n}")
    suite.cli("merge", "parts")
    miss_a_line(suite)
    suite.cli("run", "s", "--part", "2/2", "--out", "parts/2")
    assert "the coverage is 75.00%" in suite.cli("merge", "parts", status=1)
