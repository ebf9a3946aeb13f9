"""A lane without `spread` runs as one worker when it is asked for what needs one."""

import sys

import pytest

from tests.lanes.test_probed import through_uv
from tests.workers.driving import cases, write_tests

NOTES = "print(os.environ['CUDA_VISIBLE_DEVICES'], file=open('devices', 'a'))"
FLAKY = "os.path.exists('once') or (open('once', 'w'), pytest.fail())"


def ran(repo, *flags, status=0):
    repo.run("unit", *flags, command="lane", status=status)
    return {case["test"].rpartition("::")[2]: case["status"] for case in cases(repo)}


@pytest.mark.parametrize(("devices", "seen"), [("'all'", "0,1,2"), ("2", "0,1")])
@pytest.mark.parametrize("way", [lambda repo: "", through_uv], ids=["plain", "uv"])
def test_it_has_limits_and_retries_and_all_of_its_devices(repo, devices, seen, way):
    keys = "test_timeout = 3\nenable_retry = true\nretry_wait_seconds = 0\nargs = ['-n', '0']"
    repo.write("ci.toml", f"[lanes.unit]\ndevices = {devices}\n{keys}\n{way(repo)}")
    write_tests(repo, "test_a.py", f"{NOTES}; pytest.skip()", FLAKY, "time.sleep(60)")
    outcomes = ran(repo, "--devices", "0,1,2", status=1)
    assert list(outcomes.values()) == ["skipped", "passed", "failed"]
    assert (repo / "devices").read_text() == f"{seen}\n"


@pytest.mark.parametrize("flags", [["--failed"], ["--failed-from", "first"]])
def test_failed_reads_an_ordinary_run(repo, flags):
    repo.write("ci.toml", "[lanes.unit]")
    write_tests(repo, "test_a.py", "pass", "assert os.path.exists('fixed')")
    write_tests(repo, "test_b.py", "pass")
    repo.cli("lane", "unit", "--out", "first", status=1)
    assert ran(repo, *flags, status=1) == {"test_1": "failed"}
    repo.write("fixed", "")
    repo.cli("lane", "unit", "--out", "first")
    assert ran(repo, *flags) == {} and "no test failed last time" in repo.output


@pytest.mark.parametrize("flags", [["--failed"], ["--failed-from", "first"]])
@pytest.mark.parametrize(
    ("first", "words", "conftest"),
    [
        ("assert 0", ["-x"], ""),
        ("os.abort()", [], ""),
        ("assert 0", [], "@pytest.fixture(scope='session', autouse=True)\ndef wide(): yield; 1 / 0"),
        ("pass", [], "def pytest_sessionfinish(session): session.exitstatus = 1"),
    ],
    ids=["stopped", "crash", "teardown", "status"],
)  # fmt: skip
def test_after_a_run_that_its_tests_do_not_explain_all_run(repo, flags, first, words, conftest):
    repo.write("ci.toml", "[lanes.unit]")
    repo.write("conftest.py", f"import pytest\n{conftest}")
    write_tests(repo, "test_a.py", "pass", first, "pass")
    repo.cli("lane", "unit", "--out", "first", "--", *words, status=1)
    repo.write("conftest.py", "")
    write_tests(repo, "test_a.py", "pass", "pass", "pass")
    assert len(ran(repo, *flags)) == 3 and "every test runs, since" in repo.output


def test_it_reuses_passes(repo):
    repo.write("ci.toml", "[lanes.unit]\nreuse = 'exact'")
    write_tests(repo, "test_a.py", "pass")
    repo.write(".gitignore", "out\n__pycache__\n.pytest_cache")
    repo.commit()
    assert len(ran(repo)) == 1 and not ran(repo) and repo.statuses() == {"test_a.py": "reused"}
    assert len(ran(repo, "--reuse", "off")) == 1 and list(repo.results()) == ["unit"]


@pytest.mark.parametrize(
    ("keys", "addopts", "words"),
    [
        ("test_timeout = 5\nargs = ['-n', '2']", "", "pytest-xdist"),
        ("enable_retry = true", "-n auto", "pytest-xdist"),
        ("reuse = 'exact'\npython = './ranks.sh'", "", "starts torchrun"),
        ("spread = true\npython = './ranks.sh'", "", "starts torchrun"),
        ("exclusive = ['a.py']", "", "set spread = true"),
    ],
)
def test_what_cannot_work_is_refused_before_it_reaches_a_runner(repo, keys, addopts, words):
    repo.write("ci.toml", f"[lanes.unit]\n{keys}")
    repo.write("pytest.ini", f"[pytest]\naddopts = {addopts}")
    repo.write("ranks.sh", '#!/bin/sh\nexec torchrun --nproc-per-node 2 "$@"', executable=True)
    assert words in repo.dispatch("check", status=1)
    assert words in repo.dispatch("workflow", status=2)
    assert words in repo.dispatch("lane", "unit", "--dry-run", status=2)


@pytest.mark.parametrize("line", ["# torchrun x", "/opt/torchrun/python", "mpirun -n 1 python"])
def test_a_wrapper_that_starts_one_process_is_accepted(repo, line):
    repo.write("ci.toml", "[lanes.unit]\ntest_timeout = 5\npython = './one.sh'")
    repo.write("one.sh", f'#!/bin/sh\n{line} "$@"', executable=True)
    assert "1 pytest process" in repo.dispatch("lane", "unit", "--dry-run")


def test_ranks_that_no_text_foretells_are_refused_when_they_start(repo):
    repo.write("ci.toml", "[lanes.unit]\ntest_timeout = 60\npython = './two.sh'")
    twice = f'#!/bin/sh\n"{sys.executable}" "$@" &\n"{sys.executable}" "$@"\nwait'
    repo.write("two.sh", twice, executable=True)
    write_tests(repo, "test_a.py", "time.sleep(20)")
    assert "has started several processes" in repo.cli("lane", "unit", status=2)


def test_a_dry_run_shows_the_time_limits(repo):
    repo.write("ci.toml", "[lanes.unit]\ntimeout = 890")
    assert "time limit: 890 s for all tests\n" in repo.dispatch("lane", "unit", "--dry-run")
    assert "and 9 s for each test" in repo.dispatch(
        "lane", "unit", "--dry-run", "--test-timeout", 9
    )
