"""A pass is reused in the same checkout and surroundings, and in no other."""

import gzip
import json
import re
import shutil
import subprocess
import sys

import pytest

from ci_toolkit.reuse import store as stores
from ci_toolkit.reuse.programs import Program
from tests.environments import BUILDERS, packages_of
from tests.harness import BIN, PROJECT, need, need_python
from tests.stand_ins import gpus

COUNTS = "open(os.environ['RUNS'], 'a').write(os.path.basename(__file__)[:-3] + ' ')\n"


@pytest.fixture
def project(repo):
    repo.env["RUNS"] = str(repo.root.parent / "runs")
    repo.write(
        "ci.toml",
        "[defaults]\nreuse = 'exact'\ncontinue_on_error = true\n[reuse]\nignore = ['*.md']\nignore_env = ['BREAK']",
    )
    repo.write(".gitignore", "build\n__pycache__\n")
    repo.register("a.py", COUNTS + "assert not os.environ.get('BREAK')")
    repo.register("b.py", COUNTS)
    return repo


def ran(repo, *arguments, command="run", **options):
    (runs := repo.root.parent / "runs").write_text("")
    repo.run(*arguments or ["s"], command=command, **options)
    return sorted(runs.read_text().split())


def why(repo, *arguments, **options):
    return set(
        re.findall(r"not reused: (.*)", repo.cli("run", "s", "--dry-run", *arguments, **options))
    )


def test_only_what_was_red_runs_again_and_a_reused_job_says_where_it_passed(project):
    commit = project.commit()
    assert ran(project, env={"BREAK": "1"}, status=1) == ["a", "b"]
    first = project.report()["run_id"]
    assert ran(project) == ["a"] and "1 passed, 1 reused" in project.output
    b = project.results()["b.py"]
    assert (b["status"], b["cause"], b["attempts"]) == ("reused", "passed_before", 0)
    assert b["reason"] == f"it passed in run {first} at commit {commit[:12]}"
    assert project.results()["a.py"]["notes"] == ["not reused: it did not pass last time"]
    assert project.output.count("elapsed=") == 1
    assert [t["file"] for t in project.json("parse", "out/results.json")["timings"]] == ["a.py"]
    assert {job["job"]: job["runs"] for job in project.json("history")["slowest"]} == {
        "a.py": 2,
        "b.py": 1,
    }
    assert "0 file(s) did not pass" in project.cli("run", "s", "--failed-from", "out")
    # A later failure ends a pass, even if that run does not use passes.
    assert ran(project, "s", "--reuse", "off", env={"BREAK": "1"}, status=1) == ["a", "b"]
    assert ran(project) == ["a"]


def test_passes_merge_by_copying_and_hold_in_another_place_and_commit(project):
    for n in (1, 2):
        env = {"CI_TOOLKIT_PASSES": str(project.root.parent / f"store{n}"), "GITHUB_RUN_ID": str(n)}
        project.cli("run", "s", "--part", f"{n}/2", "--out", f"parts/{n}", env=env)
    shutil.rmtree(project / ".ci-toolkit")
    project.git("add", "*.py", "ci.toml", ".gitignore")
    project.git("commit", "-qm", "later")
    project.git("clone", "-q", ".", "../clone")
    for n in (1, 2):
        shutil.copytree(
            project / f"../store{n}", project / "../clone/.ci-toolkit/passes", dirs_exist_ok=True
        )
    for n in (1, 2):
        project.cli("run", "s", "--part", f"{n}/2", "--out", f"parts/{n}", cwd="../clone")
    assert "PASSED s: 2 reused" in project.cli("merge", "parts", "--out", "out", cwd="../clone")


def test_any_change_to_the_checkout_runs_everything(project):
    project.write("build/kernel.so", "1")
    project.write("../module/x.txt", "1")
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "x"]):
        project.git("-C", "../module", *words)
    project.git(
        "-c",
        "protocol.file.allow=always",
        "submodule",
        "add",
        "-q",
        str(project / "../module"),
        "module",
    )
    project.commit()
    ran(project)
    project.write("build/log.txt", "")
    assert why(project) == set()
    for name, expected in (
        ("notes.md", "notes.md is new"),
        ("build/kernel.so", "build/kernel.so changed"),
        ("module/x.txt", "module/x.txt changed"),
    ):
        before = (project / name).read_text() if (project / name).exists() else None
        project.write(name, "2")
        assert why(project) == {expected}
        (project / name).unlink() if before is None else project.write(name, before)
    (project / "a.py").chmod(0o755)
    assert why(project) == {"a.py changed"}


