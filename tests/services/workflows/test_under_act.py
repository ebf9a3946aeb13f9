"""Generated workflows run under act, on this host and in a network namespace of their own."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from functools import partial

import pytest

from tests.environments import COMPILERS, TRACING, packages_of, python_of
from tests.harness import BIN, NOXFILE, PROJECT, need

ACTIONS = {
    "actions/upload-artifact@v6": "upload-artifact",
    "actions/download-artifact@v7": "download-artifact",
    "actions/cache@v5": "cache",
    "dorny/paths-filter@v4": "paths-filter",
}
CONFIG = """
[workflow]
schedule = ["0 3 * * *"]
label_prefix = "run-ci-"
merge_queue = true
[suites.first]
before = [{ run = "echo own step > before" }]
[suites.gpu]
runs_on = ["ubuntu-h100"]
needs = ["first"]
paths = ["src/**"]
parts = 2
[suites.last]
needs = ["gpu"]
[suites.costly]
pr_label = "it's costly"
events = ["pull_request"]
"""
FIRST, GPU, LAST = {"first"}, {"gpu_1", "gpu_2"}, {"last"}


@pytest.fixture
def act(repo):
    need(shutil.which("act") and not subprocess.run(["unshare", "-n", "true"]).returncode, "act")
    store, ran = repo.root.parent / "store", repo.root.parent / "ran"
    store.mkdir()
    ran.mkdir()
    # act can lose what a failing step printed last, so the check's shell writes it to a file.
    said, profile = repo.root.parent / "said", repo.root.parent / "profile"
    profile.write_text(f'if [ "$GITHUB_JOB" = ci-passed ]; then exec >>"{said}"; fi')
    repo.write("ci.toml", CONFIG)
    repo.write("noxfile.py", NOXFILE)
    repo.git("remote", "add", "origin", "https://github.com/o/r")

    def register(name, suite, more="", body=""):
        repo.register(
            f"{name}.py",
            f"mark(os.environ['RAN'] + '/{name}', sys.prefix)\n{body}",
            suite=suite,
            more=more,
        )

    register(
        "first", "first", body="assert os.path.exists('before') and not os.environ.get('BREAK')"
    )
    register("gpu_1", "gpu")
    register("gpu_2", "gpu", body="assert not os.environ.get('FLAKE')")
    register("gpu_big", "gpu", ", labels=['big']")
    register("last", "last")
    register("night", "last", ", nightly=True")
    register("costly", "costly")

    def run(event, payload=None, path=None, afterwards=lambda: None, **variables):
        """The files that ran, each job's result, and what ci-passed said."""
        repo.cli("workflow")
        afterwards()
        repo.commit()
        for file in ran.iterdir():
            file.unlink()
        said.write_text("")
        variables["BASH_ENV"] = profile
        (store.parent / "event.json").write_text(json.dumps(payload or {}))
        command = [
            *(shutil.which("act"), event, "--json", "-e", store.parent / "event.json"),
            *(f"--platform={label}=-self-hosted" for label in ("ubuntu-latest", "ubuntu-h100")),
            *("--container-daemon-socket", "-", "--no-cache-server", "--action-offline-mode"),
            *("--artifact-server-addr", "127.0.0.1", "--cache-server-addr", "127.0.0.1"),
            *(f"--env={k}={v}" for k, v in {"STORE": store, "RAN": ran, "CHANGED": "src/a.py", **variables}.items()),
            *(f"--local-repository={name}={PROJECT}/tests/stand_ins/actions/{own}" for name, own in ACTIONS.items()),
        ]  # fmt: skip
        env = {
            "HOME": str(store.parent / "home"),
            "ACT_DISABLE_VERSION_CHECK": "1",
            "DOCKER_HOST": f"unix://{store.parent}/none.sock",
            "PATH": path or repo.env["PATH"],
        }
        inside = ["-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *command]
        repo.output = repo.start(*inside, program="unshare", env=env).communicate(timeout=300)[0]
        lines = [json.loads(line) for line in repo.output.splitlines() if line.startswith("{")]
        jobs = {}
        for line in lines:
            if (
                line.get("jobResult") in ("success", "failure")
                and jobs.get(line["jobID"]) != "failure"
            ):
                jobs[line["jobID"]] = line["jobResult"]
        return {file.name for file in ran.iterdir()}, jobs, said.read_text()

    run.store, run.ran = store, ran
    return run


def pull_request(*labels, repository="o/r"):
    head = {"ref": "topic", "repo": {"full_name": repository}}
    return {
        "pull_request": {"number": 1, "head": head, "labels": [{"name": name} for name in labels]}
    }


def keep_only(repo, start):
    """A suite that no job runs would make the check red."""
    for file in repo.root.glob("*.py"):
        if not file.name.startswith((start, "noxfile")):
            file.unlink()


def passed(*suites):
    names = [*(f"suite-{name}" for name in suites), "changes", "check", "ci-passed"]
    return dict.fromkeys(names + ["merge-suite-gpu"] * ("gpu" in suites), "success")


def test_a_push_runs_everything_and_a_rerun_merges_each_parts_latest(act):
    ran, jobs, said = act("push", CHANGED="README.md", FLAKE=1)
    assert ran == FIRST | GPU | {"gpu_big"} and "gpu failed" in said
    assert jobs.pop("record-passed") == "success"
    assert jobs == passed("first") | dict.fromkeys(
        ["suite-gpu", "merge-suite-gpu", "ci-passed"], "failure"
    )
    ran, jobs, said = act("push", CHANGED="README.md", GITHUB_RUN_ATTEMPT=2)
    assert jobs.pop("record-passed") == "success"
    assert (ran, jobs) == (FIRST | GPU | LAST | {"gpu_big"}, passed("first", "gpu", "last")), said
    merged = json.loads((act.store / "merged.suite-gpu.2/results.json").read_text())
    assert merged["passed"] and sum("replaces the earlier" in w for w in merged["warnings"]) == 2


def test_a_red_first_stage_cancels_the_later_ones_even_past_one_that_is_not_due(act):
    ran, jobs, said = act("pull_request", pull_request(), BREAK=1, CHANGED="README.md")
    assert (ran, jobs) == (
        FIRST,
        passed() | {"suite-first": "failure", "ci-passed": "failure"},
    )
    assert "first failed" in said and "last was due, but did not run" in said


def test_a_change_to_the_docs_leaves_a_stage_out_and_goes_on(act):
    ran, jobs, said = act("pull_request", pull_request(), CHANGED="README.md")
    assert (ran, jobs) == (FIRST | LAST, passed("first", "last")) and "not due: gpu" in said


def test_a_push_skips_a_job_whose_paths_are_as_they_were_when_it_last_passed(act, repo):
    repo.write("ci.toml", "[workflow]\nsuites = ['gpu']\n[suites.gpu]\npaths = ['src/**']")
    keep_only(repo, "gpu")

    def push(name, **variables):
        repo.write(name, "x")
        shutil.rmtree(act.store / "suite-gpu.1", ignore_errors=True)
        ran, jobs, _ = act("push", **variables)
        return bool(ran), jobs["ci-passed"]

    assert push("src/a") == (True, "success")
    assert push("notes") == (False, "success"), repo.output
    assert push("src/b", FLAKE=1) == (True, "failure")
    assert push("more notes") == (True, "success")


def test_a_pull_request_that_edits_one_function_runs_only_its_users(act, repo):
    repo.write(
        "ci.toml",
        f"""
        [workflow]
        suites = []
        merge_queue = true
        [lanes.l]
        spread = true
        reuse = "traced"
        python = "{python_of(TRACING)}"
        [reuse]
        ignore_env = ["JOB_*"]
        """,
    )
    repo.write(".gitignore", "__pycache__\n.pytest_cache\n")
    keep_only(repo, "noxfile")
    repo.write("lib.py", "def a(): return 1\ndef b(): return 1\n")
    for name in "ab":
        note = f"open(os.environ['RAN'] + '/{name}', 'w')"
        repo.write(
            f"test_{name}.py", f"import lib, os\ndef test_it(): assert lib.{name}() and {note}"
        )
    assert act("push", GITHUB_RUN_ID=1)[0] == {"a", "b"}, repo.output
    repo.write("lib.py", "def a(): return 1\ndef b(): return 2\n")
    # Each run of act has a new workspace, so only the cache has main's passes.
    for event, payload, due in (("pull_request", pull_request(), "b"), ("merge_group", None, "ab")):
        shutil.rmtree(act.store / "lane-l.1")
        ran, jobs, _ = act(event, payload, GITHUB_RUN_ID=len(due) + 1)
        assert (ran, jobs["ci-passed"]) == (set(due), "success"), repo.output


def test_a_fork_is_kept_off_our_runners_and_is_red(act):
    ran, jobs, said = act("pull_request", pull_request(repository="stranger/r"))
    assert (ran, jobs) == (FIRST | LAST, passed("first", "last") | {"ci-passed": "failure"})
    assert "gpu was withheld from a fork" in said


def test_a_job_that_skips_for_forks_is_not_due_there(act, repo):
    repo.write("ci.toml", CONFIG.replace("parts = 2", "parts = 2\nforks = 'skip'"))
    ran, jobs, said = act("pull_request", pull_request(repository="stranger/r"))
    assert (ran, jobs) == (FIRST | LAST, passed("first", "last"))
    assert "not due for a fork: gpu" in said


def test_a_job_that_skips_for_forks_still_counts_for_a_branch(act, repo):
    repo.write("ci.toml", CONFIG.replace("parts = 2", "parts = 2\nforks = 'skip'"))
    ran, jobs, _ = act("pull_request", pull_request(), FLAKE="1")
    assert ran >= GPU and jobs["ci-passed"] == "failure"


def test_labels_start_jobs_and_select_files_and_stay_text(act):
    hostile = 'run-ci-"; touch $RAN/a; $(touch $RAN/b)'
    ran, jobs, _ = act("pull_request", pull_request("it's costly", "run-ci-big", hostile))
    assert ran == FIRST | GPU | LAST | {"gpu_big", "costly"}
    assert jobs == passed("first", "gpu", "last", "costly")


def test_only_our_labels_start_anything_and_every_artifact_arrives(act, repo):
    repo.write("ci.toml", CONFIG.replace("[workflow]", "[workflow]\nsuites = ['costly']"))
    keep_only(repo, "costly")
    names = ["memory cuda:0.json", "memory cuda_0.json", ".coverage"]
    saves = f"for name in {names}: mark(os.environ['CI_ARTIFACT_DIR'] + '/' + name, name)"
    repo.write("costly.py", f"{(repo / 'costly.py').read_text()}\n{saves}")

    def labelled(name):
        return pull_request("it's costly", name) | {"action": "labeled", "label": {"name": name}}

    assert act("pull_request", labelled("docs"))[0] == set() and "label-ignored" in repo.output
    ran, jobs, _ = act("pull_request", labelled("it's costly"))
    assert ran == {"costly"} and set(jobs.values()) == {"success"}
    assert "label-ignored" not in repo.output
    arrived = (path.read_text() for path in act.store.glob("suite-costly.1/artifacts/*/*"))
    assert sorted(arrived) == sorted(names)


def test_a_pull_request_with_more_files_than_the_filter_sees_runs_everything(act, repo):
    repo.write("ci.toml", "[workflow]\nsuites = ['gpu']\n[suites.gpu]\npaths = ['src/**']")
    payload = pull_request()
    payload["pull_request"]["changed_files"] = 3001
    assert act("pull_request", payload, CHANGED="README.md")[0] == GPU | {"gpu_big"}


def test_a_schedule_runs_the_nightly_files_too(act, repo):
    repo.write("ci.toml", CONFIG.replace("parts = 2", "target_time = 2"))
    ran, jobs, _ = act("schedule")
    assert ran == FIRST | GPU | LAST | {"gpu_big", "night"}
    assert jobs == passed("first", "gpu", "last", "last-nightly") | {"plan-suite-gpu": "success"}


def test_a_job_installs_the_toolkit_and_leaves_the_tests_python_alone(act, repo, tmp_path):
    """With no index in reach, a small wheel stands for the source, and links to this environment."""
    wheel = tmp_path / "kit-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr(
            "kit.pth",
            "\n".join([str(PROJECT), *(p for p in sys.path if p.endswith("site-packages"))]),
        )
        archive.writestr("kit-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: kit\nVersion: 1")
        archive.writestr(
            "kit-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any"
        )
        scripts = "ci-toolkit = ci_toolkit.__main__:main\nnox = nox.__main__:main\ninvoke = invoke.main:program.run"
        archive.writestr("kit-1.dist-info/entry_points.txt", f"[console_scripts]\n{scripts}")
        archive.writestr("kit-1.dist-info/RECORD", "")
    repo.write(
        "ci.toml", f"[workflow]\nsuites = ['costly']\nmerge_queue = true\ninstall = '{wheel}'"
    )
    keep_only(repo, "costly")
    path = f"{sys.base_prefix}/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    need(
        str(BIN) not in path and not shutil.which("ci-toolkit", path=path),
        "PATH without the toolkit",
    )
    ran, jobs, _ = act("merge_group", path=path)
    assert (ran, jobs) == (
        {"costly"},
        dict.fromkeys(["suite-costly", "check", "ci-passed"], "success"),
    ), repo.output
    assert (act.ran / "costly").read_text() == sys.base_prefix
    assert re.search(r"Running session costly", repo.output)


