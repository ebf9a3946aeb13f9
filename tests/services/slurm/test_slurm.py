"""On a real two-node Slurm."""

import contextlib
import os
import shutil
import signal
import subprocess

import pytest

from tests.harness import NOXFILE, wait_until
from tests.runner.test_output import read_until
from tests.servers import slurm_cluster
from tests.workers.driving import check_reports, reporting_suite

pytestmark = pytest.mark.xdist_group("slurm")
COUNTED = "open(__file__ + '.runs', 'a').write('x')\n"
TASK = "os.environ['SLURM_ARRAY_JOB_ID'] + '_' + os.environ['SLURM_ARRAY_TASK_ID']"


@pytest.fixture(scope="session")
def slurm_conf():
    with slurm_cluster() as path:
        yield path


@pytest.fixture
def slurm(repo, slurm_conf):
    """Calls Slurm's commands. A held job of somebody else's waits all along."""
    repo.env["SLURM_CONF"] = slurm_conf

    def call(*command):
        return subprocess.check_output(command, env=repo.env, text=True).strip()

    other = call("sbatch", "--parsable", "--hold", "--output=/dev/null", "--wrap", "true")
    call.configure = lambda more="": repo.write(
        "ci.toml", f"[defaults]\ndevices = 1\n[slurm]\npoll = 0.5\n{more}"
    )
    call.configure()
    yield call
    queued = call("squeue", "-h", "-o", "%i").split()
    call("scancel", other, *queued)
    assert queued == [other]


def test_nox_runs_files_on_both_nodes_each_on_its_granted_device(repo, slurm):
    repo.write("noxfile.py", NOXFILE)
    # Both nodes are this host, so they share leases: two files run at a time, on 0 and on 1.
    for n in range(8):
        repo.register(
            f"it's {n}.py",
            "print(os.environ['SLURM_JOB_GPUS'], os.environ['CUDA_VISIBLE_DEVICES']); time.sleep(1)",
            suite="runtime-1gpu",
            backend="cuda",
        )
    repo.cli("-s", "runtime_1gpu", "--", "--slurm", "-k", "it's ", "--out", 'o "%j', program="nox")
    results = repo.results('o "%j')
    assert len(results) == 8 and {result["host"] for result in results.values()} == {"n1", "n2"}
    for id, result in results.items():
        assert repo.log(id, 'o "%j').split() == result["devices"] * 2


def test_a_spread_lane_is_shared_among_tasks_and_a_lost_task_runs_again(repo, slurm):
    slurm.configure(
        "chunks = 2\n[lanes.unit]\nspread = true\ndevices = 1\nargs = ['--doctest-glob=*.txt']"
    )
    for name in "abc":
        repo.write(f"test_{name}.py", "def test_it(): pass")
    repo.write("unforeseen.txt", ">>> 1\n1")
    cancels = f"os.path.exists('once') or (open('once', 'w'), os.system('scancel ' + {TASK}), time.sleep(60))"
    repo.write("test_d.py", f"import os, time\ndef test_it(): {cancels}")
    results = repo.run("unit", "--slurm", command="lane")
    assert [len(result["cases"]) for result in results.values()] == [1] * 5
    assert {result["part"] for result in results.values()} == {"1/2", "2/2"}
    assert "resubmitting" in repo.output and "PASSED unit: 5 passed" in repo.output


def test_the_reports_of_a_spread_lanes_tasks_are_joined(repo, slurm):
    slurm.configure("chunks = 2\n[lanes.unit]\nspread = true\ndevices = 1")
    repo.run("unit", "--slurm", *reporting_suite(repo), command="lane")
    check_reports(repo)


def test_an_ordinary_lane_with_a_limit_for_each_test_stays_one_task(repo, slurm):
    slurm.configure("chunks = 2\n[lanes.unit]\ntest_timeout = 60\ndevices = 1")
    results = repo.run("unit", "--slurm", *reporting_suite(repo), command="lane")
    check_reports(repo)
    assert len({result["part"] for result in results.values()}) == 1


def fail_the_node(slurm, task):
    node = "nodename=" + slurm("squeue", "-h", "-j", task, "-o", "%N")
    slurm("scontrol", "update", node, "state=down", "reason=test")
    with contextlib.suppress(subprocess.CalledProcessError):  # It may be back by itself.
        slurm("scontrol", "update", node, "state=resume")


LOSSES = {
    "cancelled": lambda slurm, task: slurm("scancel", task),
    "killed": lambda slurm, task: slurm("scancel", "--signal=KILL", "--batch", task),
    "node failure": fail_the_node,
}


@pytest.mark.parametrize("how", LOSSES)
def test_a_lost_task_is_resubmitted_without_the_files_that_had_finished(repo, slurm, how):
    slurm.configure("chunks = 1")
    repo.register("done.py", COUNTED, est=4, backend="cuda")
    repo.register("fails.py", COUNTED + "sys.exit(1)", est=3, backend="cuda")
    repo.register(
        "hit.py",
        COUNTED + f"if not os.path.exists('task'): mark('task', {TASK}); time.sleep(120)",
        est=2,
        backend="cuda",
    )
    repo.register("later.py", COUNTED, backend="cuda")
    toolkit = repo.start("run", "s", "--slurm", "--continue-on-error", "--out", "out")
    LOSSES[how](slurm, repo.wait_for("task"))
    output = toolkit.communicate(timeout=90)[0]
    assert toolkit.returncode == 1 and "resubmitting" in output, output
    assert [(r["id"], r["status"]) for r in repo.report()["results"]] == [
        ("done.py", "passed"),
        ("fails.py", "failed"),
        ("hit.py", "passed"),
        ("later.py", "passed"),
    ]
    # later.py may have begun in the lost task: Slurm does not end all its processes at once.
    runs = [len((repo / f"{name}.py.runs").read_text()) for name in ("done", "fails", "hit")]
    assert runs == [1, 1, 2]


