import json
import re
import subprocess
import sys

import pytest

from tests.harness import NOXFILE, PROJECT, TASKS

FRONT_ENDS = {
    "ci-toolkit": ["run", "runtime-1gpu"],
    "nox": ["-s", "runtime_1gpu", "--"],
    "invoke": ["runtime-1gpu"],
}


@pytest.fixture
def user(repo):
    repo.write("noxfile.py", NOXFILE)
    repo.write("tasks.py", TASKS)
    repo.register(
        "a.py", "mark('ran'); sys.exit(int(os.environ.get('STATUS', 0)))", suite="runtime-1gpu"
    )
    return repo


@pytest.mark.parametrize("program", FRONT_ENDS)
def test_the_examples_two_parts_run_each_file_exactly_once(repo, program):
    env = {"CUDA_VISIBLE_DEVICES": "", "CI_TOOLKIT_HISTORY": str(repo / "history")}
    ran = []
    for part in ("1/2", "2/2"):
        flags = ["--part", part, "--out", repo / "out"]
        repo.cli(*FRONT_ENDS[program], *flags, program=program, cwd=PROJECT, env=env)
        ran += [(id.rpartition("test_")[2], status) for id, status in repo.statuses().items()]
    passing = [
        (f"{name}.py", "passed")
        for name in ("attention", "quantize", "rms_norm", "sampling", "softmax")
    ]
    assert sorted(ran) == sorted([*passing, ("fp4.py", "skipped")])


@pytest.mark.parametrize("program", FRONT_ENDS)
def test_a_failure_and_a_usage_error_keep_their_exit_status(user, program):
    user.cli(*FRONT_ENDS[program], program=program, env={"STATUS": "9"}, status=1)
    status = 1 if program == "nox" else 2
    assert "count from 1" in user.cli(
        *FRONT_ENDS[program], "--part", "3/2", program=program, status=status
    )


def test_bare_nox_starts_nothing_and_the_dashed_spelling_works(user):
    user.cli(program="nox")
    assert not (user / "ran").exists()
    user.cli("-s", "runtime-1gpu", program="nox")
    assert (user / "ran").exists()


def test_listing_survives_a_broken_test_file_and_a_broken_config(user):
    user.write("broken.py", "register_cuda_ci(oops")
    user.register("off.py", suite="", more=", disabled='x'")
    assert re.findall(r"(?m)^- (runtime\S*)", user.cli("-l", program="nox")) == ["runtime_1gpu"]
    assert "runtime-1gpu" in user.cli("-l", program="invoke")
    user.write("ci.toml", "nonsense = 1")
    assert "unknown key" in user.cli("-l", program="nox")


def test_a_users_own_name_wins_then_our_command(user):
    user.register("b.py", "mark('suite named plan')", suite="plan")
    own = "def runtime_1gpu(_): print('their own')\n"
    user.write("noxfile.py", f"import nox\n{NOXFILE}@nox.session(python=False)\n{own}")
    user.write(
        "tasks.py", f"from invoke import task\n{TASKS}@task\n{own}@task\ndef docs(_): print('docs')"
    )
    assert "their own" in (output := user.cli("-s", "runtime_1gpu", program="nox"))
    assert "Warning" not in output
    assert user.cli("runtime-1gpu", "docs", program="invoke") == "their own\ndocs\n"
    assert "part 2/2" in user.cli("-s", "plan", "--", "plan", "--parts", "2", program="nox")
    assert not (user / "ran").exists() and not (user / "suite named plan").exists()
    user.cli("run", "plan")
    assert (user / "suite named plan").exists()


def test_under_invoke_a_flag_is_repeated_for_several_values(user):
    user.register("b.py", "assert {'csv', 'decimal'} <= set(sys.modules)", suite="other")
    flags = [
        "--suite",
        "runtime-1gpu",
        "--suite",
        "other",
        "--preload",
        "csv",
        "--preload",
        "decimal",
    ]
    assert "2 passed" in user.cli("run", *flags, "-k", ".py", "--no-fast-exit", program="invoke")
    plan = json.loads(user.cli("plan", "other", "--parts", "2", "--json", program="invoke"))
    assert [part["files"] for part in plan["parts"]] == [["b.py"], []]
    assert "--timeout-per-file" in user.cli("--help", "runtime-1gpu", program="invoke")


def test_markers_import_nothing_else():
    script = (
        "import sys; before = set(sys.modules)\n"
        "from ci_toolkit import register_cuda_ci, register_anything_ci\n"
        "assert register_cuda_ci(1, 's', own=2) is None\n"
        "print(*set(sys.modules) - before)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "ci_toolkit\n"


@pytest.mark.parametrize("program", ["nox", "invoke"])
def test_a_listing_has_the_users_own_names_before_our_commands(user, program):
    user.write("ci.toml", "[lanes.zeta]")
    names = re.findall(r"(?m)^[ -] (\w+)", user.cli("-l", program=program))
    assert {name[:4] for name in names[:2]} == {"runt", "zeta"} and names[2:4] == [
        "pytest",
        "triage",
    ]
