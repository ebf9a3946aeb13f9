import json
import re
import tomllib

import click
import msgspec
import pytest
import yaml

from ci_toolkit.adopt.reach import unreached
from ci_toolkit.adopt.register import registered
from ci_toolkit.commands import SUMMARIES, load
from ci_toolkit.history import History
from ci_toolkit.model.result import Status
from ci_toolkit.registry.markers import read_markers
from tests.harness import MAIN, PROJECT
from tests.reports.runs import result, run_of
from tests.stand_ins.nvidia import NVIDIA_SMI


@pytest.fixture
def tree(repo):
    bodies = [
        "URL = 'http://127.0.0.1:8000'",
        "serve('--port', '8000')",
        "support = 8000 # port=8001",
        "import scipy",
    ]
    for n, body in enumerate(bodies):
        repo.register(
            f"test/test_{n}.py",
            f"import torch.nn\n{body}",
            suite="runtime-1gpu",
            backend="cuda",
            est=600,
        )
    repo.register(
        "test/test_wide.py", suite="base-test-4-gpu-h100", backend="cuda", more=", nightly=True"
    )
    repo.env["CUDA_VISIBLE_DEVICES"] = "0,1,2,3"
    return repo


def test_init_mentions_reuse_and_proposes_to_ignore_the_docs_that_there_are(repo):
    for path in ("tests/test_a.py", "docs/index.txt", "CHANGELOG.md"):
        repo.write(path, "def test_it(): pass")
    said = repo.cli("init")
    assert 'reuse = "traced"' in said and "--reuse-audit" in said
    config = tomllib.loads((repo / "ci.toml").read_text())
    assert config["reuse"] == {"ignore": ["docs/**", "**/*.md"]}


def test_init_proposes_a_config_and_shows_the_saving(tree):
    assert (
        "would write ci.toml" in tree.cli("init", "--dry-run") and not (tree / "ci.toml").exists()
    )
    output = tree.cli("init", cwd="test")
    config = tomllib.loads((tree / "ci.toml").read_text())
    assert config.pop("workflow") == {"install": str(PROJECT)} and "from the local path" in output
    assert config == {
        "registry": {"paths": ["test"]},
        "defaults": {"locks": {"port-8000": ["test/test_0.py", "test/test_1.py"]}},
        "suites": {
            "base-test-4-gpu-h100": {"devices": 4, "nightly": True},
            "runtime-1gpu": {"devices": 1, "pack_by_memory": True, "preload": ["torch"]},
        },
        "est_times": {"min_change_seconds": 10, "min_change": 15},
    }
    assert "2 files share port-8000" in output and "port 8000 stands at test/" in output
    assert re.search(r"runtime-1gpu +40m00s +to +20m00s +4 at a time +on this host", output)
    assert "runtime_1gpu" in tree.cli("-l", program="nox") and "runtime-1gpu" in tree.cli(
        "-l", program="invoke"
    )


def test_with_a_config_in_place_the_saving_is_that_of_the_config(tree):
    tree.write("ci.toml", "[suites.runtime-1gpu]\ndevices = 4")
    assert re.search(r"runtime-1gpu +40m00s +to +40m00s +1 at a time", tree.cli("init"))


def test_init_never_overwrites_and_keeps_pyproject_byte_for_byte(tree):
    before = b"\xef\xbb\xbf[project]\r\nname  = 'x' # \xc3\xa9"
    tree.write("pyproject.toml", before)
    tree.write("noxfile.py", "# mine")
    assert "kept noxfile.py; add to it" in tree.cli("init", "--pyproject")
    after = (tree / "pyproject.toml").read_bytes()
    assert (
        after.startswith(before + b"\r\n\r\n[tool.ci_toolkit")
        and (tree / "noxfile.py").read_text() == "# mine"
    )
    assert "kept pyproject.toml" in tree.cli("init")
    assert (tree / "pyproject.toml").read_bytes() == after and not (tree / "ci.toml").exists()


