"""Nothing is left running: each kind of leftover process, under each way of ending."""

import fcntl
import os
import signal
import struct
import subprocess
import sys
import termios

import psutil
import pytest

from ci_toolkit.inside.keeping.tree import ProcessTree
from ci_toolkit.inside.keeping.wakeup import Wakeup
from tests.harness import NOXFILE, TASKS, alive, linux_only, wait_until

# Each leftover holds a lock on its own file, as does all that it forks: free means gone.
LEFTOVERS = """
import fcntl, signal
def linger():
    time.sleep(120)
def double_fork():
    os.setsid()
    if os.fork():
        os._exit(0)
def hop():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        if os.fork():
            os._exit(0)
        os.setsid()
        time.sleep(0.002)
def breed():
    for _ in range(2400):
        if not os.fork():
            time.sleep(1)
            os._exit(0)
        time.sleep(0.05)
KINDS = {
    "child": (None, linger),
    "setsid": (os.setsid, linger),
    "double_fork": (double_fork, linger),
    "hopping": (None, hop),
    "breeding": (os.setsid, breed),
    "no_environment": (os.setsid, lambda: os.execve("/bin/sleep", ["sleep", "120"], {})),
    "deaf": (lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN), linger),
    "suspended": (None, lambda: os.kill(os.getpid(), signal.SIGSTOP)),
}
for kind, (prepare, stay) in KINDS.items():
    if not os.fork():
        held = os.open(kind + ".lock", os.O_CREAT | os.O_RDWR)
        os.set_inheritable(held, True)
        fcntl.flock(held, fcntl.LOCK_EX)
        prepare and prepare()
        mark(kind + ".up")
        stay()
        os._exit(0)
    until(kind + ".up")
mark("ready", os.getppid())
"""
HANG = "\ndef stuck_in_collective(): time.sleep(120)\nstuck_in_collective()"
WARMTH = pytest.mark.parametrize("warmth", [[], ["--preload", "unittest"]], ids=["cold", "warm"])
pytestmark = linux_only


def survivors(repo):
    locks = sorted(repo.root.glob("*.lock"))
    assert len(locks) == 8
    held = []
    for path in locks:
        with path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                held.append(path.stem)
    return held


@pytest.fixture(autouse=True)
def bystander():
    process = subprocess.Popen(["sleep", "300"])
    yield
    untouched = process.poll() is None
    process.kill()
    process.wait()
    assert untouched


@WARMTH
@pytest.mark.parametrize(
    ("ending", "exit_status", "status"), [("", 0, "passed"), ("sys.exit(1)", 1, "failed")]
)
def test_nothing_outlives_a_file_that_ends(repo, warmth, ending, exit_status, status):
    repo.register("a.py", LEFTOVERS + ending)
    assert repo.run("s", *warmth, status=exit_status)["a.py"]["status"] == status
    assert survivors(repo) == []


@WARMTH
def test_a_timeout_logs_the_stack_and_then_kills_everything(repo, warmth):
    repo.register("a.py", LEFTOVERS + HANG)
    assert (
        repo.run("s", "--timeout-per-file", "4", *warmth, status=1)["a.py"]["status"] == "timeout"
    )
    assert survivors(repo) == []
    assert "in stuck_in_collective" in repo.log("a.py")


def test_the_stack_gets_past_pytests_capture(repo):
    repo.register("a.py", "def test_hangs(): time.sleep(120)")
    result = repo.run("s", "--timeout-per-file", "5", status=1)["a.py"]
    assert result["reason"] == "timed out after 5 s, during a.py::test_hangs"
    assert "in test_hangs" in repo.log("a.py")


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda n: n.name
)
@pytest.mark.parametrize(
    "front_end",
    [["ci-toolkit", "run", "s"], ["nox", "-s", "s", "--"], ["invoke", "s", "--preload", "json"]],
    ids=lambda words: words[0],
)
def test_a_stop_signal_ends_everything_with_results_written(repo, front_end, number):
    repo.write("noxfile.py", NOXFILE)
    repo.write("tasks.py", TASKS)
    repo.register("a.py", LEFTOVERS + "print('last words')" + "; mark('spoke')" + HANG, est=3)
    repo.register(
        "b.py", "import signal; signal.signal(15, lambda *_: os._exit(0)); mark('b')" + HANG, est=2
    )
    repo.register("c.py")
    toolkit = repo.start(*front_end[1:], "--jobs", "2", "--out", "out", program=front_end[0])
    repo.wait_for("spoke"), repo.wait_for("b")
    ours = psutil.Process(toolkit.pid).children(recursive=True)
    toolkit.send_signal(number)
    # As a cancelled workflow does, allow 7 s.
    output = toolkit.communicate(timeout=7)[0]
    assert toolkit.returncode == 128 + number
    assert survivors(repo) == [] and not any(
        process.is_running() and alive(process.pid) for process in ours
    )
    assert set(repo.statuses().values()) == {"cancelled"}
    assert repo.report()["finished"] and not repo.report()["passed"]
    assert "last words" in output


