"""Runners are upgraded one by one, so the released versions and this one share hosts."""

import contextlib
import fcntl
import os
import subprocess
import sys

import pytest

from tests.harness import PROJECT, need
from tests.released.comparing import RELEASES
from tests.stand_ins.nvidia import NVIDIA_SMI

#: What a job holds, the config and devices that ask for it, and the files that the release locks.
LEASES = {
    "a discovered GPU": ("", "0", ["GPU-aa11-3813d613da.lease"]),
    "a GPU known only by its id": ("", "7", ["cuda-7-81f32afac8.lease"]),
    "a shared GPU": ("jobs_per_device = 2", "0", ["GPU-aa11-3813d613da.seat0", "GPU-aa11-3813d613da.seat1"]),
    "a lock": ("locks = {port = ['*.py']}", "0", ["lock_port-b65c87b1c8.lease"]),
    "the host": ("exclusive = ['*.py']", "0", ["host-4740ae6347.lease"]),
}  # fmt: skip


def configure(repo, keys, devices):
    repo.tool("nvidia-smi", NVIDIA_SMI if devices == "0" else "#!/bin/sh\nexit 0")
    repo.write("ci.toml", f"[defaults]\n{keys}")
    repo.register("holds.py", "mark('up'); until('go')", suite="first", backend="cuda")
    repo.register("waits.py", "mark('ran')", suite="second", backend="cuda")
    folder = repo.root.parent / "leases"
    folder.mkdir()
    return folder


@pytest.mark.parametrize("held", LEASES)
def test_the_lease_files_keep_their_names(repo, held):
    keys, devices, files = LEASES[held]
    folder = configure(repo, keys, devices)
    with contextlib.ExitStack() as stack:
        for name in files:
            fcntl.flock(stack.enter_context((folder / name).open("w")), fcntl.LOCK_EX)
        repo.cli("run", "second", "--devices", devices, "--lease-timeout", "0.2", status=3)
    assert not (repo / "ran").exists()
    repo.start("run", "first", "--devices", devices)
    repo.wait_for("up")
    for name in (files[0], "slot-0.lease"):
        with (folder / name).open() as file, pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)


@pytest.fixture(scope="module", params=RELEASES)
def released_source(request, tmp_path_factory):
    archive = subprocess.run(["git", "archive", request.param], cwd=PROJECT, capture_output=True)
    need(not archive.returncode, f"commit {request.param} in this copy of the project")
    folder = tmp_path_factory.mktemp("released")
    subprocess.run(["tar", "-x", "ci_toolkit"], input=archive.stdout, cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("old_first", [True, False], ids=["old holds", "new holds"])
def test_the_release_and_this_version_wait_for_each_other(repo, released_source, old_first):
    configure(repo, "", "0")
    sources = [released_source, PROJECT] if old_first else [PROJECT, released_source]
    first, second = ({"program": sys.executable, "env": {"PYTHONPATH": str(s)}} for s in sources)
    where = repo.cli("-c", "import ci_toolkit; print(ci_toolkit.__file__)", **first)
    assert where.startswith(f"{sources[0]}{os.sep}")
    run = ["-m", "ci_toolkit", "run", "--devices", "0"]
    holder = repo.start(*run, "first", **first)
    repo.wait_for("up")
    waiter = repo.start(*run, "second", **second)
    named = f"cuda device 0, held by holds.py (pid {holder.pid}"
    assert any(named in line for line in waiter.stdout) and not (repo / "ran").exists()
    repo.write("go", "")
    assert (holder.wait(30), waiter.wait(30)) == (0, 0) and (repo / "ran").exists()