def test_check_finds_each_fault_with_file_line_and_fix(repo):
    repo.register("good.py")
    assert "0 finding(s)" in repo.cli("check")
    repo.register("long.py", est=99)
    repo.register("orphan.py", suite="s-2")
    repo.write("test_new.py", "def test_a(): pass")
    repo.write("lost.py", "register_cpu_ci(1, 's')\ndef test_a(): pass" + MAIN + "unittest.main()")
    repo.write(".github/workflows/a.yml", "run: nox -s s  # and one day s-2")
    repo.write("ci.toml", "[defaults]\ntimeout = 50\n[suites.s-3]")
    findings = re.findall(r"(?m)^(\S+:\d+): .*\n    \S", repo.cli("check", status=1))
    assert findings == ["ci.toml:3", "long.py:2", "lost.py:2", "orphan.py:2", "test_new.py:1"]
    assert "registered test_new.py" in repo.cli(
        "check", "--fix", "--suite", "s", "--est-time", "5", status=1
    )
    assert repo.run("test_new.py")["test_new.py"]["backend"] == "cpu"
    repo.register("computed.py", est="N")
    assert "computed.py:2" in repo.cli("check", status=1)
    repo.write("ci.toml", "nonsense = 1")
    assert "ci.toml:1" in repo.cli("check", status=1)


@pytest.mark.parametrize(
    ("source", "lines"),
    [
        ("def test_a(): ...\ndef test_b(): ..." + MAIN + "test_a()", [2]),
        ("def test_a(): ...\ndef main(): test_a()" + MAIN + "main()", []),
        ("def test_a(): ..." + MAIN + "sys.exit(pytest.main([__file__]))", []),
        ("def test_a(): ..." + MAIN + "run_tests()", []),
        ("class TestA:\n  def test_a(s): ..." + MAIN + "unittest.main()", [1]),
        (
            "class TestMixin:\n  def test_a(s): ...\nclass T(TestMixin, Case): ..."
            + MAIN
            + "unittest.main()",
            [],
        ),
        (MAIN + "unittest.main()\nclass T(Case):\n  def test_a(s): ...", [4]),
        ("def test_a(): ...", []),
    ],
)
def test_tests_that_the_main_block_never_reaches(source, lines):
    assert [finding.line for finding in unreached("t.py", source.encode())] == lines


@pytest.mark.parametrize(
    "source",
    [
        b"",
        b"\xef\xbb\xbf@mark\r\ndef test_a(): ...",
        b"#!/bin/python\n# coding: latin-1\n@mark\ndef test_\xe9(): ...\n",
        b'"""Doc."""\nfrom __future__ import annotations\nimport (\n)'.replace(
            b"import (\n)", b"from a import (\n  b)"
        ),
    ],
)
def test_fix_adds_a_marker_and_changes_nothing_else(source):
    fixed = registered(source, "cuda", "it's", 60)
    compile(fixed, "t.py", "exec")
    assert [r.suite for r in read_markers("t.py", fixed)[0]] == ["it's"]
    assert re.sub(rb"from ci_toolkit.*|register_cuda.*|\s", b"", fixed) == re.sub(
        rb"\s", b"", source
    )


def test_doctor_names_holders_and_gives_remedies(repo):
    repo.tool("nvidia-smi", NVIDIA_SMI)
    repo.tool("sinfo", "#!/bin/sh\nexit 1")
    repo.tool("gh", "#!/bin/sh\nexit 1")
    repo.env["DOCKER_HOST"] = f"unix://{repo.root.parent}/absent.sock"
    repo.register("a.py", "mark('up'); until('go')", backend="cuda")
    toolkit = repo.start("run", "s", "--devices", "1")
    repo.wait_for("up")
    output = repo.cli("doctor")
    assert re.search(
        rf"cuda 0 +not leased, 1 MB in use\nok +cuda 1 +leased by a.py \(pid {toolkit.pid}", output
    )
    assert all(
        words in output
        for words in ("with pytest", "Start Docker", "scontrol ping", "gh auth login", "leases")
    )
    repo.write("ci.toml", "[lanes.t]\ncontainer = 'tpu'")
    output = repo.cli("doctor", status=3, env={"GH_TOKEN": "s3cret"})
    assert "FAULT docker" in output and "s3cret" not in output