def test_a_rerun_runs_what_was_red_and_only_a_pull_request_reuses_other_runs(repo, act):
    repo.write(
        "ci.toml",
        "[workflow]\nsuites = ['gpu']\n[suites.gpu]\nreuse = 'traced'\ncontinue_on_error = true\n[reuse]\nignore_env = ['FLAKE', 'JOB_*']",
    )
    everything = GPU | {"gpu_big"}

    def ran(event, run, attempt=1, **more):
        for artifact in act.store.glob("suite-*"):
            shutil.rmtree(artifact)
        payload = pull_request() if event == "pull_request" else None
        return act(event, payload, GITHUB_RUN_ID=run, GITHUB_RUN_ATTEMPT=attempt, **more)[0]

    assert ran("push", 1, FLAKE=1) == everything
    assert ran("push", 1, attempt=2) == {"gpu_2"}, repo.output
    repo.write("gpu_1.py", (repo / "gpu_1.py").read_text() + "changed = True\n")
    assert ran("pull_request", 2) == {"gpu_1"}
    assert ran("push", 3) == everything


def test_another_runner_gets_jaxs_entries_and_each_files_pass_wherever_it_lands(
    repo, act, tmp_path
):
    install = 'mkdir -p "$RUNNER_TEMP/bin" && echo "$RUNNER_TEMP/bin" >>"$GITHUB_PATH"'
    repo.write(
        "ci.toml",
        f"""
        [workflow]
        suites = ["gpu"]
        schedule = ["0 3 * * *"]
        before = [{{ run = '{install}' }}]
        [suites.gpu]
        reuse = "traced"
        parts = 2
        env = {{ PYTHONPATH = "{packages_of(COMPILERS)}", JAX_PLATFORMS = "cpu" }}
        [reuse]
        ignore_env = ["JOB_*"]
        """,
    )
    keep_only(repo, "gpu")
    compiles = (
        "import jax, jax.monitoring\nevents = []\n"
        "jax.monitoring.register_event_listener(lambda event, **_: events.append(event))\n"
        "jax.jit(lambda x: x + 1)(1)\n"
        "mark(os.environ['RAN'] + '/{}', [any('_hits' in e for e in events), os.getcwd()])\n"
    )
    for name in ("gpu_1", "gpu_2"):
        repo.register(f"{name}.py", compiles.format(name), suite="gpu")
    repo.register("gpu_big.py", "mark(os.environ['RAN'] + '/gpu_big')", suite="gpu", est=0.1)

    def ran(event, run):
        for artifact in [
            *act.store.glob("suite-*"),
            *act.store.glob("merged.*"),
            *act.store.glob("passes.*"),
        ]:
            shutil.rmtree(artifact)
        names, jobs, _ = act(
            event, pull_request() if event == "pull_request" else None, GITHUB_RUN_ID=run
        )
        assert set(jobs.values()) == {"success"}, repo.output
        plan = json.loads((act.store / "merged.suite-gpu.1/results.json").read_text())["planned"]
        return {name: (act.ran / name).read_text() for name in names}, plan

    first, plan = ran("push", 1)
    assert first["gpu_1"].startswith("[False") and {"gpu_1.py", "gpu_2.py"} & {*plan["1/2"]}
    repo.register("added.py", compiles.format("added"), suite="gpu", est=50)
    second, plan = ran("pull_request", 2)
    assert list(second) == ["added"] and plan["1/2"] == ["added.py"]
    assert second["added"].startswith("[True") and second["added"][6:] != first["gpu_1"][7:]
    assert ran("schedule", 3)[0]["added"].startswith("[False")


