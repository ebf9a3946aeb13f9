"""Files side by side, and runs side by side, on one host."""

import ast
import getpass
import itertools
import os
import signal

import pytest

from tests.harness import linux_only, overlap
from tests.runner.test_output import read_until

ONE_EACH = ["--devices-per-file", "1"]
# The file locks each of its devices as a witness, and leaves a deaf daemon holding them too.
HOLD = """
import fcntl, signal
held = [open("device" + id, "w") for id in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
for witness in held:
    try:
        fcntl.flock(witness, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        mark("two holders")
        raise
"""
DEAF = "signal.signal(signal.SIGTERM, signal.SIG_IGN)\nif not os.fork(): time.sleep(120)\n"
TOGETHER = (
    "import glob\nmark(__file__ + '.up')\nwhile len(glob.glob('*.up')) < {}: time.sleep(0.01)\n"
)


def test_files_run_side_by_side_each_with_its_own_devices_ports_and_tmpdir(repo):
    show = "import socket; socket.socket(socket.AF_UNIX).bind(os.environ['TMPDIR'] + '/' + 's' * 60)\nprint(dict(os.environ))"
    for name in "abc":
        repo.register(f"{name}.py", TOGETHER.format(3) + show, backend="cuda")
    inherited = repo.write("deep/" + "x" * 80 + "/keep", "").parent
    results = repo.run(
        "s",
        *ONE_EACH,
        "--no-compile-cache",
        env={"CUDA_VISIBLE_DEVICES": "2,5,7", "TMPDIR": str(inherited)},
    )
    seen = [ast.literal_eval(repo.log(id)) for id in results]
    assert [env["CUDA_VISIBLE_DEVICES"] for env in seen] == ["2", "5", "7"]
    assert [result["devices"] for result in results.values()] == [["2"], ["5"], ["7"]]
    for name in ("TMPDIR", "CI_SLOT", "CI_PORT_BASE", "MASTER_PORT"):
        assert len({env[name] for env in seen}) == 3
    for env in seen:
        assert not 10000 <= int(env["CI_PORT_BASE"]) <= 29999 and not os.path.exists(env["TMPDIR"])
        assert env["TORCHINDUCTOR_CACHE_DIR"] == f"{inherited}/torchinductor_{getpass.getuser()}"
        assert env["HOME"] == os.environ["HOME"]


def test_private_tmp_and_reserved_ports_can_be_changed(repo):
    repo.register(
        "a.py", "assert 'TMPDIR' not in os.environ and int(os.environ['MASTER_PORT']) < 10000"
    )
    repo.write("ci.toml", "[defaults]\nprivate_tmp = false\nreserved_ports = [[10000, 65535]]")
    assert repo.run("s")["a.py"]["status"] == "passed"


def test_without_a_devices_key_files_run_one_at_a_time_with_all(repo):
    for name in "ab":
        repo.register(f"{name}.py", backend="cuda")
    one, other = repo.run("s", "--devices", "0,1").values()
    assert one["devices"] == other["devices"] == ["0", "1"] and not overlap(one, other)


def test_no_device_or_too_few_is_exit_3_before_anything_starts(repo):
    repo.register("a.py", "mark('ran', repr(os.environ['CUDA_VISIBLE_DEVICES']))", backend="cuda")
    hidden = {"CUDA_VISIBLE_DEVICES": "NoDevFiles"}
    assert "allow_cpu" in repo.cli("run", "s", status=3, env=hidden)
    assert "pool has 1" in repo.cli(
        "run", "s", "--devices", "0", "--devices-per-file", "2", status=3
    )
    assert not (repo / "ran").exists()
    assert "no accelerator was used" in repo.cli("run", "s", "--allow-cpu", env=hidden)
    assert repo.wait_for("ran") == "'NoDevFiles'"


def test_suites_of_different_widths_are_packed_together(repo):
    for name, suite in zip("abc", ["one", "one", "two"], strict=True):
        repo.register(f"{name}.py", HOLD + TOGETHER.format(3), suite=suite, backend="cuda")
    repo.write("ci.toml", "[suites.one]\ndevices = 1\n[suites.two]\ndevices = 2")
    results = repo.run("one", "two", "--devices", "0,1,2,3")
    assert [len(result["devices"]) for result in results.values()] == [1, 1, 2]


def test_many_slots_fit_a_low_limit_on_open_files_which_the_files_keep(repo):
    for n in range(16):
        body = "import resource; assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == 64"
        repo.register(f"t{n}.py", f"{body}\nmark('up{n}')\nfor n in range(16): until(f'up{{n}}')")
    assert "16 passed" in repo.cli("-c", "ulimit -Sn 64; ci-toolkit run s --jobs 16", program="sh")


def test_jobs_per_device_shares_a_device_up_to_that_number(repo):
    for name in "abc":
        repo.register(f"{name}.py", TOGETHER.format(2), backend="cuda")
    repo.write("ci.toml", "[defaults]\ndevices = 1\njobs_per_device = 2")
    a, b, c = repo.run("s", "--devices", "0").values()
    assert overlap(a, b) and not (overlap(a, c) and overlap(b, c))