def test_history_shows_slow_flaky_and_slowing_files_and_device_hours(repo):
    assert "No run" in repo.cli("history")
    history = History(repo / ".ci-toolkit/history.sqlite")
    for n in range(6):
        jobs = [
            result("slow.py", seconds=1000),
            result("slowing.py", seconds=100 if n < 3 else 200),
            result("shaky.py", Status.FAILED if n == 2 else Status.PASSED, seconds=50),
        ]
        history.add(
            msgspec.structs.replace(
                run_of(*(msgspec.structs.replace(job, suite="s", backend="cuda") for job in jobs)),
                run_id=f"r{n}",
                commit="a",
                clean=True,
            )
        )
    shown = repo.json("history")
    assert [[row["job"] for row in shown[key]] for key in ("slowest", "flakiest", "slowing")] == [
        ["slow.py", "slowing.py", "shaky.py"],
        ["shaky.py"],
        ["slowing.py"],
    ]
    assert shown["suites"] == [{"suite": "s", "runs": 6, "device_hours": 2.0}]
    assert "1m40s to 3m20s" in repo.cli("history", "s")


def test_every_command_has_an_example_in_its_help(repo):
    for name in SUMMARIES:
        assert f"Example:\n    ci-toolkit {name}" in repo.cli(name, "--help")
    assert re.search(r"--dry-run", repo.cli("--help", "cloud", program="invoke", cwd=PROJECT))


def test_help_starts_with_what_a_pytest_user_needs_and_loses_no_flag(repo):
    assert re.findall(r"(?m)^  (\w+)  ", repo.dispatch("--help"))[:2] == ["pytest", "triage"]
    assert "Run faster:\n  -n auto" in repo.dispatch("pytest", "--help")
    for name in ("pytest", "lane", "run", "pipeline", "cloud"):
        shown, context = repo.dispatch(name, "--help"), click.Context(load(name))
        rows = filter(None, (one.get_help_record(context) for one in load(name).params))
        assert [flags for flags, _ in rows if flags[0] == "-" and f"\n  {flags}" not in shown] == []
        assert shown.partition("Other options:")[2].count("\n  -") <= 8


def test_a_pytest_user_hears_nothing_of_registrations(repo):
    repo.write("tests/test_a.py", "def test_it(): pass")
    repo.write("tests/test_broken.py", "def test_it(: pass")
    said = repo.cli("check") + repo.cli("init") + repo.cli("check")
    repo.write("ci.toml", "[reuse]")
    assert "regist" not in said + repo.cli("init") + repo.cli("check")


def test_the_workflow_starts_on_the_branch_that_the_repository_has(repo):
    repo.write("tests/test_a.py", "def test_it(): pass")
    repo.commit()
    repo.git("branch", "-m", "master")
    repo.cli("init")
    assert "no push to" not in repo.cli("workflow")
    assert "- master" in (repo / ".github/workflows/ci-toolkit.yml").read_text()
    repo.write("ci.toml", "[lanes.unit]\n[workflow]\ninstall = '/home/me/ci_toolkit.whl'")
    said = repo.cli("workflow")
    assert 'branches = ["master"]' in said and "a path on this host" in said


def test_check_does_not_take_a_helper_for_a_test_that_no_lane_runs(repo):
    repo.write("ci.toml", "[lanes.unit]\ntests = ['test_a.py']")
    repo.write("test_utils.py", "def close(a, b): pass")
    for name in "ab":
        repo.write(f"test_{name}.py", "def test_it(): pass")
    said = repo.cli("check", "--only-unrun")
    assert "test_b.py" in said and "1 finding(s), of which 1 only warn" in said