def test_any_change_to_the_surroundings_runs_everything(project):
    gpus.install(project, count=1)
    for name in "ab":
        project.register(f"{name}.py", COUNTS, backend="cuda")
    site, plain = project.root.parent / "site-packages", project.root.parent / "plain"
    record = project.write(
        f"{site}/p-1.dist-info/RECORD", "p/a.py,sha256=1,1\n../../bin/p,sha256=1,1\n"
    )
    project.write(f"{plain}/helper.py", "")
    project.env |= {"PYTHONPATH": f"{site}:{plain}", "SEED": "1"}
    ran(project)
    record.write_text("../../bin/p,sha256=2,2\np/a.py,sha256=1,1\n")
    assert (
        why(project, "--jobs", "2", env={"RUNNER_NAME": "other", "CUDA_VISIBLE_DEVICES": "0"})
        == set()
    )
    assert why(project, env={"SEED": "2"}) == {"the environment variables changed"}
    assert why(project, env={"DEBUG": "1"}) == {"the variable DEBUG is new"}
    assert why(project, "--timeout-per-file", "5") == {"the settings changed"}
    for path in (record, plain / "helper.py"):
        before = path.read_text()
        path.write_text("p/a.py,sha256=2,1")
        assert why(project) == {"the installed packages changed"}
        path.write_text(before)
    facts = project / "../gpus/gpus.json"
    facts.write_text(facts.read_text().replace("570.86", "580.1"))
    assert why(project) == {"the device or its driver changed"}
    gpus.set_faults(project, memory=["fail"])
    assert "version mismatch" in why(project).pop()


def test_a_prompt_and_the_place_of_a_venv_do_not_count_and_a_usual_variable_is_named(project):
    def activated(venv):
        path = f"{venv}/bin:{project.env['PATH']}"
        return {"VIRTUAL_ENV": venv, "VIRTUAL_ENV_PROMPT": venv[1:], "PS1": venv[1:], "PATH": path}

    ran(project, env=activated("/one"))
    assert why(project, env=activated("/two")) == set()
    longer = activated("/one") | {"PATH": f"/one/bin:{project.env['PATH']}:/more"}
    assert why(project, env=longer) == {"the variable PATH changed"}
    assert ran(project, env=longer) == ["a", "b"] and "[reuse] ignore_env" in project.output


def test_a_copy_that_was_installed_from_the_checkout_is_named_as_the_reason(project):
    info = project.root.parent / "site-packages/own-1.dist-info"
    origin = {"url": project.root.as_uri(), "dir_info": {}}
    project.write(f"{info}/direct_url.json", json.dumps(origin))
    project.write(f"{info}/RECORD", "own.py,sha256=1,1")
    project.env["PYTHONPATH"] = str(info.parent)
    ran(project)
    project.write(f"{info}/RECORD", "own.py,sha256=2,1")
    (reason,) = why(project)
    assert reason.startswith("the installed copy of own changed") and "pip install -e" in reason


def test_nothing_that_is_stored_depends_on_a_secret(project):
    project.write("ci.toml", "[defaults]\nreuse = 'traced'\nsecrets = ['PIN']")
    project.register("a.py", "os.system('true ' + os.environ['PIN'])")
    stored = []
    for secret in ("hunter2", "hunter3"):
        folder = project.root.parent / secret
        secrets = {
            "PIN": secret,
            "HF_TOKEN": secret,
            "INDEX": f"https://me:{secret}@example.invalid",
        }
        ran(project, env=secrets | {"CI_TOOLKIT_PASSES": str(folder)})
        texts = [gzip.decompress(p.read_bytes()) for p in folder.rglob("*") if p.is_file()]
        stored.append(
            sorted(re.sub(rb'"run_id":"[^"]*"|"seconds":[\d.]+', b"", text) for text in texts)
        )
    assert stored[0] == stored[1] and len(stored[0]) > 3


def test_only_a_clean_pass_of_a_whole_file_in_a_still_checkout_is_stored(project):
    once = "if not os.path.exists(os.environ['RUNS'] + '.once'): mark(os.environ['RUNS'] + '.once'); assert 0"
    project.register("a.py", COUNTS + once)
    project.register("b.py", COUNTS + "def test_a(): pass\ndef test_b(): pass")
    project.register("c.py", COUNTS + "import unittest; raise unittest.SkipTest('no')")
    retry = ["--enable-retry", "--retry-wait-seconds", "0"]
    ran(project, "a.py", "c.py", "b.py::test_a", *retry)
    assert ran(project, "s", *retry) == ["a", "b", "c"]
    assert ran(project, "s", *retry, "--fail-on-unrun", "--reuse", "exact") == ["a", "b", "c"]
    assert ran(project, "s", *retry, "--fail-on-unrun") == ["c"]
    project.write("data", "1")
    project.register("c.py", COUNTS + "mark('data', 2)")
    ran(project, "c.py")
    assert "data changed during the run" in project.report()["warnings"][0]
    project.write("data", "1")
    assert ran(project, "c.py") == ["c"]


