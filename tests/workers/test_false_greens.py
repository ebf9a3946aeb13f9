"""Runs that plain pytest fails, and that a runner with several processes could easily pass."""

import os
import shlex
import signal

import pytest

from tests.harness import alive
from tests.workers.driving import (
    MEET,
    cases,
    paste,
    spread,
    with_plugins,
    write_tests,
)

RETRY = ("--enable-retry", "--retry-wait-seconds", "0")
FAILS_TO_END = "import pytest\n@pytest.fixture(scope='{}', autouse=True)\ndef wide():\n    yield\n    assert {}"
FLAKY = "first = not os.path.exists('once'); open('once', 'w'); assert not first"
DEVICE = "os.environ['CUDA_VISIBLE_DEVICES']"


def test_last_failed_knows_the_failures_of_all_workers(repo):
    for name in "ab":
        write_tests(repo, f"test_{name}.py", "meet(); assert 0", "pass", head=MEET)
    spread(repo, "--jobs", 2, status=1)
    write_tests(repo, "test_a.py", "pass", "pass")
    expected = {"test_a.py::test_0": "passed", "test_b.py::test_0": "failed"}
    assert spread(repo, "--jobs", 2, "--lf", status=1) == expected


def test_a_flag_that_both_know_stops_the_run_and_both_forms_work(repo):
    repo.write("conftest.py", "def pytest_addoption(parser): parser.addoption('--backend')")
    repo.write("test_a.py", "def test_it(request): assert request.config.option.backend is None")
    output = repo.cli("pytest", "--jobs", 1, "--backend", "cpu", "test_a.py", status=2)
    theirs, ours = (line.partition(": ")[2].strip() for line in output.splitlines()[-2:])
    assert theirs == "ci-toolkit pytest --jobs 1 -- --backend cpu test_a.py"
    assert "1 failed" in paste(repo, theirs, 1) and "1 passed" in paste(repo, ours, 0)
    assert "put it after --" in repo.dispatch("pytest", "--backend", "eager", status=3)


@pytest.mark.parametrize("flag", ["--split-files", "--compile-cache"])
def test_every_flag_of_ours_follows_that_rule(repo, flag):
    repo.write("conftest.py", f"def pytest_addoption(parser): parser.addoption('{flag}', action='store_true')")  # fmt: skip
    write_tests(repo, "test_a.py", "pass")
    assert f"both ci-toolkit and this pytest have {flag}" in repo.cli("pytest", flag, status=2)


def test_a_long_file_with_dependencies_is_not_split(repo):
    with_plugins(repo, "dependency")
    tests = "".join(f"def test_{n}(): time.sleep(0.2)\n" for n in range(10))
    first = "@pytest.mark.dependency()\ndef test_first(): pass\n"
    last = "@pytest.mark.dependency(depends=['test_first'])\ndef test_last(): assert 0"
    repo.write("test_a.py", f"import pytest, time\n{first}{tests}{last}")
    assert spread(repo, "--jobs", 2, status=1)["test_a.py::test_last"] == "failed"


def test_the_whole_pool_does_not_clear_an_error_in_a_teardown(repo):
    repo.write("conftest.py", "import os\n" + FAILS_TO_END.format("session", f"',' in {DEVICE}"))
    write_tests(repo, "test_a.py", f"',' in {DEVICE} or pytest.skip()")
    spread(repo, "--devices", "0,1", status=1)
    assert "the teardown of the session fixture wide failed" in repo.output


@pytest.mark.parametrize(
    "source",
    [
        f"{DEVICE} == '0' or pytest.skip(allow_module_level=True)\ndef test_it(): assert 0",
        f"@pytest.mark.parametrize('n', [1, 0] if {DEVICE} == '0' else [1])\ndef test_it(n): assert n",
    ],
)
def test_a_test_that_only_a_later_worker_collects_runs_there(repo, source):
    waits = f"while {DEVICE} == '0' and not os.path.exists('first'): time.sleep(0.01)"
    repo.write("test_a.py", f"import os, time, pytest\n{waits}\n{source}")
    write_tests(repo, "test_b.py", "open('first', 'w')")
    assert "failed" in spread(repo, "--devices", "0,1", status=1).values()
    assert repo.statuses()["test_a.py"] == "failed"