@pytest.mark.parametrize("parts", [1, 2])
def test_a_pull_request_on_a_red_main_is_told_which_failure_is_its_own(repo, act, parts):
    repo.write(
        "ci.toml",
        f"[workflow]\nsuites = []\n[lanes.l]\nspread = true\ntests = ['t']\nparts = {parts}",
    )
    repo.write("t/test_a.py", "def test_theirs(): assert 0")
    repo.write("t/test_b.py", "def test_ours(): assert 1")
    act("push", GITHUB_RUN_ID=1)
    payload = pull_request()
    payload["pull_request"]["base"] = {"ref": "main", "sha": repo.git("rev-parse", "HEAD")}
    repo.git("checkout", "-qb", "topic")
    repo.write("t/test_b.py", "def test_ours(): assert 0")
    for attempt in (2, 3):  # The first run of the pull request is not taken for main's.
        act("pull_request", payload, GITHUB_RUN_ID=2, GITHUB_RUN_ATTEMPT=attempt)
        results = act.store / f"{'merged.' * (parts > 1)}lane-l.{attempt}/results.json"
        known = {
            result["id"]: result["known"] for result in json.loads(results.read_text())["results"]
        }
        assert known == {"t/test_a.py": "base", "t/test_b.py": "new"}, repo.output


def test_a_test_file_that_would_run_nowhere_is_red(repo, act):
    repo.write("ci.toml", "[lanes.unit]\npaths = ['src/**']\ntests = ['test_lane.py']\n[suites.first]\nbefore = [{ run = 'touch before' }]")  # fmt: skip
    keep_only(repo, "first")
    repo.write("test_lane.py", "import os\ndef test_it(): open(os.environ['RAN'] + '/lane', 'w')")
    forgets = partial(repo.write, "test_new.py", "def test_it(): assert 0")
    ran, jobs, said = act("pull_request", pull_request(), afterwards=forgets, CHANGED="ci.toml")
    assert ran == {"first", "lane"} and "::error::check failed" in said
    assert {job for job, result in jobs.items() if result == "failure"} == {"check", "ci-passed"}
