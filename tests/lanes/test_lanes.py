import json
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.harness import PROJECT, TASKS, need

LOCK = "".join(
    f'[[package]]\nname = "torch"\nversion = "{v}"\n'
    for v in ("2.9.0", "2.9.0+cpu", "2.9.0+cpu", "2.9.0+cu128")
)


def lane(repo, *arguments, **options):
    (result,) = repo.run("unit", *arguments, command="lane", **options).values()
    return result


def test_a_lane_runs_pytest_as_declared_with_results_for_each_test(repo):
    repo.write("tasks.py", TASKS)
    repo.write(
        "lib/tests/test_a.py",
        """
        import os, pytest
        def test_good(): assert os.environ["EMPTY"] == "" and open("prepared").read() == "base\\n"
        def test_bad(): assert 0
        @pytest.mark.slow
        def test_slow(): assert 0
        """,
    )
    repo.write("lib/tests/test_ignored.py", "raise OSError")
    repo.write(
        "ci.toml",
        """
        [lanes.base]
        template = true
        cwd = "lib"
        env = { KEPT = "base" }
        setup = ["echo $KEPT > prepared"]
        [lanes.unit]
        extends = "base"
        tests = ["tests"]
        markers = "not slow"
        ignore = ["tests/test_ignored.py"]
        env = { EMPTY = "" }
        """,
    )
    good, bad = lane(repo, status=1, env={"EMPTY": "inherited"})["cases"]
    assert (good["status"], bad["status"], bad["file"], bad["line"]) == (
        "passed",
        "failed",
        "lib/tests/test_a.py",
        4,
    )
    assert "1 passed" in repo.cli("unit", "--", "-k", "good or none", program="invoke")
    assert "base" not in repo.cli("-l", program="invoke").split()
    assert lane(repo, "--", "-k", "nothing", status=1)["status"] == "empty"


@pytest.mark.parametrize(
    ("test", "config", "exit_status", "status"),
    [
        ("import os\ndef test_a(): os._exit(0)", "", 1, "failed"),
        ("import pytest\npytest.importorskip('absent_module')", "", 0, "skipped"),
        ("import time\ndef test_a(): time.sleep(120)", "timeout = 2", 1, "timeout"),
        ("def test_a(): pass", "setup = ['exit 1']", 3, "error"),
    ],
)
def test_a_lane_is_green_only_if_it_ran_and_passed(repo, test, config, exit_status, status):
    repo.write("test_a.py", test)
    repo.write("ci.toml", f"[lanes.unit]\n{config}")
    assert lane(repo, status=exit_status)["status"] == status


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("[lanes.unit]\nextends = 'b'\n[lanes.b]\nextends = 'unit'", "unit extends b extends unit"),
        ("[lanes.unit]\nextends = 'bse'\n[lanes.base]", "Did you mean `base`?"),
        ("[lanes.unit]\ncontainer = 'tpus'", "Did you mean `tpu`?"),
        (
            "[lanes.unit]\nuv = { frozn = true }",
            "ci.toml:2: lanes.unit.uv.frozn: unknown key. Did you mean `frozen`?",
        ),
        ("[lanes.units]", "Did you mean `units`?"),
        ("[lanes.unit]\nlocked = { variant = '+rocm' }", "it has: 2.9.0, 2.9.0+cpu, 2.9.0+cu128"),
        ("[lanes.unit]\nlocked = { variant = '' }", "exactly one"),
    ],
)
def test_a_wrong_lane_is_explained(repo, config, words):
    repo.write("ci.toml", config)
    repo.write("uv.lock", LOCK)
    assert words in repo.dispatch("lane", "unit", status=2)


def test_parts_split_a_lane_by_file_from_either_durations_format(repo):
    for name in "abcd":
        repo.write(f"lib/tests/test_{name}.py", "def test_it(): pass")
    repo.write("ci.toml", "[lanes.unit]\ncwd = 'lib'\ntests = ['tests']")
    seconds = {"a.py::x": 20, "a.py::y": 20, "b.py::x": 10, "c.py::x": 5, "gone.py::x": 99}
    repo.write(
        "lib/.test_durations", json.dumps({f"lib/tests/test_{k}": v for k, v in seconds.items()})
    )
    parts = [
        [case["file"][-4] for case in lane(repo, "--part", part)["cases"]]
        for part in ("1/2", "2/2")
    ]
    assert parts == [["a"], ["b", "c", "d"]]
    assert repo.run("unit", "--part", "9/9", command="lane") == {}
    lane(repo, "--store-durations")
    stored = json.loads((repo / "lib/.test_durations").read_text())
    assert stored["format"] == 1 and list(stored["files"]) == [
        f"tests/test_{name}.py" for name in "abcd"
    ]
    assert lane(repo, "--part", "1/2")["status"] == "passed"
    repo.write("lib/.test_durations", "{")
    assert "Delete it" in repo.dispatch("lane", "unit", "--part", "1/2", status=2)


