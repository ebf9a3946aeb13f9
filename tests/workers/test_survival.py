"""A spread lane survives whatever its tests do, and runs again only what failed."""

import os
import random
import re
import shlex
import signal
from collections import Counter
from xml.etree import ElementTree

import pytest

from tests.harness import alive, linux_only, wait_until
from tests.workers.driving import WITNESS, case, cases, seen, spread, write_tests

CHAOS = """
import ctypes, os, signal, subprocess, sys, time, pytest
poisoned = []
def act(name, what):
    with open("ran", "a") as ran: ran.write(f"{name} {os.getpid()}\\n")
    assert not poisoned, "an earlier test has poisoned this process"
    if what not in ("pass", "fail"):
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        with open("children", "a") as children: children.write(f"{child.pid}\\n")
    if what.startswith("poison"):
        poisoned.append(name)
        raise RuntimeError("CUDA error: device-side assert triggered")
    {
        "pass": lambda: None,
        "fail": lambda: 1 / 0,
        "segfault": lambda: ctypes.string_at(0),
        "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "exit": lambda: os._exit(0),
        "pytest_exit": lambda: pytest.exit("enough", returncode=0),
        "interrupt": lambda: os.kill(os.getpid(), signal.SIGINT) or time.sleep(9),
        "hang": lambda: time.sleep(600),
        "close": lambda: os.closerange(3, 1000) or os.abort(),
    }[what]()
"""
FAULTS = ["fail", "segfault", "kill", "exit", "pytest_exit", "interrupt", "hang", "close", "poison", "poison_xfail"]  # fmt: skip
FLAKES = "os.path.exists('tried') or open('tried', 'w').close() or pytest.fail('the first try')"


@linux_only
@pytest.mark.parametrize("seed", range(int(os.environ.get("CHAOS_SEEDS", "1"))))
def test_each_test_has_one_outcome_and_nothing_is_left_whatever_happens(repo, seed):
    chance = random.Random(seed)
    acts = [*FAULTS, *chance.choices(FAULTS, k=2), *["pass"] * 40]
    chance.shuffle(acts)
    repo.write("chaos.py", CHAOS)
    sources, expected = {}, {}
    for number, what in enumerate(acts):
        file = f"test_{chance.choice('abcde')}.py"
        mark = "@pytest.mark.xfail\n" if what == "poison_xfail" else ""
        test = f"{mark}def test_{number}(): chaos.act('test_{number}', {what!r})\n"
        sources[file] = sources.get(file, "import chaos, pytest\n") + test
        expected[f"{file}::test_{number}"] = {"pass": "passed", "poison_xfail": "skipped"}.get(
            what, "failed"
        )
    for file, source in sources.items():
        repo.write(file, source)
    devices = ",".join(map(str, range(chance.choice([2, 3, 5]))))
    assert spread(repo, "--devices", devices, "--test-timeout", "3", status=1) == expected
    names, pids = zip(*map(str.split, (repo / "ran").read_text().splitlines()), strict=True)
    # Where failures happen to gather on one device, a trial runs one there again and on another.
    tried = re.findall(r"stays in use, since \S+::(\w+) did not", repo.output)
    assert Counter(names) == Counter([*(test.partition("::")[2] for test in expected), *tried * 2])
    assert not repo.report()["set_aside"]
    assert not any(alive(int(pid)) for pid in [*pids, *(repo / "children").read_text().split()])
    for what, words in [("segfault", "killed by SIGSEGV"), ("hang", "timed out after 3 s")]:
        message = case(repo, f"::test_{acts.index(what)}")["message"]
        assert words in message and message.endswith(f"in test_{acts.index(what)}"), message


@linux_only
def test_the_next_test_waits_until_the_descendants_of_a_crash_are_gone(repo):
    stubborn = """subprocess.Popen(['sh', '-c', 'trap "sleep 0.5; exit" TERM; echo $$ > pid; sleep 60 & wait'])"""
    crash = f"import subprocess; {stubborn}; time.sleep(0.2); os.abort()"
    write_tests(
        repo, "test_a.py", crash, "assert not os.path.exists('/proc/' + open('pid').read().strip())"
    )
    assert list(spread(repo, "--jobs", "1", status=1).values()) == ["failed", "passed"]


def test_a_crash_at_import_is_that_files_and_cannot_loop(repo):
    repo.write("conftest.py", WITNESS)
    write_tests(repo, "test_a.py", "pass")
    write_tests(repo, "test_b.py", "pass", head="os.abort()")
    assert spread(repo, "--jobs", "2", status=1) == {
        "test_a.py::test_0": "passed",
        "test_b.py": "error",
    }
    assert "line 2 in <module>" in case(repo, "test_b.py")["message"]
    assert len(seen(repo, "import")) <= 5
    (repo / "seen").unlink()
    repo.write("conftest.py", WITNESS + "os.abort()")
    assert spread(repo, "--jobs", "2", status=1) == {}
    assert len(seen(repo, "import")) == 1 and "SIGABRT" in repo.results()["pytest"]["reason"]