def test_init_gives_each_member_of_a_uv_workspace_a_lane(repo):
    def project(folder, name, more=""):
        head = f'[project]\nname = "{name}"\nversion = "1"\nrequires-python = ">=3.11"\n'
        repo.write(f"{folder}/pyproject.toml", head + more)
        repo.write(f"{folder}/tests/test_{name}.py", "def test_it(): pass")

    members = '[tool.uv.workspace]\nmembers = ["lib/*"]\nexclude = ["lib/old"]'
    project(".", "top", f'[dependency-groups]\ndev = ["pytest>=8"]\n{members}')
    project("lib/a", "alpha", 'optional-dependencies.test = ["pytest-cov", "pytest"]')
    project("lib/b", "beta")
    project("lib/old", "old")
    repo.write("lib/untested/pyproject.toml", '[project]\nname = "untested"\nversion = "1"')
    for saved in (lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"), lambda text: text.encode("utf-16")):  # fmt: skip
        clean = (repo / "pyproject.toml").read_text()
        (repo / "pyproject.toml").write_bytes(saved(clean))
        assert "[lanes.beta]" in repo.dispatch("init", "--dry-run")
        repo.write("pyproject.toml", clean)
    repo.write("lib/untested/test_it.py", "")
    repo.write("lib/untested/pyproject.toml", "project = 1")
    assert "lib/untested/pyproject.toml: Expected" in repo.dispatch("init", status=2)
    (repo / "lib/untested/pyproject.toml").unlink()
    repo.cli("init")
    assert tomllib.loads((repo / "ci.toml").read_text())["lanes"] == {
        "alpha": {"spread": True, "cwd": "lib/a", "uv": {"package": "alpha", "extras": ["test"]}},
        "beta": {"spread": True, "cwd": "lib/b", "uv": {"package": "beta", "groups": ["dev"]}},
        "unit": {"spread": True, "ignore": ["lib/a", "lib/b"], "uv": {}},
    }
    assert "0 finding(s)" in repo.cli("check")
    assert "uv run --package beta --group dev pytest" in repo.cli("lane", "beta", "--dry-run")


def test_the_overview_is_the_same_however_it_is_asked_for_and_loads_no_library(repo):
    overview = repo.cli("--help")
    assert all(f"  {name} " in overview for name in SUMMARIES)
    assert overview == repo.dispatch(status=2) == repo.cli("--help", "run")
    assert "click" not in repo.cli("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})


def test_an_unknown_command_names_the_nearest(repo):
    assert "Did you mean `run`?" in repo.dispatch("rnu", status=2)


def test_the_shell_completes_commands_flags_and_suites(tree):
    def completed(words):
        env = {
            "_CI_TOOLKIT_COMPLETE": "bash_complete",
            "COMP_WORDS": f"ci-toolkit {words}",
            "COMP_CWORD": str(len(words.split())),
        }
        return [line.partition(",")[2] for line in tree.cli(env=env).split()]

    assert (completed("upd"), completed("run run"), completed("run --nig")) == (
        ["update-est-times"],
        ["runtime-1gpu"],
        ["--nightly"],
    )


def test_the_schema_comes_from_the_configs_types(repo):
    suite = json.loads(repo.cli("schema"))["$defs"]["Suite"]
    assert (
        suite["properties"]["cwd"]["description"]
        == "The folder in which the tests run. A lane's paths are relative to it."
    )
    assert (
        suite["additionalProperties"] is False
        and suite["properties"]["max_attempts"]["default"] == 2
    )


def test_the_pre_commit_hook_passes_on_this_project(repo):
    (hook,) = yaml.safe_load((PROJECT / ".pre-commit-hooks.yaml").read_text())
    assert "0 finding(s)" in repo.cli(*hook["entry"].split()[1:], cwd=PROJECT)