def test_resubmission_is_bounded(repo, slurm):
    slurm.configure("resubmits = 1")
    repo.register("a.py", COUNTED + f"os.system('scancel ' + {TASK}); time.sleep(120)")
    assert "lost 2 time(s)" in repo.run("s", "--slurm", status=3)["a.py"]["reason"]
    assert (repo / "a.py.runs").read_text() == "xx"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda n: n.name)
def test_an_interrupt_cancels_our_jobs_and_no_others(repo, slurm, number):
    for n in range(6):
        repo.register(
            f"t{n}.py",
            "mark(str(os.getpid())); os.replace(str(os.getpid()), 'up'); time.sleep(120)",
            backend="cuda",
        )
    toolkit = repo.start("run", "s", "--slurm", "--out", "out")
    repo.wait_for("up")
    toolkit.send_signal(number)
    assert toolkit.wait(7) == 128 + number and set(repo.statuses().values()) == {"cancelled"}
    wait_until(lambda: len(slurm("squeue", "-h").splitlines()) == 1, seconds=10)


def test_a_detached_run_survives_a_lost_login_and_is_resumed(repo, slurm):
    repo.register("a.py", COUNTED + "mark('up'); until('go')")
    assert "--resume" in repo.cli("run", "s", "--slurm", "--detach", "--out", "out")
    watcher = repo.start("run", "--resume", "out")
    assert "tasks:" in watcher.stdout.readline()
    watcher.send_signal(signal.SIGHUP)
    assert watcher.wait(30) == 129
    repo.write("go", "")
    repo.cli("run", "--resume", "out")
    assert repo.statuses() == {"a.py": "passed"} and (repo / "a.py.runs").read_text() == "x"


def test_a_job_that_can_never_start_is_reported_with_slurms_reason(repo, slurm):
    repo.register("a.py", backend="cuda")
    slurm.configure("partition = 'short'")
    assert "can never start: Partition" in repo.cli("run", "s", "--slurm", status=3)
    slurm.configure("gres = 'gpu:9'")
    assert "sbatch refused" in repo.cli("run", "s", "--slurm", status=3)


def test_a_reason_that_passes_does_not_cancel_the_run(repo, slurm):
    repo.register("a.py", backend="cuda")
    repo.write("ci.toml", "[slurm]\npoll = 3\npartition = 'short'")
    run = repo.start("run", "s", "--slurm")
    read_until(run, "Partition")
    slurm("scontrol", "update", "PartitionName=short", "MaxTime=UNLIMITED")
    try:
        assert run.wait(90) == 0
    finally:
        slurm("scontrol", "update", "PartitionName=short", "MaxTime=1")


def test_a_pipeline_goes_out_with_dependent_cells_together(repo, slurm):
    repo.write(
        "ci.toml",
        "[slurm]\npoll = 0.5\n[pipelines.p]\nexamples = ['e/*']\nsteps = [{kind = 'build', command = 'true'}]",
    )
    for name, own in (("a", ""), ("b", "after = ['a']"), ("c", "")):
        repo.write(f"e/{name}/example.toml", own)
    results = repo.run("p", "--slurm", command="pipeline")
    assert [(r["status"], r["part"]) for r in results.values()] == [
        ("passed", "1/2"),
        ("passed", "1/2"),
        ("passed", "2/2"),
    ]


def test_a_dry_run_prints_the_batch_script(repo, slurm):
    slurm.configure("account = 'ml'\narray_limit = 3\nargs = ['--comment=two words']")
    for n in range(40):
        repo.register(f"t{n}.py", est=300, backend="cuda")
    output = repo.cli("run", "s", "--slurm", "--dry-run")
    assert "--output=/dev/null --account=ml --gres=gpu:1 --time=100 '--comment=two words'" in output
    assert "--array=0-9%3 --no-requeue" in output
    assert "#!/bin/sh" in output and not (repo / ".ci-toolkit").exists()


def test_a_job_on_another_cluster_or_behind_a_filter_is_followed_and_cancelled(repo, slurm):
    """Real clusters need a database to find each other, so these commands know ours by its flag."""
    for name in ("sbatch", "squeue", "scancel", "sinfo"):
        script = f"""#!/bin/bash
            [[ "$*" = *--clusters=gpu* ]] || exit 0
            [ {name} = sinfo ] || [ {name} = squeue ] && echo "CLUSTER: gpu"
            {shutil.which(name)} $(printf '%s\\n' "$@" | grep -vx -- --clusters=gpu) |
                sed '{"s/$/;gpu/" if name == "sbatch" else ""}'
        """
        repo.tool(name, script)
    repo.env["SQUEUE_PARTITION"] = "other"
    slurm.configure("args = ['--clusters=gpu', '--job-name=mine']")
    repo.register("a.py", COUNTED + "mark('up'); time.sleep(120)", backend="cuda")
    toolkit = repo.start("run", "s", "--slurm")
    repo.wait_for("up")
    read_until(toolkit, "1 running")
    toolkit.terminate()
    output = toolkit.communicate(timeout=30)[0]
    del repo.env["SQUEUE_PARTITION"]
    repo.env["PATH"] = os.environ["PATH"]
    assert toolkit.returncode == 143 and "lost" not in output
    assert (repo / "a.py.runs").read_text() == "x"
