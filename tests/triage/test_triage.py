"""`ci-toolkit triage`, on real repositories with real commits."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from tests.environments import packages_of
from tests.harness import BIN, CUES, TASKS, alive, linux_only, wait_until
from tests.triage.planted import KINDS, install, plant
from tests.workers.driving import with_plugins

REASONS = {
    "shallow": "git fetch --unshallow",
    "ignored tool": "build/tool, which git ignores",
    "namespace package": "an installed copy of space",
    "child's own env": "with another PYTHONPATH or a cleared environment",
}


def fail(repo, *command):
    """Runs it until it is red, which a flaky test may take a while to be."""
    runs = (repo.start(*command) for _ in range(60))
    assert any(run.communicate() and run.returncode == 1 for run in runs)


def findings(repo, *arguments, **options):
    found = repo.json("triage", *arguments, **options)["failures"]
    repo.evidence = "\n".join(line for finding in found for line in finding.pop("evidence"))
    return found


def state_of(repo):
    files = (path for path in repo.root.rglob("*") if path.is_file())
    return {path: path.stat().st_mtime_ns for path in files if ".ci-toolkit" not in path.parts}


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", len(KINDS)))))
def test_it_names_the_planted_cause_and_touches_nothing(repo, seed):
    planted = plant(repo, seed)
    fail(repo, *planted.command)
    before = state_of(repo)
    assert findings(repo) == [planted.finding], repo.evidence
    assert state_of(repo) == before
    assert REASONS.get(KINDS[seed % len(KINDS)], "") in repo.evidence


@pytest.mark.parametrize(
    ("cause", "size"), [("commit", {"commits": 64}), ("order", {"tests": 200})]
)
def test_one_among_many_takes_at_most_25_runs(repo, cause, size):
    planted = plant(repo, 7, cause, **size)
    fail(repo, *planted.command)
    assert findings(repo, "--out", "../experiments") == [planted.finding], repo.evidence
    assert 12 <= len(list((repo / "../experiments").glob("*/console.log"))) <= 25


@pytest.fixture
def project(repo):
    repo.write(".gitignore", "__pycache__\n*.egg-info\n.venv\n")
    repo.write("src/lib/__init__.py", "VALUE = 1")
    repo.write("pytest.ini", "[pytest]\npythonpath = src")
    repo.write("tests/test_a.py", "import lib\ndef test_it(): assert lib.VALUE == 1")
    repo.commit()
    return repo


def broken(repo):
    repo.write("src/lib/__init__.py", "VALUE = 22")
    return repo.commit()


def causes(repo, *arguments, **options):
    return [(one["cause"], one.get("commit")) for one in findings(repo, *arguments, **options)]


def test_on_main_it_looks_back_for_a_pass_and_a_later_edit_does_not_mislead_it(project):
    culprit = [project.commit(), broken(project), *(project.commit() for _ in range(5))][1]
    project.cli("pytest", "--out", "../../red", status=1, cwd="tests")
    project.write("src/lib/__init__.py", "VALUE = 1")
    project.write("tasks.py", TASKS)
    output = project.cli("triage", "../red", program="invoke")
    assert f"commit  tests/test_a.py::test_it first fails at {culprit[:12]} (change)" in output


def test_a_change_that_is_not_committed_a_new_test_and_a_file_that_cannot_be_imported(project):
    project.git("checkout", "-qb", "topic")
    project.write("tests/test_b.py", "def test_old(): pass")
    project.commit()
    project.write("tests/test_b.py", "def test_old(): pass\ndef test_new(): assert 0")
    added = project.commit()
    project.write("tests/test_c.py", "import missing")
    unimportable = project.commit()
    project.write("src/lib/__init__.py", "VALUE = 22")
    project.cli("pytest", "--continue-on-collection-errors", status=1)
    assert causes(project) == [("commit", ""), ("commit", added), ("commit", unimportable)], (
        project.evidence
    )


@pytest.mark.parametrize("kind", ["lane", "script", "pipeline"])
def test_the_other_kinds_of_work(project, kind):
    project.write(
        "check.py", "import sys; sys.path.append('src'); import lib; assert lib.VALUE == 1"
    )
    project.write("example/run.sh", "grep -q 'VALUE = 1' ../src/lib/__init__.py")
    project.write(
        "ci.toml",
        "[lanes.l]\nmarkers = 'not slow'\n[suites.s]\nfiles = ['check.py']\nbackend = 'cpu'\n[pipelines.p]\n"
        "examples = ['example']\nmodes = ['cpu']\nsteps = [{kind = 'run', command = 'cd {source} && sh run.sh'}]",
    )
    project.commit()
    culprit = broken(project)
    commands = {
        "lane": ["lane", "l"],
        "script": ["run", "check.py", "--suite", "s"],
        "pipeline": ["pipeline", "p"],
    }
    project.cli(*commands[kind], status=1)
    assert causes(project) == [("commit", culprit)], project.evidence


@pytest.mark.parametrize("how", ["path", "finder", "copy", "data"])
def test_a_run_at_another_commit_counts_only_with_that_commits_code(project, how):
    project.write("pytest.ini", "[pytest]")
    layout = "packages = ['lib']\npackage-dir.lib = 'src/lib'" if how == "finder" else ""
    project.write(
        "pyproject.toml",
        f"[project]\nname = 'lib'\nversion = '1'\n[tool.setuptools]\n{layout}".removesuffix(
            "[tool.setuptools]\n"
        ),
    )
    if how == "data":
        source = str(project / "src/lib/__init__.py")
        project.write(
            "tests/test_a.py", f"def test_it(): assert open({source!r}).read()[-1] == '1'"
        )
    project.commit()
    culprit = broken(project)
    project.cli("pytest", *install(project, *["-e"] * (how != "copy")), status=1)
    found = causes(project)
    if how in ("path", "finder"):
        assert found == [("commit", culprit)], project.evidence
    else:
        why = "an installed copy of lib" if how == "copy" else "belongs to your checkout"
        assert found == [("unknown", None)] and why in project.evidence


def test_it_installs_nothing_and_says_when_it_has_no_answer(project):
    project.write("ci.toml", "[lanes.l]\nsetup = ['pwd >>$HOME/installed']")
    project.env["HOME"] = str(project.root.parent)
    project.commit()
    project.write("src/lib/__init__.py", "VALUE = )")
    project.commit()
    broken(project)
    project.cli("lane", "l", status=1)
    assert causes(project) == [("unknown", None)] and "may install something" in project.evidence
    assert set((project / "../installed").read_text().splitlines()) == {str(project.root)}
    project.cli("pytest", status=1)
    assert causes(project) == [("unknown", None)] and "no answer just before" in project.evidence
    assert (
        causes(project, "--timeout", "0.01") == [("unknown", None)]
        and "used up" in project.evidence
    )
    assert "--base nothing" in project.dispatch("triage", "--base", "nothing", status=2)
    project.write("src/lib/__init__.py", "VALUE = 1")
    project.cli("pytest")
    assert "has no failure" in project.dispatch("triage")


def test_ctrl_c_leaves_no_process_and_no_checkout(project, tmp_path):
    hangs = "    if 'ci-triage' in __file__: mark(os.environ['CUE'], json.dumps([os.getpid(), __file__])); time.sleep(300)"
    project.write(
        "tests/test_a.py",
        f"import json, lib\n{CUES}\ndef test_it():\n{hangs}\n    assert lib.VALUE == 1",
    )
    project.commit()
    broken(project)
    project.cli("pytest", status=1)
    process = project.start("triage", env={"CUE": str(tmp_path / "cue")})
    pid, file = json.loads(project.wait_for("../cue"))
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert process.returncode == 130 and not alive(pid) and not Path(file).parents[3].exists()
    assert len(project.git("worktree", "list").splitlines()) == 1


def test_failures_that_look_alike_share_runs_and_each_keeps_its_own_cause(project):
    tests = """
        import lib, os, pytest
        @pytest.mark.parametrize("n", range(3))
        def test_it(n):
            os.spoilt = lib.VALUE
            assert lib.VALUE == 1
        def test_spoilt(): assert getattr(os, "spoilt", 1) == 1
        def test_always(): assert 2 == 1
    """
    project.write("tests/test_a.py", tests)
    project.commit()
    project.git("checkout", "-qb", "topic")
    culprit = broken(project)
    project.cli(
        "pytest", "--jobs", "1", "-p", "no:cacheprovider", "-W", "error", "--assert=plain", status=1
    )
    found = causes(project, "--out", "../experiments")
    assert found == [("commit", culprit)] * 3 + [("order", None), ("base", None)], project.evidence
    assert len(list((project / "../experiments").glob("*/console.log"))) <= 50


def test_experiments_leave_pytests_cache_alone(project):
    project.write("tests/test_a.py", "def test_it(): assert 0")
    project.commit()
    project.cli("pytest", status=1)
    (failed := project / ".pytest_cache/v/cache/lastfailed").unlink()
    assert causes(project) and not failed.exists()


@pytest.mark.parametrize("commit", [["-a"], ["src"]])
def test_from_a_hook_it_leaves_the_commit_whole(project, commit):
    """Each test also makes a repository of its own, as many do."""
    own = "subprocess.run('git init -q . && git read-tree --empty; env | grep ^GIT_ >>$SEEN', shell=True, cwd=tmp_path)"
    project.write("tests/test_a.py", f"import lib, subprocess\ndef test_it(tmp_path): {own}; assert lib.VALUE == 1")  # fmt: skip
    project.commit()
    hook = "#!/bin/sh\nci-toolkit pytest --jobs 1 || ci-toolkit triage --json >../found"
    project.write(".git/hooks/pre-commit", hook, executable=True)
    project.write("src/lib/__init__.py", "VALUE = 22")
    who, seen = ["-c", "user.name=t", "-c", "user.email=t@example.invalid"], project / "../seen"
    project.cli(*who, "commit", "-m", "edit", *commit, program="git", env={"SEEN": str(seen)})
    assert project.git("show", "HEAD:src/lib/__init__.py") == "VALUE = 22"
    assert project.git("status", "--porcelain") == "" and seen.read_text() == ""
    assert json.loads((project / "../found").read_text())["failures"][0]["cause"] == "commit"


@pytest.mark.parametrize("command", [["pytest"], ["run", "s"]])
def test_it_replaces_no_report_that_addopts_asks_for(project, command):
    python = with_plugins(project, "pytest_cov", "pytest_html.plugin", "pytest_html.fixtures", "pytest_metadata.plugin")  # fmt: skip
    reports = "--cov=lib --cov-report=xml --cov-report=html --junitxml=j.xml --html=r.html --basetemp=kept"
    project.write(
        "pytest.ini", f"[pytest]\npythonpath = src\naddopts = {reports}\nlog_file = t.log"
    )
    project.write("ci.toml", f"[suites.s]\nfiles = ['tests']\nbackend = 'cpu'\npython = '{python}'")
    project.write(".gitignore", "__pycache__\nr.html\nassets\nkept\n")
    project.commit()
    culprit = broken(project)
    project.cli(*command, status=1)
    project.write("kept/mine", "")
    before = state_of(project)
    assert {"coverage.xml", "j.xml", "r.html", "t.log"} <= {path.name for path in before}
    assert causes(project) == [("commit", culprit)], project.evidence
    assert state_of(project) == before


@linux_only
def test_after_sigkill_its_test_ends(project):
    waits = "os.path.exists('../again') and (mark('../pid', os.getpid()), time.sleep(300))"
    project.write("tests/test_a.py", f"{CUES}def test_it(): {waits}; assert 0")
    project.cli("pytest", status=1)
    project.write("../again", "")
    triage = project.start("triage")
    pid = int(project.wait_for("../pid"))
    triage.kill()
    wait_until(lambda: not alive(pid), 15)


def runs_in(folder):
    return len(list(folder.glob("*/console.log")))


def test_a_copy_must_fail_with_the_numbers_that_repeat_and_with_no_others(project):
    project.write(".git/info/exclude", "table\n")
    tests = """
        import lib, os, random
        EXTRA = 7 * os.path.exists("table")
        def test_hidden(): assert lib.VALUE + EXTRA == 0
        def test_noisy(): assert lib.VALUE + random.random() < 2, (object(), random.random())
    """
    project.write("tests/test_a.py", tests)
    project.commit()
    culprit = broken(project)
    project.write("table", "")
    project.write("notes.txt", "")
    project.cli("pytest", status=1)
    assert causes(project) == [("unknown", None), ("commit", culprit)], project.evidence
    assert "in a copy of the tested code, it failed with other numbers" in project.evidence


@pytest.mark.parametrize("depth", [1, 2])
def test_a_shallow_clone_of_a_merge_blames_neither_the_base_nor_its_last_commit(project, depth):
    project.git("checkout", "-qb", "topic")
    broken(project)
    project.commit()
    project.git("checkout", "-q", "main")
    project.git("-c", "user.name=a", "-c", "user.email=a@example.invalid", "merge", "--no-ff", "-qm", "m", "topic")  # fmt: skip
    project.git("clone", "-q", f"--depth={depth}", project.root.as_uri(), "../clone")
    project.root = project.root.with_name("clone")
    project.env |= {"GITHUB_REF": "refs/pull/1/merge", "GITHUB_SHA": project.git("rev-parse", "@")}
    project.write("untracked.txt", "")
    project.cli("pytest", status=1)
    output = project.cli("triage")
    assert "unknown tests/test_a.py::test_it" in output and "fetch-depth: 0" in output
    assert output.startswith("no other commit can be tried") == (depth == 1)


@pytest.mark.parametrize("lane", ["uv = {}", "uv = {}\nsync = {}"])
def test_a_uv_lane_keeps_its_environment_at_commits_with_the_same_lock(project, lane):
    project.write("pytest.ini", "[pytest]")
    project.write("pyproject.toml", "[project]\nname = 'lib'\nversion = '1'\n[tool.uv]\npackage = false")  # fmt: skip
    project.write("ci.toml", f"[lanes.l]\n{lane}")
    project.env |= {"UV_PYTHON": sys.executable, "UV_OFFLINE": "1"}
    project.cli("sync", "-q", program=BIN / "uv")
    paths = f"{packages_of('pytest9')}\n{project / 'src'}"
    (next(project.root.glob(".venv/lib/*/site-packages")) / "own.pth").write_text(paths)
    lock = (project / "uv.lock").read_text()
    project.write("uv.lock", f"{lock}# other\n")
    project.commit()
    project.git("checkout", "-qb", "topic")
    project.write("uv.lock", lock)
    culprit = [project.commit(), broken(project), project.commit()][1]
    project.cli("lane", "l", status=1)
    assert causes(project, "--out", "../experiments") == [("commit", culprit)], project.evidence
    assert "needs other packages" in project.evidence and runs_in(project / "../experiments") <= 12


def test_one_bug_in_many_files_takes_one_search_and_one_test_can_be_named(project):
    for number in range(6):
        text = f"import lib\ndef test_it(): assert lib.VALUE + {number} == {number + 1}"
        project.write(f"tests/test_{number}.py", text)
    project.commit()
    culprit = broken(project)
    project.cli("pytest", status=1)
    output = project.cli("triage", "--out", "../all")
    assert output.count(f"first fails at {culprit[:12]}") == 1 and "the same for tests/" in output
    assert runs_in(project / "../all") == 12 + 6
    named = findings(project, "test_3.py::test_it", cwd="tests")
    assert named == [{"test": "tests/test_3.py::test_it", "cause": "commit", "commit": culprit}]
    refusal = project.dispatch("triage", "tests/test_3.py::test_i", status=2)
    assert "Did you mean `tests/test_3.py::test_it`" in refusal
