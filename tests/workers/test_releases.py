"""Every minor release of pytest that we support, with warnings as errors."""

import pytest

from tests.environments import RELEASES, TOO_OLD
from tests.workers.driving import with_plugins
from tests.workers.test_plugins import outcomes

SOURCE = """
import os, warnings, pytest
@pytest.fixture(scope="session", params="ab")
def wide(request): yield request.param
@pytest.fixture
def broken():
    yield
    1 / 0
def test_wide(wide, tmp_path): pass
def test_fails(): assert 1 == 2
def test_warns(): warnings.warn("old", DeprecationWarning)
def test_teardown(broken): pass
def test_crashes(): os.getenv("CRASH") and os.abort(); assert 0
@pytest.mark.xfail
def test_xfail(): assert 0
def test_left_out(): pass
"""


@pytest.mark.parametrize("release", RELEASES)
def test_outcomes_are_pytests(repo, release):
    python = with_plugins(repo, environment=release)
    repo.write("pytest.ini", "[pytest]\nfilterwarnings = error\naddopts = --junitxml=j.xml -k 'not left_out'")  # fmt: skip
    repo.write("test_a.py", SOURCE)
    repo.write("test_b.py", "import pytest\npytest.skip(allow_module_level=True)")

    def run(*words, **options):
        (repo / "j.xml").unlink(missing_ok=True)
        output = repo.cli(*words, status=1, **options)
        (summary,) = (line for line in output.splitlines() if " deselected, " in line)
        return summary.strip("= ").partition(" in ")[0], outcomes(repo / "j.xml")

    expected = run("-m", "pytest", program=python)
    assert run("pytest", "-n", "0") == expected
    assert run("pytest", "-n", "0", env={"CRASH": "1"}) == expected
    assert run("pytest", "-n", "2") == expected
    assert "/ 4 selected" in repo.cli("pytest", "-n", "0", "--failed", status=1)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_older_one_is_refused_in_one_line(repo, workers):
    with_plugins(repo, environment=TOO_OLD)
    repo.write("test_a.py", "def test_it(): pass")
    output = repo.cli("pytest", "-n", workers, status=2)
    assert output.endswith("has pytest 7.3.2, but 7.4 or later is needed. Upgrade it.\n")
    assert "Traceback" not in output
