"""No device gets two holders, whatever is deleted, killed or nested."""

import os
import random
import shutil
import signal
import time

import psutil
import pytest

from tests.harness import alive, linux_only, wait_until
from tests.runner.host.test_sharing import DEAF, HOLD
from tests.runner.test_output import read_until
from tests.stand_ins import gpus

pytestmark = linux_only
#: By hand: SOAK_SECONDS=600 SOAK_SEED=2 pytest -s -k soak
SOAK_SECONDS = float(os.environ.get("SOAK_SECONDS", "8"))
WAITS = "mark('up', f'{os.getpid()} {os.getppid()}'); until('go')"


@pytest.fixture
def busy(repo):
    """Starts a run whose file holds device 0. Suite t wants that device too."""
    repo.register("b.py", HOLD, suite="t", backend="cuda")
    repo.env["CUDA_VISIBLE_DEVICES"] = "0"

    def start(*flags, body=""):
        repo.register("a.py", HOLD + body + WAITS, backend="cuda", est=9)
        run = repo.start("run", "s", "--out", "out", *flags)
        step, keeper = map(psutil.Process, map(int, repo.wait_for("up").split()))
        return run, step, keeper

    yield start
    repo.write("go", "")
    assert not (repo / "two holders").exists()


def kill_together(*processes):
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            process.send_signal(number)


def test_leases_whose_folder_is_deleted_are_restored(repo, busy):
    repo.register("later.py", backend="cuda")
    run, *_ = busy()
    shutil.rmtree(repo / "../leases", ignore_errors=True)
    read_until(run, "are restored")
    output = repo.cli("run", "t", "--lease-timeout", "0.3", status=3)
    assert f"held by a.py (pid {run.pid}" in output
    repo.write("go", "")
    assert run.wait(30) == 0


def test_a_restored_lease_outlasts_the_toolkit_as_the_first_did(repo, busy):
    run, *_ = busy(body=DEAF)
    shutil.rmtree(repo / "../leases", ignore_errors=True)
    read_until(run, "are restored")
    run.kill()
    repo.cli("run", "t")


def test_a_run_that_was_waiting_does_not_slip_in_when_the_folder_is_deleted(repo, busy):
    run, *_ = busy()
    waiting = repo.start("run", "t")
    read_until(waiting, "waiting for")
    for _ in range(5):
        shutil.rmtree(repo / "../leases", ignore_errors=True)
        time.sleep(0.3)
    repo.write("go", "")
    assert (run.wait(30), waiting.wait(30)) == (0, 0)


@pytest.mark.parametrize("warmth", [[], ["--preload", "json"]], ids=["cold", "warm"])
def test_a_step_whose_keeper_and_parent_are_killed_is_ended_before_its_device_is_free(
    repo, busy, warmth
):
    repo.register("later.py", HOLD, backend="cuda")
    leaves = "if not os.fork():\n    os.setsid(); os.execve('/bin/sleep', ['sleep', '120'], {})\n"
    run, step, keeper = busy("--continue-on-error", *warmth, body=DEAF + leaves)
    family = [step, *step.children(recursive=True)]
    other = repo.start("run", "t")
    kill_together(keeper.parent(), keeper)
    assert (run.wait(60), other.wait(60)) == (3, 0)
    assert repo.statuses() == {"a.py": "error", "later.py": "passed"}
    assert len(family) == 3 and not any(alive(process.pid) for process in family)


def test_a_step_that_outlives_all_above_it_keeps_its_device(repo, busy):
    run, step, keeper = busy()
    kill_together(psutil.Process(run.pid), keeper.parent(), keeper)
    assert "held by a.py" in repo.cli("run", "t", "--lease-timeout", "0.3", status=3)
    step.kill()
    repo.cli("run", "t")


def test_a_nested_run_asks_only_for_the_devices_of_its_job(repo):
    nested = "import subprocess; subprocess.run(['ci-toolkit', 'run', 't', '--lease-timeout', '1'], check=True)"
    repo.register("a.py", f"until('up'); {nested}", backend="cuda", est=2)
    repo.register("b.py", "mark('up'); until('inner')", backend="cuda")
    repo.register(
        "c.py", "mark('inner', os.environ['CUDA_VISIBLE_DEVICES'])", backend="cuda", suite="t"
    )
    repo.write("ci.toml", "[suites.s]\ndevices = 1")
    repo.run("s", env={"CI_TOOLKIT_DEVICES": "3,4"})
    assert repo.wait_for("inner") == "3"


def test_soak_of_four_runs_with_a_flaky_tool_and_random_kills(repo):
    seed = os.environ.get("SOAK_SEED", "1")
    chance = random.Random(seed)
    gpus.install(repo, count=3)
    gpus.set_faults(repo, **{kind: [f"chaos {seed}"] for kind in ("list", "memory", "processes")})
    ran = "open(os.environ['PROOF'], 'a').write(os.path.basename(__file__) + '\\n')"
    for n in range(6):
        body = (
            f"{HOLD}import gpus; memory = gpus.allocate(3000)\nif not os.fork(): time.sleep(120)\n"
        )
        repo.register(f"t{n}.py", f"{body}time.sleep({n} / 20)\n{ran}", backend="cuda")
    repo.env["SOAK"] = str(repo.root)
    ways = [[], ["--preload", "json"], ["--devices", "2,0"], ["--devices-per-file", "2"]]
    repo.write("ci.toml", "[defaults]\ndevices = 1\ncontinue_on_error = true")
    started, running, kills = [], [], 0
    deadline = time.monotonic() + SOAK_SECONDS
    while time.monotonic() < deadline:
        running = [run for run in running if run.poll() is None]
        while len(running) < 4:
            name = f"out{len(started)}"
            with (repo / f"{name}.log").open("w") as log:
                flags, env = ["--out", name, *chance.choice(ways)], {"PROOF": f"{name}.proof"}
                running.append(repo.start("run", "s", *flags, env=env, stdout=log))
            started.append(running[-1])
        time.sleep(chance.uniform(0.2, 1.5))
        kills += kill_at_random(chance, chance.choice(running))
    statuses = [run.wait(150) for run in started]
    wait_until(lambda: not marked(repo.env["SOAK"]), seconds=20)
    assert kills and not (repo / "two holders").exists()
    passes = 0
    for n, status in enumerate(statuses):
        assert "ci_toolkit/cli.py" not in (repo / f"out{n}.log").read_text()
        found = repo.statuses(f"out{n}") if (repo / f"out{n}/results.json").exists() else {}
        passed = {id for id, status in found.items() if status == "passed"}
        assert passed <= set((repo / f"out{n}.proof").read_text().split() if passed else ())
        assert status != 0 or len(passed) == 6
        passes += len(passed)
    print(f"{len(started)} runs, {statuses.count(0)} green, {passes} passed files, {kills} kills")
    assert passes


def kill_at_random(chance, run):
    """The toolkit, or a process under it, perhaps with its parent. Returns how many."""
    try:
        toolkit = psutil.Process(run.pid)
        ours = [toolkit, *toolkit.children(recursive=True)]
        victim = chance.choice(ours)
        both = victim.parent() in ours[1:] and chance.random() < 0.5
        for process in [victim.parent(), victim] if both else [victim]:
            if process in ours:
                process.kill()
    except psutil.NoSuchProcess:
        return 0
    return 1 + both


def marked(value):
    everyone = psutil.process_iter(["environ"])
    return [p for p in everyone if (p.info["environ"] or {}).get("SOAK") == value]