@pytest.mark.parametrize("scope", ["session", "module"])
@pytest.mark.parametrize("excuse", ["retry", "quarantine", "rerun"])
def test_nothing_excuses_the_teardown_of_a_wide_fixture(repo, scope, excuse):
    fails_once = "(os.path.exists('once'), open('once', 'w'))[0]"
    repo.write("conftest.py", "import os\n" + FAILS_TO_END.format(scope, fails_once))
    write_tests(repo, "test_a.py", "pass", "pass")
    if excuse == "quarantine":
        repo.write("ci.toml", "[[quarantine]]\ntest = 'test_a.py::test_1'\nreason = 'x'")
    flags = {"retry": RETRY, "quarantine": (), "rerun": ("-p", "rerunfailures", "--reruns", 1)}
    spread(repo, "--jobs", 1, *flags[excuse], status=1)
    assert f"the teardown of the {scope} fixture wide failed" in repo.output


@pytest.mark.parametrize("where", ["hasattr", "not hasattr"])
def test_a_plugins_exit_status_is_not_lost_beside_a_flaky_test(repo, where):
    applies = f"{where}(session.config, 'workerinput') and not os.path.exists('set')"
    repo.write("conftest.py", f"import os\ndef pytest_sessionfinish(session):\n    if {applies}: session.exitstatus = 1; open('set', 'w')")  # fmt: skip
    write_tests(repo, "test_a.py", FLAKY)
    spread(repo, "--jobs", 1 + (where == "hasattr"), *RETRY, status=1)
    assert repo.statuses() == {"test_a.py": "flaky", "pytest": "failed"}


@pytest.fixture
def polluted(repo):
    write_tests(repo, "test_a.py", "os.environ['LEFT'] = '1'")
    write_tests(repo, "test_b.py", "assert 'LEFT' not in os.environ")
    repo.write(".gitignore", "out\n__pycache__\n.pytest_cache")
    repo.commit()


def test_reuse_keeps_what_ran_before_a_failure(repo, polluted):
    for _ in range(2):
        spread(repo, "--jobs", 1, "--reuse", "exact", status=1)
        assert repo.statuses() == {"test_a.py": "passed", "test_b.py": "failed"}


def test_a_test_that_passed_only_in_a_fresh_process_says_so_and_its_replay_fails(repo, polluted):
    spread(repo, "--jobs", 1, *RETRY)
    assert "test_b.py::test_0 failed, and passed only in a fresh process" in repo.output
    result = repo.results()["test_b.py"]
    assert f"replay: {result['replay']}" in repo.output
    assert "1 passed, 1 failed" in paste(repo, result["replay"], 1)


def test_the_rerun_line_has_the_seeds_and_only_the_failed_test(repo):
    with_plugins(repo, "randomly")
    repo.write("conftest.py", "def pytest_addoption(parser): parser.addoption('--runslow', action='store_true')")  # fmt: skip
    draws = "print(random.random(), hash('a'), file=open('drawn', 'a')); assert 0"
    write_tests(repo, "tests/test_a.py", draws, "pass", head="import random")
    spread(repo, "--jobs", 2, "--runslow", "tests", status=1)
    line = repo.results()["tests/test_a.py"]["rerun"]
    seed = repo.output.partition("Using ")[2].split()[0]
    assert shlex.split(line.partition(" -- ")[2]) == ["--runslow", "tests/test_a.py::test_0", seed]
    paste(repo, line, 1)
    first, second = (repo / "drawn").read_text().splitlines()
    assert first == second


def test_merge_refuses_parts_that_were_selected_differently(repo):
    for name in "ab":
        write_tests(repo, f"test_{name}.py", "pass", "pass")
    repo.cli("pytest", "--jobs", 1, "--part", "1/2", "-k", "test_0", "--out", "parts/1")
    repo.cli("pytest", "--jobs", 1, "--part", "2/2", "--out", "parts/2")
    assert "selected their tests differently" in repo.cli("merge", "parts", status=1)