def test_a_package_that_is_installed_during_the_run_keeps_its_passes_out(project):
    site = project.root.parent / "site-packages"
    site.mkdir()
    project.env["PYTHONPATH"] = str(site)
    project.register(
        "a.py",
        f"{COUNTS}time.sleep(0.1); os.makedirs('{site}/p-1.dist-info', exist_ok=True)",
        est=9,
    )
    ran(project)
    assert "p-1.dist-info changed while the tests ran" in project.report()["warnings"][0]
    assert ran(project) == ["a", "b"] and ran(project) == []


def test_damage_and_age_mean_a_miss(project):
    ran(project)
    passes = sorted((project / ".ci-toolkit/passes").rglob("*.pass"))
    data = passes[0].read_bytes()
    passes[0].write_bytes(data[:40] + bytes([data[40] ^ 1]) + data[41:])
    passes[1].rename(passes[1].with_name("20200101T000000.000000-00.pass"))
    assert why(project) == {"no pass is stored", "its last pass is older than max_age"}
    shutil.rmtree(project / ".git")
    assert ran(project) == ["a", "b"] and "git knows no checkout" in project.report()["warnings"][0]


def test_the_store_is_bounded_and_a_failure_outlasts_the_passes_before_it(tmp_path, monkeypatch):
    store = stores.Store(tmp_path, 3600)

    def add(job, count):
        for n in range(count):
            store.add(
                stores.Pass(
                    job=job, run_id=str(n), commit="", tree="", environment={}, variables=[]
                ),
                stores.stamp(),
            )

    add("busy", 20), add("failed", 2), store.add_failure("failed")
    store.prune()
    assert [found.run_id for found in store.passes("busy")] == [str(n) for n in range(19, 13, -1)]
    monkeypatch.setattr(stores, "MOST_BYTES", 3 * 4096)
    store.prune()
    assert len(list(tmp_path.rglob("*.pass"))) == 3
    assert list(store.passes("failed")) == ["it did not pass last time"]


def test_runs_side_by_side_share_one_store(project):
    runs = [project.start("run", "s", "--reuse", "traced") for _ in range(3)]
    assert [run.wait(90) for run in runs] == [0, 0, 0] and ran(project) == []


def test_an_audit_runs_everything_and_names_what_reuse_would_have_missed(project):
    ran(project)
    assert ran(project, "s", "--reuse-audit", env={"BREAK": "1"}, status=1) == ["a", "b"]
    assert re.search(
        r"2 of 2 job\(s\) would have been reused, saving .*; 1 of those failed", project.output
    )
    assert project.report()["warnings"] == ["reuse would have missed the failure of a.py."]


def test_a_spread_lane_reuses_whole_files(project):
    for name, check in (("a", "not os.environ.get('BREAK')"), ("b", "1")):
        project.write(
            f"t/test_{name}.py", f"import os\ndef test_it():\n    {COUNTS}    assert {check}"
        )
    flags = ["--reuse", "exact", "--devices", "0,1", "t"]
    assert ran(project, *flags, command="pytest", env={"BREAK": "1"}, status=1) == [
        "test_a",
        "test_b",
    ]
    assert "t/test_b.py: reused: it passed" in project.cli("pytest", *flags, "--dry-run")
    assert ran(project, *flags, command="pytest") == ["test_a"]
    assert project.statuses() == {"t/test_a.py": "passed", "t/test_b.py": "reused"}
    assert ran(project, *flags, command="pytest") == [] and "2 reused" in project.output
    assert ran(project, *flags, "-m", "not slow", command="pytest") == ["test_a", "test_b"]


