"""With one worker, that worker is pytest's session, and it still survives what its tests do."""

import json
import random
import signal
import sys
from xml.etree import ElementTree

import pytest

from tests.harness import CUES
from tests.stand_ins import gpus
from tests.workers.driving import (
    case,
    check_reports,
    reporting_suite,
    spread,
    with_plugins,
    write_tests,
)

ONCE = "os.path.exists('once') or (open('once', 'w'), {})"


def in_junit(repo):
    cases = ElementTree.parse(repo / "j.xml").iter("testcase")
    return {one.get("name"): [child.tag for child in one] for one in cases}


@pytest.mark.parametrize(("cards", "flags"), [(1, []), (2, ["-n", "0"]), (2, ["--jobs", "1"])])
def test_the_conftest_loads_once_and_the_tests_see_what_plain_pytest_would(repo, cards, flags):
    gpus.install(repo, count=cards)
    repo.write("conftest.py", "open('imports', 'a').write('x')")
    checks = f"assert torch.cuda.device_count() == {cards} and len(request.session.items) == 2"
    source = f"import pytest, torch\ndef test_a(request): {checks}\ndef test_b(): pytest.skip()"
    repo.write("test_a.py", source)
    spread(repo, *flags)
    assert (repo / "imports").read_text() == "x"


def test_on_the_cores_one_named_file_gets_one_process_unless_more_are_asked_for(repo):
    write_tests(repo, "test_a.py", "pass")
    assert "1 pytest process" in repo.dispatch(
        "pytest", "--dry-run", "test_a.py::test_0", "-m", "a"
    )
    assert "3 pytest worker" in repo.dispatch("pytest", "--dry-run", "test_a.py", "-n", "3")


@pytest.mark.parametrize("hook", ["pytest_sessionfinish(session)", "pytest_unconfigure(config)"])
@pytest.mark.parametrize(
    ("body", "flags", "status"),
    [
        ("pass", ["-n", "0"], 0),
        ("assert 0", ["-n", "0"], 1),
        (ONCE.format("pytest.fail()"), ["-n", "0", "--enable-retry", "--retry-wait-seconds", "0"], 0),
        ("pass", ["-n", "2"], 0),
    ],
    ids=["passes", "fails", "flaky", "two workers"],
)  # fmt: skip
def test_a_conftest_that_ends_with_os_exit_keeps_its_verdict(repo, hook, body, flags, status):
    keeps = "def pytest_sessionstart(session): global own; own = session"
    repo.write("conftest.py", f"import os\n{keeps}\ndef {hook}: os._exit(own.exitstatus)")
    write_tests(repo, "test_a.py", body)
    spread(repo, *flags, status=status)
    assert list(repo.results()) == ["test_a.py"]


@pytest.mark.parametrize("ending", ["os.abort()", "time.sleep(60)", "pytest.exit('enough')"])
@pytest.mark.parametrize("later", [0, 1])
def test_the_reports_cover_the_whole_run_after_a_process_is_lost(repo, ending, later):
    write_tests(repo, "test_a.py", "print('clue'); assert 0", "pass", ending, *["pass"] * later)
    # With no earlier failure, --lf runs everything, in each process.
    flags = ["-n", "0", "--lf", "--junitxml=j.xml", "--test-timeout", "3"]
    spread(repo, *flags, status=1)
    assert in_junit(repo) == {"test_0": ["failure"], "test_1": [], "test_2": ["failure"]} | (
        {"test_3": []} if later else {}
    )
    once = ("test session starts", "= FAILURES =", "\nclue\n", f"= 2 failed, {1 + later} passed in")
    assert [repo.output.count(text) for text in once] == [1] * 4
    failed = json.loads((repo / ".pytest_cache/v/cache/lastfailed").read_text())
    assert list(failed) == ["test_a.py::test_0", "test_a.py::test_2"]
    if "sleep" in ending:
        assert float(ElementTree.parse(repo / "j.xml").find("testsuite").get("time")) >= 3


@pytest.mark.parametrize("seed", range(2))
def test_among_quick_tests_each_fault_is_laid_to_its_own_test(repo, seed):
    chance = random.Random(seed)
    faults = ["os.abort()", "os._exit(0)", "assert 0", "pytest.skip()", "os.kill(os.getpid(), 9)"]
    bodies = chance.sample([*faults, *["pass"] * 300], 305)
    notes = "os.write(ran, b'%d ' % {}); "
    head = "ran = os.open('ran', os.O_WRONLY | os.O_APPEND | os.O_CREAT)"
    write_tests(repo, "test_a.py", *(notes.format(n) + body for n, body in enumerate(bodies)), head=head)  # fmt: skip
    expected = [{"pass": "passed", "pytest.skip()": "skipped"}.get(b, "failed") for b in bodies]
    assert list(spread(repo, "-n", "0", status=1).values()) == expected
    assert (repo / "ran").read_text().split() == list(map(str, range(305)))
    assert case(repo, f"::test_{(n := bodies.index(faults[0]))}")["message"].endswith(f"test_{n}")


