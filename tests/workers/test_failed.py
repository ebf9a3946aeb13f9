"""--failed forgets a failure only when that test has passed."""

import sqlite3
from contextlib import closing

import pytest

from tests.workers.driving import spread

CONFTEST = """
import os
def pytest_addoption(parser): parser.addoption("--all", action="store_true")
def pytest_configure(config): config.addinivalue_line("markers", "slow")
def pytest_generate_tests(metafunc):
    if "size" in metafunc.fixturenames:
        metafunc.parametrize("size", [1, 99] if metafunc.config.option.all else [1])
def pytest_collection_modifyitems(items):
    items[:] = [i for i in items if not (os.environ.get("QUICK") and "slow" in i.keywords)]
"""
TESTS = """
import os, pytest
if os.environ.get("NO_GPU"): pytest.skip(allow_module_level=True)
@pytest.mark.slow
def test_slow(): assert os.path.exists("fixed")
def test_size(size): assert size < 9 or os.path.exists("fixed")
"""
FAILED = ["test_a.py::test_slow", "test_a.py::test_size[99]"]


def run(repo, *arguments, **options):
    return list(spread(repo, "--jobs", "1", *arguments, **options))


def test_no_run_that_leaves_a_failed_test_out_clears_it(repo):
    repo.write("conftest.py", CONFTEST)
    repo.write("test_a.py", TESTS)
    run(repo, "--all", status=1)
    for arguments, env in [
        (["-m", "not slow"], {}),
        (["-qk", "size"], {}),
        ([], {"PYTEST_ADDOPTS": "-m 'not slow'"}),
        ([], {"QUICK": "1"}),
        ([], {"NO_GPU": "1"}),
        (["--failed", "-m", "not slow"], {}),
    ]:
        run(repo, *arguments, env=env)
        assert run(repo, "--failed", "--all", status=1) == FAILED, (arguments, env)
    repo.write("fixed", "")
    assert run(repo, "--failed", "--all") == FAILED
    assert run(repo, "--failed", "--all") == [] and "no test failed last time" in repo.output


@pytest.mark.parametrize("broken", ["assert n", "import absent"])
def test_a_failure_that_is_gone_runs_nothing_once_its_file_has_passed(repo, broken):
    source = "import pytest\n@pytest.mark.parametrize('n', [{}])\ndef test_n(n): assert n\n"
    repo.write("test_a.py", source.format(0) + ("" if broken == "assert n" else broken))
    run(repo, status=1)
    repo.write("test_a.py", source.format("11") + "def test_other(): pass")
    assert "test_a.py::test_n[11]" in run(repo, "--failed")
    run(repo)
    assert run(repo, "--failed") == []


@pytest.mark.parametrize("file", ["test_a.py", "test_b.py", "test_new.py"])
@pytest.mark.parametrize("source", ["--failed", "--failed-from=out"])
def test_after_a_failed_test_is_renamed_or_moved_everything_runs(repo, file, source):
    repo.write("test_a.py", "def test_old(): assert 0\ndef test_other(): assert 0")
    repo.write("test_b.py", "def test_b(): pass\n")
    run(repo, status=1)
    repo.write("test_a.py", "def test_other(): pass\n")
    with (repo / file).open("a") as tests:
        tests.write("def test_new(): assert 0")
    assert len(run(repo, source, status=1)) == 3


def test_a_run_of_only_its_old_file_does_not_clear_a_test_that_has_moved(repo):
    repo.write("test_a.py", "def test_moves(): assert 0\ndef test_stays(): pass")
    run(repo, status=1)
    repo.write("test_a.py", "def test_stays(): pass")
    repo.write("test_b.py", "def test_moves(): assert 0")
    run(repo, "test_a.py")
    assert "test_b.py::test_moves" in run(repo, "--failed", status=1)


def test_a_deleted_file_is_forgotten_once_everything_has_passed(repo):
    repo.write("test_a.py", "def test_a(): assert 0")
    repo.write("test_b.py", "def test_b(): pass")
    run(repo, status=1)
    assert run(repo, "--failed", "test_b.py") == ["test_b.py::test_b"]
    (repo / "test_a.py").unlink()
    assert run(repo, "--failed") == ["test_b.py::test_b"]
    assert run(repo, "--failed") == []


def test_a_failure_of_the_session_stays_until_its_files_have_passed_together(repo):
    check = "assert not ({'A', 'B'} <= os.environ.keys()) or os.path.exists('fixed')"
    repo.write("conftest.py", f"import os\ndef pytest_sessionfinish(): {check}")
    for name in "AB":
        repo.write(f"test_{name}.py", f"import os\ndef test_it(): os.environ['{name}'] = '1'")
    run(repo, status=1)
    for name in "AB":
        run(repo, f"test_{name}.py")
    assert len(run(repo, "--failed", status=1)) == 2
    repo.write("fixed", "")
    assert len(run(repo, "--failed")) == 2
    assert run(repo, "--failed") == []


@pytest.mark.parametrize("command", [["pytest"], ["run", "s"]])
@pytest.mark.parametrize("trouble", ["busy", "not UTF-8", "another column"])
def test_a_red_run_that_the_history_has_lost_runs_again(repo, command, trouble):
    repo.write("ci.toml", "[suites.s]\nfiles = ['.']\nbackend = 'cpu'\ncontinue_on_error = true")
    repo.write("test_a.py", "import os\ndef test_a(): assert not os.path.exists('broken')")
    repo.write("test_b.py", "def test_b(): pass")
    repo.cli(*command)
    repo.write("broken", "")
    path = repo / ".ci-toolkit/history.sqlite"
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE" if trouble == "busy" else "SELECT 1")
        repo.cli(*command, status=1)
    old, new = (
        (b"CREATE TABLE", b"CREATE \xffABLE") if "UTF" in trouble else (b"device_s", b"devize_s")
    )
    if trouble != "busy":
        path.write_bytes(path.read_bytes().replace(old, new))
        assert "it was set aside" in repo.cli("history")
    repo.cli(*command, "test_b.py")
    assert "1 failed" in repo.cli(*command, "--failed", status=1)
    (repo / "broken").unlink()
    repo.cli(*command, "--failed")
    assert "1 passed" not in repo.cli(*command, "--failed")