def test_a_pipeline_runs_what_was_red_and_what_that_needs(project):
    command = "echo $(basename {source}) >> $RUNS; test $(basename {source}) != x$BREAK"
    project.write(
        "ci.toml",
        f"[reuse]\nignore_env = ['BREAK']\n[pipelines.s]\nreuse = 'exact'\nexamples = ['e/*']\nsteps = [{{kind = 'build', command = '{command}'}}]",
    )
    for name, own in (("xa", ""), ("xb", "after = ['xa']"), ("xc", "")):
        project.write(f"e/{name}/example.toml", own)
    assert ran(project, command="pipeline", env={"BREAK": "b"}, status=1) == ["xa", "xb", "xc"]
    assert ran(project, command="pipeline") == ["xa", "xb"]
    assert ran(project, command="pipeline") == []


def test_before_python_3_12_whole_files_are_traced(project):
    need_python("python3.9")
    project.write("lib.py", "def f(): pass\ndef g(): pass")
    project.register("a.py", "import lib")
    flags = ["--reuse", "traced", "--python", "python3.9"]
    ran(project, "s", *flags)
    project.write("lib.py", "def f(): pass\ndef g(): return 1")
    assert re.findall(r"(\S+) +not reused: (.*)", project.cli("run", "s", "--dry-run", *flags)) == [
        ("a.py", "lib.py changed")
    ]


@pytest.mark.parametrize(
    ("words", "hides"),
    [
        (["python3", "-X", "dev", "-sE", "a.py"], True),
        (["python3", "-m", "server", "-I", "x"], False),
        (["python3", "-c", "print('docker run')"], False),
        (["sh", "-c", "cd x && /usr/bin/python3.12 -S a.py"], True),
        (["sh", "-c", "PYTHONPATH=src python a.py"], True),
        (["sh", "-c", "PYTHONPATH=$PYTHONPATH:src python -u a.py"], False),
        (["env", "-i", "python", "a.py"], True),
        (["env", "A=1", "python", "a.py"], False),
        (["/usr/bin/docker", "run", "image"], True),
        (["bash", "-lc", "ssh host python a.py"], True),
        (["torchrun", "--nproc-per-node", "2", "a.py"], False),
        (["sh", "-c", "cd scripts && bash run.sh"], True),
        (["sh", "-c", "cd scripts && bash kind.sh | tee log 2>&1"], False),
        (["sh", "-c", "nvidia-smi -L | grep -c GPU"], False),
        (["sh", "-c", "echo $(env -i python a.py)"], True),
        (["sh", "-c", "cat $LIST"], True),
        (["sh", "scripts/loop.sh"], True),
        (["find", ".", "-exec", "python", "{}", ";"], True),
        (["make", "check"], True),
    ],
)
def test_a_command_that_hides_its_python_is_known(tmp_path, words, hides):
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts/run.sh").write_text("export PYTHONPATH=../src\npython a.py")
    (tmp_path / "scripts/kind.sh").write_text("set -eu  # it's kind\nif true; then python a.py; fi")
    (tmp_path / "scripts/loop.sh").write_text("sh scripts/loop.sh")
    (tmp_path / "torchrun").write_text("#!/usr/bin/python3\n")
    (tmp_path / "torchrun").chmod(0o755)
    assert bool(Program(words, str(tmp_path), True, str(tmp_path), "/checkout").blind) == hides


def test_generated_modules_their_data_and_programs_count_though_git_ignores_them(project):
    project.write(".gitignore", "build\n*_pb2.*\n*.log\n__pycache__\n")
    project.write("gen/helper.py", "")
    project.env["PYTHONPATH"] = str(project / "gen")
    names = ["gen/m_pb2.py", "gen/m_pb2.desc", "build/server"]
    for name in names:
        project.write(name, "1", executable=name == "build/server")
    project.write("gen/own.log", "")
    project.register("a.py", COUNTS + "mark('gen/own.log', time.time())")
    ran(project)
    assert why(project) == set()
    for name in names:
        project.write(name, "2")
        assert why(project) == {f"{name} changed"}
        project.write(name, "1")
    project.write("gen/n_pb2.py", "")
    assert why(project) == {"gen/n_pb2.py is new"}


def test_a_variable_counts_whatever_it_looks_like_unless_its_service_is_running(project):
    own = dict.fromkeys(["INPUT_LEN", "ENABLE_FUSION_PASS", "EOS_TOKEN", "RUNNER_BATCH"], "1")
    project.env |= own | {"GITHUB_ACTIONS": "true", "GITHUB_ACTOR": "1", "BUILD_ID": "1"}
    ran(project)
    assert why(project, env={"GITHUB_ACTOR": "2"}) == set()
    for name in (*own, "BUILD_ID"):
        assert why(project, env={name: "2"}) == {"the environment variables changed"}