def test_the_stack_of_a_test_that_lives_on_is_shown(repo):
    write_tests(repo, "test_a.py", "time.sleep(1)", "time.sleep(0.1)")
    spread(repo, "-n", "0", "-v", "-o", "faulthandler_timeout=0.5")
    assert "line 3 in test_0" in repo.output and repo.output.count(" PASSED ") >= 1


def test_a_cancelled_run_still_has_pytests_reports(repo):
    write_tests(repo, "test_a.py", "assert 0", "mark('begun'); time.sleep(60)", head=CUES)
    process = repo.start("pytest", "-n", "0", "--junitxml=j.xml")
    repo.wait_for("begun")
    process.send_signal(signal.SIGTERM)
    assert "= FAILURES =" in process.communicate()[0] and in_junit(repo)["test_0"] == ["failure"]
    assert "test_0" in (repo / ".pytest_cache/v/cache/lastfailed").read_text()


def test_coverage_and_benchmarks_are_joined_across_a_retry(repo):
    with_plugins(repo, "benchmark")
    flags = reporting_suite(repo)
    write_tests(repo, "test_d.py", ONCE.format("pytest.fail()"))
    repo.write("test_e.py", "def test_it(benchmark): benchmark.pedantic(int)")
    retry = ["--enable-retry", "--retry-wait-seconds", "0"]
    spread(repo, "--jobs", 1, *retry, *flags, "--benchmark-json=b.json", "-W", "error::coverage.exceptions.CoverageWarning")  # fmt: skip
    check_reports(repo, others=2)
    assert len(json.loads((repo / "b.json").read_text())["benchmarks"]) == 1
    assert repo.output.count("Required test coverage") == 1


@pytest.mark.parametrize("environment", ["pytest8", "pytest9-xdist"])
def test_reruns_cover_a_crash_and_no_more_than_they_allow(repo, environment):
    with_plugins(repo, "rerunfailures", *["xdist"] * ("xdist" in environment), environment=environment)  # fmt: skip
    tries = "open('tries', 'a').write('x'); "
    write_tests(repo, "test_a.py", ONCE.format("os.abort()"), "pass")
    assert set(spread(repo, "-n", "0", "--reruns=1").values()) == {"passed"}
    assert ", 1 rerun in" in repo.output
    for body in ("os.abort()", f"{ONCE.format('os.abort()')}; assert 0"):
        write_tests(repo, "test_a.py", tries + body)
        (repo / "once").unlink(missing_ok=True)
        repo.write("tries", "")
        spread(repo, "-n", "0", "--reruns=2", status=1)
        assert (repo / "tries").read_text() == "xxx"


def test_later_processes_have_the_first_ones_seed(repo):
    with_plugins(repo, "randomly")
    notes = "print(request.config.option.randomly_seed, file=open('seeds', 'a'))"
    repo.write("test_a.py", "import os\n" + "".join(f"def test_{n}(request): {notes}; os.abort()\n" for n in "ab"))  # fmt: skip
    spread(repo, "-n", "0", status=1)
    first, second = (repo / "seeds").read_text().split()
    assert first == second


def test_pytests_own_reports_hold_no_secret_and_show_a_quarantined_failure_as_an_xfail(repo):
    with_plugins(repo, "pytest_reportlog")
    repo.write("ci.toml", "[[quarantine]]\ntest = 'test_a.py::test_0'\nreason = 'x'")
    shows = "print(os.environ['HF_TOKEN']); warnings.warn(os.environ['HF_TOKEN']); raise ValueError(os.environ['HF_TOKEN'])"  # fmt: skip
    write_tests(repo, "test_a.py", shows, shows, "pass", head="import warnings")
    flags = ["--junitxml=j.xml", "-o", "junit_logging=all", "--report-log=r.log", "--maxfail=2"]
    spread(repo, "-n", "0", *flags, status=1, env={"HF_TOKEN": "hf_Zq8mWv3XkP1t"})
    assert "1 failed, 1 passed, 1 xfailed" in repo.output
    assert repo.report()["results"][0]["cases"][0]["quarantined"]
    for name in ("j.xml", "r.log"):
        assert "Zq8m" not in (text := (repo / name).read_text()) and "ValueError: ***" in text