def test_a_controller_that_dies_is_red_and_leaves_nothing_running(repo):
    repo.write(
        "conftest.py",
        """
        import os
        def pytest_configure(config):
            hasattr(config, "workerinput") or open("controller", "w").write(str(os.getpid()))
        """,
    )
    write_tests(repo, "test_a.py", "pass", "open('w', 'w').write(str(os.getpid())); os.rename('w', 'worker'); time.sleep(300)")  # fmt: skip
    process = repo.start("pytest", "--jobs", 2, "--dist", "loadfile", "--out", "out")
    worker = int(repo.wait_for("worker"))
    os.kill(int(repo.wait_for("controller")), signal.SIGKILL)
    assert "controller ended early" in process.communicate(timeout=60)[0]
    assert process.returncode == 1 and not alive(worker)
    assert repo.statuses() == {"test_a.py": "cancelled", "pytest": "failed"}
    assert len(cases(repo)) == 1


FAULT = "raise RuntimeError('CUDA error: device-side assert triggered')"
POISONS = f"@pytest.mark.xfail\ndef test_poisons(): os.environ['SPOILT'] = '1'; {FAULT}\n"
ENDS = "@pytest.fixture(scope='session', autouse=True)\ndef wide():\n    yield\n    if 'SPOILT' in os.environ: {}"
FINISHES = "def pytest_sessionfinish(session):\n    if 'SPOILT' in os.environ: {}"


@pytest.mark.parametrize("later", ["", "def test_later(): pass"])
@pytest.mark.parametrize(
    ("conftest", "status"),
    [
        (ENDS.format("assert 0, 'a leak'"), 1),
        (FINISHES.format("session.exitstatus = 1"), 1),
        (FINISHES.format("1 / 0"), 1),
        (FINISHES.format("os._exit(1)"), 1),
        # These only come from the fault, for which the test has answered.
        (FINISHES.format(FAULT), 0),
        (FINISHES.format("atexit.register(os.abort)"), 0),
    ],
    ids=["teardown", "status", "exception", "os_exit", "the_fault_again", "abort"],
)
def test_a_fault_excuses_no_other_failure_of_its_session(repo, conftest, status, later):
    repo.write("conftest.py", f"import atexit, os, pytest\n{conftest}")
    repo.write("test_a.py", f"import os, pytest\ndef test_first(): pass\n{POISONS}{later}")
    spread(repo, "--jobs", 1, status=status)


def test_a_teardown_that_only_meets_the_fault_again_is_no_new_failure(repo):
    repo.write("conftest.py", f"import os, pytest\n{ENDS.format(FAULT)}")
    repo.write("test_a.py", f"import os, pytest\n{POISONS}def test_later(): pass")
    spread(repo, "--jobs", 1)


@pytest.mark.parametrize("where", ["True", "hasattr", "not hasattr"])
def test_status_5_after_tests_that_passed_is_red(repo, where):
    applies = where if where == "True" else f"{where}(session.config, 'workerinput')"
    repo.write("conftest.py", f"def pytest_sessionfinish(session):\n    if {applies}: session.exitstatus = 5")  # fmt: skip
    write_tests(repo, "test_a.py", "pass")
    spread(repo, "--jobs", 2, status=1)
    assert "set the exit status to 5" in repo.results()["pytest"]["reason"]


def test_a_conftest_that_refuses_a_run_without_a_pass_does_not_refuse_one_with(repo):
    passes = "session.config.pluginmanager.get_plugin('terminalreporter').stats.get('passed')"
    repo.write("conftest.py", f"def pytest_sessionfinish(session):\n    if not {passes}: session.exitstatus = 5")  # fmt: skip
    write_tests(repo, "test_a.py", "meet()", head=MEET)
    write_tests(repo, "test_b.py", "meet(); pytest.skip()", head=MEET)
    spread(repo, "--jobs", 2)