def test_a_store_that_cannot_take_a_failure_is_not_trusted(project):
    need(not subprocess.run(["unshare", "-m", "true"]).returncode, "mount namespaces")
    ran(project)
    script = 'mount --bind -o ro .ci-toolkit/passes .ci-toolkit/passes && exec ci-toolkit "$@"'
    command = ["-m", "sh", "-c", script, "sh", "run", "s"]
    output = project.cli(*command, program="unshare", env={"BREAK": "1"}, status=1)
    assert "no pass is reused, since the store of passes is read-only" in output
    assert "cannot be trusted" in output and "reused" not in output.splitlines()[-1]


@pytest.mark.parametrize("layout", ["src/", ""], ids=["a path", "a finder"])
def test_an_editable_install_whose_version_comes_from_git_keeps_its_passes(repo, tmp_path, layout):
    """The install is real, with setuptools-scm."""
    own = tmp_path / "venv"
    subprocess.run([BIN / "uv", "venv", "-q", "-p", sys.executable, own], check=True)
    repo.env |= {"RUNS": str(tmp_path / "runs"), "PYTHONPATH": str(PROJECT)}
    repo.write(
        "ci.toml",
        f"[defaults]\nreuse = 'traced'\npython = '{own}/bin/python'\n[reuse]\nignore = ['*.md']",
    )
    repo.write(
        "pyproject.toml",
        f"[project]\nname = 'lib'\ndynamic = ['version']\n[tool.setuptools]\npackages = ['lib']\n"
        f"package-dir.lib = '{layout}lib'\n[tool.setuptools_scm]\nversion_file = '{layout}lib/_version.py'",
    )
    repo.write(".gitignore", "out\n_version.py\n*.egg-info\n__pycache__\n")
    repo.write(f"{layout}lib/__init__.py", "from lib._version import version")
    repo.register(
        "t/a.py",
        f"{COUNTS}import lib, importlib.metadata as m; assert m.version('lib') == lib.version",
    )

    def after_a_commit(tag):
        repo.commit()
        repo.git("tag", tag) if tag else None
        repo.commit()
        repo.cli(
            "pip",
            "install",
            "-q",
            "-p",
            own,
            "--no-build-isolation",
            "--reinstall",
            "-e",
            ".",
            program=BIN / "uv",
            env=building,
        )
        return ran(repo)

    building = {"PYTHONPATH": str(packages_of(BUILDERS))}
    assert [after_a_commit(tag) for tag in ("v1.0", "", "v2.0")] == [["a"], [], ["a"]]


@pytest.mark.parametrize("file", ["RECORD", "entry_points.txt"])
def test_a_packages_metadata_counts_but_not_who_installed_it(project, file):
    site = project.root.parent / "site-packages"
    lines = "p-1.dist-info/INSTALLER,sha256={},1\np-1.dist-info/entry_points.txt,sha256={},1\n"
    record = project.write(f"{site}/p-1.dist-info/RECORD", lines.format(1, 1))
    project.write(f"{site}/p-1.dist-info/entry_points.txt", "[backends]\none = p:a")
    project.env["PYTHONPATH"] = str(site)
    ran(project)
    record.write_text(lines.format(2, 1))
    assert why(project) == set()
    record.with_name(file).write_text(lines.format(1, 2))
    assert why(project) == {"the installed packages changed"}


@pytest.mark.parametrize("python", [sys.executable, "python3.12"])
@pytest.mark.parametrize("prefix", ["", "bytecode"])
def test_a_module_with_dots_in_its_name_is_traced_through_its_bytecode(repo, python, prefix):
    need_python(python)
    repo.write("ci.toml", f"[suites.s]\nfiles = ['test_a.py']\nbackend = 'cpu'\nreuse = 'traced'\npython = '{python}'")  # fmt: skip
    repo.write(".gitignore", "__pycache__\nout\n")
    repo.env |= {"PYTHONPYCACHEPREFIX": str(repo.root.parent / prefix)} if prefix else {}
    repo.write("models/qwen2.5_vl.py", "def size(): return 1")
    loads = "spec = util.spec_from_file_location('m', 'models/qwen2.5_vl.py'); m = util.module_from_spec(spec); spec.loader.exec_module(m)"
    repo.write("test_a.py", f"from importlib import util\n{loads}\nassert m.size() == 1")
    repo.cli("test_a.py", program=python)
    repo.run("s")
    repo.write("models/other.py", "")
    assert repo.run("s")["test_a.py"]["status"] == "reused"
    repo.write("models/qwen2.5_vl.py", "def size(): return 22")
    repo.run("s", status=1)
