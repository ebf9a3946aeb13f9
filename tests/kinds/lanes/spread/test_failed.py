"""--failed forgets a failure only when that test has passed."""

import pytest

from tests.kinds.lanes.spread.driving import spread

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
