"""Installed into a new environment and used in another repository. Dependencies are borrowed from
this environment, so that nothing is downloaded."""

import re
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.harness import PROJECT, Repo


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_five_minutes_from_install(repo, tmp_path, source):
    copy = Repo(tmp_path / "source", tmp_path / "leases")
    for name in ("ci_toolkit", "docker"):
        shutil.copytree(PROJECT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(PROJECT / name, copy.root)
    copy.commit()
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (site,) = tmp_path.glob("env/lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    repo.env["PATH"] = f"{tmp_path}/env/bin:{repo.env['PATH']}"
    offline = [
        "-q",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--disable-pip-version-check",
    ]
    package = f"git+file://{copy.root}"
    if source == "wheel":
        repo.cli("-m", "pip", "wheel", *offline, "-w", tmp_path, copy.root, program="python")
        (package,) = tmp_path.glob("*.whl")
    repo.cli("-m", "pip", "install", *offline, "--ignore-installed", package, program="python")
    shutil.rmtree(copy.root)

    for name in "ab":
        repo.register(
            f"test/test_{name}.py",
            "def test_it(): import ci_toolkit; print(ci_toolkit.__file__)",
            "runtime-1gpu",
            300,
            "cuda",
        )
    nox = [
        "-m",
        "nox",
        "-s",
        "runtime_1gpu",
        "--",
        "--part",
        "1/2",
        "--devices",
        "0",
        "--out",
        "out",
    ]
    repo.write("noxfile.py", "from ci_toolkit.nox import add_sessions\nadd_sessions()")
    repo.cli(*nox, program="python")
    (repo / "noxfile.py").unlink()
    repo.cli("init")
    repo.cli(*nox, program="python")
    assert repo.statuses() == {"test/test_a.py": "passed"} and (repo / "out/report.html").exists()
    repo.cli(
        "-m", "invoke", "update-est-times", "--from", "out", "--min-samples", "1", program="python"
    )
    assert [entry["est_time"] < 300 for entry in repo.json("list")] == [True, False]
    documented = re.search(
        r"(?s)```toml\n(\[lanes.tpu-tests\].*?)```", (PROJECT / "docs/lanes.md").read_text()
    )[1]
    repo.write("ci.toml", f"{(repo / 'ci.toml').read_text()}\n{documented}")
    plan = repo.cli("-m", "invoke", "tpu-tests", "--dry-run", program="python")
    for shipped in ("entry.sh", "Dockerfile.tpu"):
        assert (path := site / "ci_toolkit/services/containers/docker" / shipped).is_file() and str(
            path
        ) in plan