@linux_only
def test_two_runs_never_share_a_device_even_when_one_is_killed(repo):
    repo.register(
        "victim.py", HOLD + DEAF + "mark('up'); time.sleep(120)", suite="v", backend="cuda"
    )
    for suite, n in itertools.product("st", range(8)):
        repo.register(f"{suite}{n}.py", HOLD + "time.sleep(0.05)", suite=suite, backend="cuda")
    repo.write("ci.toml", "[defaults]\ndevices = 1\n[suites.t]\ndevices = 2")
    victim = repo.start("run", "v", "--devices", "0,1")
    repo.wait_for("up")
    runs = [repo.start("run", suite, "--devices", "0,1", "--out", suite) for suite in "st"]
    assert f"held by victim.py (pid {victim.pid}" in read_until(runs[1], "victim.py")
    victim.send_signal(signal.SIGKILL)
    assert [run.wait(90) for run in runs] == [0, 0]
    assert not (repo / "two holders").exists()


@pytest.mark.parametrize(
    ("config", "backend", "words"),
    [
        ("", "cuda", "cuda device 0"),
        ("[defaults]\nlocks = {port = ['*.py']}", "cpu", "lock port"),
        ("[suites.s]\nexclusive = ['a.py']", "cpu", "the host"),
        ("[suites.t]\nexclusive = ['b.py']", "cpu", "the host"),
    ],
)
def test_waiting_names_the_holder_and_ends_with_exit_3(repo, config, backend, words):
    repo.register("a.py", "mark('up'); until('go')", backend=backend)
    repo.register("b.py", suite="t", backend=backend)
    repo.write("ci.toml", config)
    holder = repo.start("run", "s", "--devices", "0")
    repo.wait_for("up")
    repo.run(
        "t", "--devices", "0", "--lease-timeout", "0.3", status=3, env={"TMPDIR": str(repo.root)}
    )
    assert f"{words}, held by a.py (pid {holder.pid}" in repo.output
    assert repo.statuses() == {"b.py": "cancelled"}
    repo.write("go", "")
    assert repo.run("t", "--devices", "0")["b.py"]["status"] == "passed"


def test_a_waiting_run_gets_its_turn_before_a_busy_run_ends(repo):
    repo.register("a.py", "mark('up'); until('go')", backend="cuda", est=2)
    repo.register("b.py", "assert os.path.exists('other ran')", backend="cuda")
    repo.register("c.py", "mark('other ran')", backend="cuda", suite="t")
    busy = repo.start("run", "s", "--devices", "0")
    repo.wait_for("up")
    waiting = repo.start("run", "t", "--devices", "0")
    read_until(waiting, "waiting for")
    repo.write("go", "")
    assert (busy.wait(30), waiting.wait(30)) == (0, 0)


def test_a_lease_in_use_does_not_look_old_to_a_cleaner_of_tmp(repo):
    repo.register("a.py", backend="cuda")
    repo.run("s", *ONE_EACH, "--devices", "0")
    leases = list((repo.root.parent / "leases").glob("*.lease"))
    for lease in leases:
        os.utime(lease, (0, 0))
    repo.run("s", *ONE_EACH, "--devices", "0")
    assert leases and all(lease.stat().st_mtime > 0 for lease in leases)


def test_a_nested_run_uses_its_jobs_leases(repo):
    nested = "import subprocess; subprocess.run(['ci-toolkit', 'run', 't', '--lease-timeout', '1'], check=True)"
    repo.register("a.py", nested, backend="cuda")
    repo.register(
        "b.py", "mark('inner', os.environ['CUDA_VISIBLE_DEVICES'])", backend="cuda", suite="t"
    )
    repo.write("ci.toml", "[defaults]\nexclusive = ['*.py']")
    repo.run("s", "--devices", "3")
    assert repo.wait_for("inner") == "3"


def test_locks_and_exclusive_files_keep_files_apart(repo):
    meeting = {
        "alone": "",
        "port": "mark('port'); until('free')",
        "free": "mark('free'); until('port')",
    }
    for name in ("alone", "port_a", "port_b", "free"):
        repo.register(f"test/{name}.py", f"{meeting[name.partition('_')[0]]}\ntime.sleep(0.2)")
    repo.write(
        "ci.toml", "[defaults]\njobs = 4\nexclusive = ['test/alone.py']\nlocks = {p = ['port_*']}"
    )
    alone, free, port_a, port_b = repo.run("s").values()
    assert not any(overlap(alone, other) for other in (free, port_a, port_b))
    assert not overlap(port_a, port_b) and (overlap(free, port_a) or overlap(free, port_b))


def test_setup_runs_once_first_and_with_no_device(repo):
    for name in "ab":
        repo.register(f"{name}.py", "assert open('model').read() == '[]\\n'", backend="cuda")
    repo.write("ci.toml", """[defaults]\nsetup = ['echo "[$CUDA_VISIBLE_DEVICES]" >> model']""")
    assert list(repo.run("s", *ONE_EACH, env={"CUDA_VISIBLE_DEVICES": "0,1"})) == ["a.py", "b.py"]


def test_the_lower_bound_counts_the_setup(repo):
    repo.register("a.py")
    repo.write("ci.toml", "[defaults]\nsetup = ['sleep 0.5']")
    result = repo.run("s")["a.py"]
    assert repo.report()["lower_bound_s"] >= 0.5 + result["duration_s"]


@pytest.mark.parametrize("command", ["exit 7", "sleep 120"])
def test_a_failed_setup_is_exit_3_and_no_file_runs(repo, command):
    repo.register("a.py")
    repo.write("ci.toml", f"[defaults]\nsetup = ['{command}']\nsetup_timeout = 1")
    assert repo.run("s", status=3)["a.py"]["status"] == "cancelled"
    assert f"setup: {command} failed" in repo.report()["reason"]