def test_a_worker_that_ends_badly_after_its_tests_is_red(repo):
    write_tests(repo, "test_a.py", "import atexit; atexit.register(os.abort)")
    assert spread(repo, "--jobs", "1", status=1) == {"test_a.py::test_0": "passed"}
    assert "after its last test: killed by SIGABRT" in repo.results()["pytest"]["reason"]


def test_the_lanes_time_limit_ends_it(repo):
    write_tests(repo, "test_a.py", "pass", "time.sleep(60)", "pass")
    repo.write("ci.toml", "[lanes.unit]\nspread = true\njobs = 1\ntimeout = 4")
    result = repo.run("unit", command="lane", status=1)["test_a.py"]
    assert (result["status"], result["unrun"]) == ("timeout", ["test_a.py::test_2"])
    assert "the lane timed out after 4 s" in result["reason"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_nothing_running_and_failed_takes_up_the_rest(repo, number):
    write_tests(repo, "test_a.py", "pass")
    hangs = "os.path.exists('pid') or (open('part', 'w').write(str(os.getpid())), os.rename('part', 'pid'), time.sleep(60))"
    write_tests(repo, "test_b.py", hangs, "pass")
    toolkit = repo.start(
        "pytest", "--jobs", "1", "--out", "out", env={"TMPDIR": str(repo.root.parent)}
    )
    pid = int(repo.wait_for("pid"))
    toolkit.send_signal(number)
    toolkit.communicate()
    wait_until(lambda: not alive(pid))
    assert not repo.report()["passed"]
    assert list(spread(repo, "--failed", "--jobs", "1")) == [
        "test_b.py::test_0",
        "test_b.py::test_1",
    ]


def test_only_failed_tests_are_retried_in_a_fresh_process_and_are_flaky_by_name(repo):
    repo.write("conftest.py", WITNESS)
    write_tests(repo, "test_a.py", "pass", FLAKES)
    write_tests(
        repo,
        "test_b.py",
        "assert 0",
        "import absent",
        "os.path.exists('b') and pytest.skip(); open('b', 'w'); assert 0",
    )
    outcomes = spread(
        repo, "--enable-retry", "--retry-wait-seconds", "0.5", "--jobs", "1", status=1
    )
    assert list(outcomes.values()) == ["passed", "passed", "failed", "failed", "failed"]
    runs = {}
    for note in seen(repo, "test"):
        runs.setdefault(note["test"], []).append(note)
    assert [len({note["pid"] for note in own}) for own in runs.values()] == [1, 2, 2, 1, 2]
    assert runs["test_a.py::test_1"][1]["at"] - runs["test_a.py::test_1"][0]["at"] >= 0.5
    assert repo.statuses() == {"test_a.py": "flaky", "test_b.py": "failed"}
    assert [c["test"] for c in cases(repo) if c.get("flaky")] == ["test_a.py::test_1"]
    assert "matches retry_never" in repo.output
    (flaky,) = ElementTree.parse(repo / "out/junit.xml").iterfind(".//testcase[flakyFailure]")
    assert flaky.get("name") == "test_1" and "the first try" in flaky[0].get("message")
    assert [t["test"] for t in repo.json("history")["flaky_tests"]] == ["test_a.py::test_1"]


def test_failed_reruns_only_the_tests_that_failed(repo):
    assert "needs an earlier run" in repo.dispatch("pytest", "--failed", status=2)
    state = "assert os.path.exists('{}')"
    write_tests(
        repo,
        "test_a.py",
        "pass",
        state.format("one"),
        f"os.path.exists('skip') and pytest.skip(); {state.format('two')}",
    )
    write_tests(repo, "test_b.py", "pass")
    both = ["test_a.py::test_1", "test_a.py::test_2"]

    def run(*arguments, status=0):
        return list(spread(repo, "--jobs", "1", *arguments, status=status))

    run("--test-timeout", "99", ".", status=1)
    rerun = shlex.split(repo.results()["test_a.py"]["rerun"])[2:]
    assert rerun == ["ci-toolkit", "pytest", "--jobs", "1", "--test-timeout", "99.0", "--", *both]
    assert run("--failed-from", "out", status=1) == both
    repo.write("one", "")
    repo.write("skip", "")
    assert run("--failed") == both
    (repo / "skip").rename(repo / "two")
    assert run("--failed") == both[1:]
    assert run("--failed") == [] and "no test failed last time" in repo.output
    repo.write("conftest.py", "import absent")
    run(status=1)
    (repo / "conftest.py").unlink()
    assert len(run("--failed")) == 4


@pytest.mark.parametrize("jobs", [1, 2])
def test_secrets_are_masked_wherever_a_worker_shows_them(repo, jobs):
    repo.write("ci.toml", "[defaults]\nsecrets = ['TOKEN']")
    repo.write("test_a.py", "import os, pytest\n@pytest.mark.parametrize('t', [os.environ['TOKEN']])\ndef test_a(t): print(t); raise ValueError(t)")  # fmt: skip
    flags = ["--jobs", jobs, "--junitxml=out/own.xml"]
    assert spread(repo, *flags, env={"TOKEN": "hf_s3cret"}, status=1) == {
        "test_a.py::test_a[***]": "failed"
    }
    written = [path.read_text() for path in (repo / "out").rglob("*") if path.is_file()]
    assert "s3cret" not in "".join([repo.output, *written])