def test_changed_since_skips_only_what_git_knows_to_be_untouched(repo):
    repo.write(".gitignore", "out\n__pycache__\n")
    repo.register("test_a.py", "def test_a(): pass")
    repo.write("lib/.é odd\nname", "content")
    repo.write("ci.toml", "[lanes.unit]\npaths = ['lib/**']\n[suites.s]\npaths = ['lib/**']")
    repo.commit()
    repo.git("switch", "-qc", "topic")
    repo.write("docs.md", "")
    repo.commit()
    repo.git("switch", "-q", "main")
    repo.write("lib/on main", "")
    repo.commit()
    repo.git("switch", "-q", "topic")
    assert (
        lane(repo, "--changed-since", "main")["reason"]
        == "nothing in lib/** has changed since main"
    )
    assert repo.run("s", "--changed-since", "main")["test_a.py"]["status"] == "skipped"
    for unknown in ("0" * 40, "", "--all"):
        assert lane(repo, f"--changed-since={unknown}")["status"] == "passed"
    repo.git("mv", "lib/.é odd\nname", "moved")
    repo.commit()
    assert lane(repo, "--changed-since", "main")["status"] == "passed"


@pytest.mark.parametrize(
    ("name", "markers", "start"),
    [
        (
            "default",
            "not entry and not slow and not ray and not tpu",
            "uv run --package marin-levanter --frozen --with 'jax[cpu]==0.8.0' pytest",
        ),
        ("ray", "ray", "uv run --package marin-levanter --frozen pytest"),
        ("entry", "entry", "uv run --package marin-levanter --frozen pytest"),
        ("torch", "torch", "{python} -m pytest"),
    ],
)
def test_marins_host_lanes_command_by_command(repo, name, markers, start):
    shutil.copy(PROJECT / "examples/marin/ci.toml", repo.root)
    repo.write("lib/levanter/keep", "")
    repo.write("uv.lock", LOCK)
    python = shlex.quote(f"{repo.root.resolve()}/.venv/bin/python")
    commands = ["uv sync --package marin-levanter --frozen --group dev --group test"]
    env = "PYTHONPATH=tests:src:."
    if name == "torch":
        env += " CUDA_VISIBLE_DEVICES="
        commands[0] += " --extra torch_test --no-install-package torch"
        indexes = '--default-index "${TORCH_CPU_INDEX:?}" --index "${PUBLIC_INDEX:?}" --index-strategy unsafe-best-match'
        commands.append(f"uv pip install --python {python} torch==2.9.0+cpu {indexes}")
    commands.append(f"{start.format(python=python)} tests -m {shlex.quote(markers)} --durations=20")
    shown = [
        line.strip()
        for line in repo.cli("lane", f"{name}-tests", "--dry-run").splitlines()
        if "(cd " in line
    ]
    assert shown == [f"(cd lib/levanter && export {env} && {command})" for command in commands]


def test_a_lane_runs_through_real_uv_in_a_two_package_workspace(repo):
    need(shutil.which("uv", path=repo.env["PATH"]), "uv")
    backend = '[build-system]\nrequires = ["uv_build"]\nbuild-backend = "uv_build"\n'
    repo.write(
        "pyproject.toml",
        '[tool.uv.workspace]\nmembers = ["lib/*"]\n[tool.uv.sources]\ncore = { workspace = true }',
    )
    for name, needs in (("core", []), ("app", ["core"])):
        repo.write(
            f"lib/{name}/pyproject.toml",
            f'[project]\nname = "{name}"\nversion = "1"\nrequires-python = ">=3.11"\ndependencies = {needs}\n{backend}',
        )
        repo.write(f"lib/{name}/src/{name}/__init__.py", "")
    # Offline: pytest comes from this interpreter's own packages.
    site = next(path for path in sys.path if path.endswith("site-packages"))
    repo.tool("pytest", f'#!/bin/sh\nPYTHONPATH={shlex.quote(site)} exec python -m pytest "$@"')
    repo.write(
        "lib/app/tests/test_a.py",
        "import sys, app, core\ndef test_a(): assert sys.prefix.endswith('.venv')",
    )
    repo.write(
        "ci.toml",
        "[lanes.unit]\ncwd = 'lib/app'\nuv = { package = 'app', frozen = true }\nsync = {}",
    )
    repo.env |= {
        "UV_OFFLINE": "1",
        "UV_PYTHON": sys.executable,
        "UV_CACHE_DIR": str(repo.root.parent / "uv"),
    }
    subprocess.run(["uv", "lock"], cwd=repo.root, env=repo.env, check=True)
    assert [step["status"] for step in lane(repo)["steps"]] == ["passed", "passed"]