def test_what_a_file_printed_just_before_and_after_a_stop_signal_is_shown(repo):
    """The toolkit is suspended, as on a busy host, so the words are still in their pipe."""
    speaks = "mark('up'); until('go'); print('last', 'words'); mark('spoke')\n"
    repo.register("a.py", speaks + "try: time.sleep(120)\nfinally: print('cleaning', 'up')")
    repo.register("b.py", "time.sleep(120)")
    toolkit = repo.start("run", "s", "--jobs", "2")
    repo.wait_for("up")
    toolkit.send_signal(signal.SIGSTOP)
    repo.write("go", "")
    repo.wait_for("spoke")
    toolkit.send_signal(signal.SIGTERM)
    toolkit.send_signal(signal.SIGCONT)
    output = toolkit.communicate(timeout=30)[0]
    assert (output.count("last words"), output.count("cleaning up")) == (1, 1)


@WARMTH
@pytest.mark.parametrize("kill", [os.kill, os.killpg], ids=["process", "group"])
def test_sigkill_of_the_toolkit_leaves_nothing_and_an_unfinished_result(repo, warmth, kill):
    repo.register("a.py", LEFTOVERS + "mark('tmp', os.environ['TMPDIR'])" + HANG)
    toolkit = repo.start("run", "s", "--out", "out", *warmth, start_new_session=True)
    scratch = repo.wait_for("tmp")
    ours = psutil.Process(toolkit.pid).children(recursive=True)
    kill(toolkit.pid, signal.SIGKILL)
    wait_until(
        lambda: not survivors(repo) and not any(p.is_running() and alive(p.pid) for p in ours)
    )
    assert not repo.report()["finished"] and repo.statuses() == {"a.py": "pending"}
    assert not os.path.exists(scratch)


def test_a_killed_keeper_leaves_nothing_and_spares_other_jobs(repo):
    repo.register("a.py", LEFTOVERS + HANG)
    repo.register("b.py", "until('go')")
    toolkit = repo.start("run", "s", "--out", "out", "--jobs", "2")
    os.kill(int(repo.wait_for("ready")), signal.SIGKILL)
    wait_until(lambda: not survivors(repo))
    repo.write("go", "")
    assert toolkit.wait(30) == 3
    assert repo.statuses() == {"a.py": "error", "b.py": "passed"}


def test_one_jobs_end_spares_anothers_daemon(repo):
    daemon = "if not os.fork():\n    os.setsid()\n    if not os.fork(): mark('up'); until('c'); mark('lived')\n    os._exit(0)\nuntil('lived')"
    repo.register("a.py", daemon, est=3)
    repo.register("b.py", "until('up')", est=2)
    repo.register("c.py", "mark('c')")
    assert {r["status"] for r in repo.run("s", "--jobs", "2").values()} == {"passed"}


def test_a_leftover_gets_term_and_time_to_clean_up(repo):
    script = "trap 'sleep 0.3 && touch cleaned; exit' TERM; touch up; sleep 120 & wait"
    repo.register(
        "a.py", f"import subprocess; subprocess.Popen(['sh', '-c', {script!r}]); until('up')"
    )
    repo.run("s")
    assert (repo / "cleaned").exists()


def test_a_console_that_nobody_reads_does_not_hold_up_a_stop(repo):
    repo.register("a.py", "mark('up', os.getpid())\nwhile True: print('x' * 9999)")
    toolkit = repo.start("run", "s", "--out", "out")
    pid = int(repo.wait_for("up"))
    unread = lambda: struct.unpack("i", fcntl.ioctl(toolkit.stdout, termios.FIONREAD, b"    "))[0]  # noqa: E731
    wait_until(lambda: unread() > 30_000)
    toolkit.terminate()
    assert toolkit.wait(30) == 143
    assert not alive(pid) and repo.report()["finished"]


def test_without_a_subreaper_the_group_and_what_can_be_traced_are_ended(tmp_path):
    """The way of macOS, in a process of its own, since a ProcessTree reaps every child."""
    script = f"""
import subprocess, sys
from {Wakeup.__module__} import Wakeup
from {ProcessTree.__module__} import ProcessTree
step = subprocess.Popen(["sh", "-c", "(sleep 120 & echo $!); setsid sleep 120 & echo $!; wait"],
                        process_group=0, stdout=subprocess.PIPE, text=True)
print(step.pid, step.stdout.readline(), step.stdout.readline())
assert ProcessTree(step.pid, Wakeup(), adopting=False).end(1) == []
"""
    pids = subprocess.check_output([sys.executable, "-c", script], timeout=60).split()
    assert len(pids) == 3 and not any(alive(int(pid)) for pid in pids)


@linux_only
def test_a_run_that_is_refused_while_it_plans_leaves_no_process(repo):
    repo.register("test_a.py")
    program = """
        import psutil
        from ci_toolkit.cli import dispatch
        print("status", dispatch(["run", "nothing"]), psutil.Process().children())
    """
    assert "status 2 []" in repo.cli(repo.write("drive.py", program), program="python3")
