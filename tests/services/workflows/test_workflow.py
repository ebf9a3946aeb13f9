import shutil
import subprocess

import pytest
import yaml

from tests.harness import NOXFILE, PROJECT, TASKS, need

CONFIG = """
[suites.runtime-1gpu]
runs_on = ["self-hosted", "h100"]
secrets = ["HF_TOKEN"]
paths = ["python/**"]
target_time = "20m"
[suites.night]
nightly = true
[lanes.unit]
parts = 2
[lanes.plan]
[pipelines.presmoke]
[workflow]
schedule = ["0 3 * * *"]
before = [{ run = "pip install ./toolkit\\necho on: yes" }]
after = [{ if = "failure()", run = "nvidia-smi" }]
"""


def linted(repo, name):
    need(shutil.which("actionlint"), "actionlint")
    repo.write(
        ".github/actionlint.yaml",
        "self-hosted-runner:\n  labels: [h100, tpu-ci, cuda-box, amd-box]",
    )
    done = subprocess.run(["actionlint"], cwd=repo.root, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    return yaml.safe_load((repo / ".github/workflows" / name).read_text())


def ours(step):
    names = ("Install ci-toolkit", "Clear what was carried")
    return step.get("name") in names or step.get("id") in ("part", "space")


def commands(job):
    return [step["run"] for step in job["steps"] if "run" in step and not ours(step)]


def test_marins_workflow(repo):
    shutil.copy(PROJECT / "examples/marin/ci.toml", repo.root)
    repo.write("tasks.py", TASKS)
    repo.cli("workflow")
    workflow = linted(repo, "levanter-tests.yaml")
    changes, *hosted, tpu, _, _, _ = workflow["jobs"].values()
    assert workflow["on"]["push"] == {"branches": ["main"]} and "pull_request" in workflow["on"]
    assert workflow["concurrency"]["cancel-in-progress"] and workflow["permissions"] == {
        "contents": "read"
    }
    (env,) = (step["env"] for step in tpu["steps"] if step.get("name") == "Run")
    assert env["CI_TOOLKIT_HISTORY"].startswith("${{ runner.tool_cache }}/")
    filters = yaml.safe_load(changes["steps"][1]["with"]["filters"])
    assert filters["lane-tpu-tests"] == [
        "lib/levanter/**",
        "lib/haliax/**",
        "uv.lock",
        ".github/workflows/levanter-tests.yaml",
        "ci.toml",
    ]
    assert [
        (job["runs-on"], "fork" in job["if"] or "head.repo" in job["if"]) for job in hosted
    ] == [("ubuntu-latest", False)] * 4
    assert (tpu["runs-on"], tpu["timeout-minutes"], hosted[3]["timeout-minutes"]) == (
        "tpu-ci",
        15,
        15,
    )
    assert "head.repo.full_name == github.repository" in tpu["if"]
    named = {step.get("name"): step for step in tpu["steps"]}
    run = named["Run"]
    (upload,) = (step for step in tpu["steps"] if "upload-artifact" in step.get("uses", ""))
    (hosted_env,) = (step["env"] for step in hosted[3]["steps"] if step.get("name") == "Run")
    assert (
        run["run"] == "exec invoke tpu-tests --out ci-results"
        and run["env"]["HF_TOKEN"] == "${{ secrets.HF_TOKEN }}"
    )
    assert run["env"]["IMAGE_REGISTRY"] == "${{ secrets.IMAGE_REGISTRY || vars.IMAGE_REGISTRY }}"
    assert {"TORCH_CPU_INDEX", "PUBLIC_INDEX"} <= set(hosted_env)
    assert named["Install ci-toolkit"]["env"] == {"SOURCE": "${{ vars.CI_TOOLKIT_SOURCE }}"}
    assert (upload["if"], upload["with"]["path"]) == ("always()", "ci-results")


@pytest.fixture
def configured(repo):
    repo.write("ci.toml", CONFIG)
    repo.write("noxfile.py", NOXFILE)
    repo.write("tasks.py", TASKS)
    repo.register("a.py", suite="runtime-1gpu")
    repo.register("b.py", suite="night", more=", nightly=True")
    repo.register("c.py", suite="odd ${{ secrets.X }}; rm")
    return repo


def test_parts_become_plan_matrix_and_merge(configured):
    configured.cli("workflow")
    jobs = linted(configured, "ci-toolkit.yml")["jobs"]
    assert (
        commands(jobs["plan-suite-runtime-1gpu"])[1]
        == "ci-toolkit plan runtime-1gpu --target-time 20m --github-output"
    )
    assert commands(jobs["suite-runtime-1gpu"]) == [
        "pip install ./toolkit\necho on: yes",
        "exec nox -s runtime_1gpu -- --part ${{ matrix.part }} --out ci-results",
        "nvidia-smi",
    ]
    assert (
        "head.repo" in jobs["plan-suite-runtime-1gpu"]["if"]
        and "always()" in jobs["merge-suite-runtime-1gpu"]["if"]
    )
    assert jobs["lane-unit"]["strategy"]["matrix"] == {"part": ["1/2", "2/2"]}
    assert commands(jobs["lane-plan"])[1].startswith("exec ci-toolkit lane plan")
    assert "suite-night" in jobs and "${{ secrets.X" not in yaml.dump(jobs, width=999)
    assert list(configured.run("night")) == ["b.py"]


def test_check_fails_on_drift_and_a_persons_file_is_never_replaced(configured):
    configured.cli("workflow", "--check", status=1)
    configured.cli("workflow")
    configured.cli("workflow", "--check")
    configured.write("ci.toml", CONFIG.replace("parts = 2", "parts = 3"))
    assert "does not match" in configured.cli("workflow", "--check", status=1)
    configured.write(".github/workflows/ci-toolkit.yml", "name: mine")
    configured.dispatch("workflow", status=2)


def test_the_weekly_job_updates_estimates_and_opens_a_pull_request(configured):
    configured.cli("workflow", "--est-times")
    (job,) = linted(configured, "ci-toolkit-est-times.yml")["jobs"].values()
    assert "update-est-times" in commands(job)[1] and "gh pr create" in commands(job)[2]


def test_each_backend_and_kind_of_file_gets_its_job_and_a_cloud_job_only_if_listed(repo):
    repo.register("a.py", backend="cuda")
    repo.register("b.py", backend="cuda", more=", nightly=True")
    repo.register("c.py", backend="amd", more=", nightly=True")
    config = "[suites.s]\nruns_on = ['{backend}-box']\n[pipelines.p]\nparts = 3\nmax_parallel = 2\n[cloud.phone]\nneeds = ['p']\n"
    repo.write("ci.toml", config)
    assert "2 job(s), such as s, belong to the schedule" in repo.cli("workflow")
    jobs = linted(repo, "ci-toolkit.yml")["jobs"]
    suites = {
        id: (job["runs-on"], commands(job)[0], "schedule" in job["if"])
        for id, job in jobs.items()
        if id.startswith("suite")
    }
    assert suites == {
        "suite-s-amd": (
            "amd-box",
            "exec ci-toolkit run s --device amd --nightly --out ci-results",
            True,
        ),
        "suite-s-cuda": ("cuda-box", "exec ci-toolkit run s --device cuda --out ci-results", False),
        "suite-s-cuda-nightly": (
            "cuda-box",
            "exec ci-toolkit run s --device cuda --nightly --out ci-results",
            True,
        ),
    }
    assert jobs["pipeline-p"]["strategy"]["max-parallel"] == 2 and "cloud-phone" not in jobs
    repo.write("ci.toml", config + "[workflow]\ncloud = ['phone']")
    repo.cli("workflow")
    jobs = linted(repo, "ci-toolkit.yml")["jobs"]
    assert (
        "head.repo" in jobs["cloud-phone"]["if"]
        and "QDC_API_KEY" in jobs["cloud-phone"]["steps"][-2]["env"]
    )
    assert set(jobs["ci-passed"]["needs"]) == jobs.keys() - {"ci-passed"}


@pytest.mark.parametrize(
    ("needs", "words"),
    [("b", "Remove one of these from `needs`"), ("aa", "which has no job in the workflow")],
)
def test_a_wrong_stage_is_refused(repo, needs, words):
    repo.write("ci.toml", f"[lanes.a]\nneeds = ['{needs}']\n[lanes.b]\nneeds = ['a']")
    assert words in repo.dispatch("workflow", status=2)


def test_names_that_would_give_one_id_get_distinct_jobs(repo):
    suites = [("small", "cuda"), ("small", "amd"), ("small-amd", "amd"), ("Small_amd", "amd"), ("x" * 120, "cpu")]  # fmt: skip
    for number, (suite, backend) in enumerate(suites):
        repo.register(f"{number}.py", suite=suite, backend=backend)
    assert "Set `runs_on`" in repo.dispatch("workflow")
    jobs = linted(repo, "ci-toolkit.yml")["jobs"]
    assert len({id.lower() for id in jobs}) == 7 and max(map(len, jobs)) < 100
    assert "suite-small-cuda" in jobs


def test_a_job_outlasts_our_limits_keeps_no_credentials_and_shares_one_install_script(repo):
    lane = "[lanes.l]\ntimeout = 600\nsetup = ['a', 'b']\nparts = 2\npaths = ['a']\npr_label = 'go'"
    repo.write("ci.toml", f"{lane}\n[suites.s]\ntimeout = 36000")
    repo.register("a.py")
    assert "runs_on" not in repo.dispatch("workflow")
    workflow = linted(repo, "ci-toolkit.yml")
    jobs = workflow["jobs"]
    assert (jobs["lane-l"]["timeout-minutes"], jobs["suite-s"]["timeout-minutes"]) == (145, 615)
    steps = [step for job in jobs.values() for step in job["steps"]]
    checkouts = [step["with"] for step in steps if "checkout" in step.get("uses", "")]
    assert [own["persist-credentials"] for own in checkouts] == [False] * 5
    assert str(workflow).count("needs Python 3.11") == 1
    assert workflow["concurrency"]["group"].endswith("'go') && 'tests' || github.run_id }}")


def test_it_says_when_no_step_installs_the_project(repo):
    repo.write("ci.toml", config := "[workflow]\ninstall = 'ci-toolkit'\n[lanes.unit]\n")
    assert "no step installs what the tests of unit need" in repo.cli("workflow")
    repo.write("ci.toml", config + "before = [{ run = 'pip install .' }]")
    assert "no step installs" not in repo.cli("workflow")


@pytest.mark.parametrize("line", ["name: PR Test\n", "\ufeffname: 'PR Test'  # ours\r\n"])
def test_it_says_when_another_workflow_has_its_name(repo, line):
    repo.write(".github/workflows/old.yaml", line + "on: push\n")
    repo.write(".github/workflows/more.yml", "name: PR Test 2\njobs:\n  a:\n    name: PR Test\n")
    repo.write("ci.toml", "[lanes.unit]\n")
    for _ in range(2):
        said = repo.cli("workflow")
        assert "old.yaml is called 'PR Test' too" in said and said.count("is called") == 1
    repo.write("ci.toml", "[workflow]\nname = 'Devices'\n[lanes.unit]\n")
    assert "is called" not in repo.cli("workflow")


def test_the_config_and_the_files_that_it_names_count_whatever_paths_says(repo):
    lane = "paths = ['src/**']\ncwd = 'lib'\nsetup = ['sh \"$PWD/prepare.sh\" && cd .. && true -rneeds.txt']\nignore = ['../README.md']"
    repo.write("ci.toml", f"[lanes.unit]\n{lane}\n[lanes.other]\npaths = ['src/**']")
    for name in ("lib/prepare.sh", "needs.txt", "README.md"):
        repo.write(name, "")
    repo.write("lib/test_a.py", "def test_a(): pass")
    repo.dispatch("workflow")
    changes = linted(repo, "ci-toolkit.yml")["jobs"]["changes"]
    filters = yaml.safe_load(changes["steps"][1]["with"]["filters"])
    assert filters["lane-unit"][2:] == ["ci.toml", "lib/prepare.sh", "needs.txt"]
    assert filters["lane-other"][2:] == ["ci.toml"]
    for name in ("ci.toml", "lib/prepare.sh", "needs.txt", "README.md"):
        repo.commit()
        repo.write(name, (repo / name).read_text() + "\n")
        output = repo.cli("lane", "unit", "--changed-since", "HEAD")
        assert ("1 passed" in output) == (name != "README.md"), output


MARKER = "from ci_toolkit import register_cpu_ci\nregister_cpu_ci(1, {!r}{})\n"


@pytest.mark.parametrize(
    ("config", "name", "source", "statuses"),
    [
        ("", "test/unit/test_new.py", "def test_it(): pass", (1, 0)),
        ("", "test/unit/test_new.py", MARKER.format("unti", ""), (1, 1)),
        ("", "test/unit/test_new.py", MARKER.format("unit", ", nightly=True"), (0, 1)),
        ("suites = ['unit']", "test/unit/test_new.py", MARKER.format("results", ""), (1, 0)),
        ("", "test/unit/test_utils.py", "def helper(): pass", (0, 0)),
        ("", "tools/test_own.py", "def test_it(): pass", (0, 0)),
        ("", "test/unit/test_new.py", MARKER.format("unit", ", nightlly=True"), (0, 0)),
        ("", "ci.toml", "[workflow]\nname = 'Another'\n[suites.gone]", (0, 0)),
    ],
)
def test_only_tests_that_would_run_nowhere_make_the_check_red(repo, config, name, source, statuses):
    repo.write("ci.toml", f"[workflow]\n{config}")
    repo.register("test/unit/test_a.py", suite="unit")
    repo.dispatch("workflow")
    repo.write(name, source)
    repo.dispatch("check", "--only-unrun", status=statuses[0])
    output = repo.dispatch("workflow", "--check", "--only-unrun", status=statuses[1])
    assert ("warning" in output) == (name == "ci.toml")


@pytest.mark.parametrize(
    ("config", "runner"), [("", ["self-hosted", "h100"]), ("install = 'x'", "ubuntu-latest")]
)
def test_the_check_runs_where_the_toolkit_is_known_to_be(repo, config, runner):
    repo.write("ci.toml", f"[workflow]\n{config}\n[lanes.l]\nruns_on = ['self-hosted', 'h100']")
    repo.dispatch("workflow")
    jobs = linted(repo, "ci-toolkit.yml")["jobs"]
    assert jobs["check"]["runs-on"] == runner and "check" in jobs["ci-passed"]["needs"]
    assert ("head.repo" in jobs["check"].get("if", "")) == (not config)