def test_a_failed_tests_tmp_path_is_kept(repo, tmp_path):
    repo.write("test_a.py", "def test_it(tmp_path): (tmp_path / 'clue').touch(); assert 0")
    (temp := tmp_path / "temp").mkdir()
    spread(repo, "-n", "0", status=1, env={"TMPDIR": str(temp)})
    assert list(temp.glob("pytest-of-*/pytest-0/test_it0/clue"))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_conftests_own_loop_gives_way_with_a_warning(repo, workers):
    runs = "[session.config.hook.pytest_runtest_protocol(item=i, nextitem=None) for i in session.items]"
    repo.write("conftest.py", f"def pytest_runtestloop(session): {runs}; return True")
    write_tests(repo, "test_a.py", "open('ran', 'a').write('x')", "assert 0")
    assert list(spread(repo, "-n", workers, status=1).values()) == ["passed", "failed"]
    assert (repo / "ran").read_text() == "x" and "pytest_runtestloop of" in repo.output


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "conftest",
    [
        "def pytest_runtest_makereport(call): call.excinfo and os._exit(1)",
        "@pytest.hookimpl(hookwrapper=True, tryfirst=True)\ndef pytest_runtest_makereport(): (yield).get_result().failed and os._exit(1)",
        "def pytest_runtest_logreport(report): report.failed and not hasattr(report, 'node') and os.getenv('RAN') and os._exit(1)",
    ],
    ids=["makereport", "wrapper", "logreport"],
)  # fmt: skip
def test_a_test_whose_failure_makes_a_conftest_exit_keeps_its_traceback(repo, conftest, workers):
    repo.write("conftest.py", f"import os, pytest\n{conftest}")
    helper = "def helper(): os.environ['RAN'] = '1'; raise KeyError('the cause')"
    write_tests(repo, "test_a.py", "helper()", "pass", head=helper)
    assert list(spread(repo, "-n", workers, status=1).values()) == ["failed", "passed"]
    assert case(repo, "test_0")["message"].startswith("KeyError: 'the cause'\nAfter that, pytest")
    assert 'test_a.py", line 2, in helper' in repo.output


def test_max_worker_restart_needs_no_xdist(repo):
    write_tests(repo, "test_a.py", "os.abort()", "os.abort()", "pass")
    assert len(spread(repo, "-n", "0", "--max-worker-restart", "1", status=1)) == 2
    assert "2 worker(s) crashed, and --max-worker-restart is 1" in repo.output


def test_a_hook_that_hangs_is_named_and_ended_with_its_stack_but_a_build_goes_on(repo):
    busy = "import time; end = time.time() + 40\\nwhile time.time() < end: sum(range(2_000_000)); time.sleep(0.05)"  # fmt: skip
    conftests = {
        "hangs": "import time\ndef pytest_sessionstart(): time.sleep(300)",
        "builds": f"import subprocess, sys\nsubprocess.run([sys.executable, '-c', '{busy}'])",
    }
    started = {}
    for name, workers in [("hangs", 0), ("hangs", 2), ("builds", 0)]:
        for file, text in {"conftest.py": conftests[name], "test_a.py": "def test_it(): pass", "ci.toml": ""}.items():  # fmt: skip
            repo.write(f"{name}{workers}/{file}", text)
        flags = ["-n", workers, "--test-timeout", 1]
        started[name, workers] = repo.start("pytest", *flags, cwd=f"{name}{workers}")
    for (name, _), process in started.items():
        output = process.communicate(timeout=200)[0]
        what = "the pytest_sessionstart hooks" if name == "hangs" else "the import of conftest.py"
        assert f"still waiting for {what}, after 30 s" in output
        assert process.returncode == (name == "hangs"), output
        if name == "hangs":
            assert f"timed out after 30 s in {what}" in output
            assert "line 2 in pytest_sessionstart" in output


@pytest.mark.parametrize("command", [["pytest", "-n", "0"], ["pytest", "-n", "2"], ["lane", "a"]])
def test_a_summary_that_is_still_being_written_is_not_a_hung_exit(repo, command):
    slowly = "for _ in range(20): terminalreporter.write_line('more'); time.sleep(0.25)"
    repo.write("conftest.py", f"import time\ndef pytest_terminal_summary(terminalreporter):\n    {slowly}")  # fmt: skip
    repo.write("ci.toml", "[lanes.a]")
    write_tests(repo, "test_a.py", "pass")
    assert repo.cli(*command, "--exit-wait", 4).count("more\n") == 20


def test_under_coverage_run_it_says_to_use_cov(repo):
    write_tests(repo, "test_a.py", "pass")
    words = ["-m", "coverage", "run", "-m", "ci_toolkit", "pytest", "-n", "0"]
    assert "and pass --cov" in repo.cli(*words, program=sys.executable)
    assert "--cov" not in repo.cli(*words[-3:])
