"""Real services that the tests start for themselves, in folders and on sockets of their own."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import docker
from tests.harness import need, wait_until

IMAGE = "ci-toolkit-tests:python"


def python_root_filesystem():
    """Debian with Python and pytest, as a tar file. It takes a minute, so it is kept."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ci-toolkit-tests"
    cache.mkdir(parents=True, exist_ok=True)
    archive = cache / "bookworm-python.tar"
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not archive.exists():
            with tempfile.TemporaryDirectory(dir=cache) as folder:
                packages = "--include=python3,python3-pytest"
                subprocess.run(
                    ["debootstrap", "--variant=minbase", packages, "bookworm", f"{folder}/root"],
                    check=True,
                    stdout=subprocess.DEVNULL,
                )
                unneeded = [
                    "--exclude=./var/cache/apt",
                    "--exclude=./usr/share/doc",
                    "--exclude=./usr/share/locale",
                ]
                subprocess.run(
                    ["tar", "-cf", f"{folder}/a.tar", *unneeded, "-C", f"{folder}/root", "."],
                    check=True,
                )
                os.replace(f"{folder}/a.tar", archive)
    return archive


@contextlib.contextmanager
def docker_engine():
    """Yields the engine's address. It has IMAGE, and its containers have no network."""
    need(
        os.geteuid() == 0 and shutil.which("dockerd") and shutil.which("debootstrap"),
        "dockerd, debootstrap and root",
    )
    archive = python_root_filesystem()
    with tempfile.TemporaryDirectory(
        prefix="dockerd-", dir="/tmp", ignore_cleanup_errors=True
    ) as folder:
        address = f"unix://{folder}/docker.sock"
        Path(folder, "daemon.json").write_text("{}")
        flags = [
            *(
                "--config-file",
                f"{folder}/daemon.json",
                "--host",
                address,
                "--pidfile",
                f"{folder}/pid",
            ),
            *("--data-root", f"{folder}/data", "--exec-root", f"{folder}/exec"),
            *("--bridge", "none", "--iptables=false", "--ip-forward=false", "--ip-masq=false"),
        ]
        with Path(folder, "log").open("w") as log:
            daemon = subprocess.Popen(["dockerd", *flags], stdout=log, stderr=log)
        try:
            wait_until(lambda: daemon.poll() is not None or Path(folder, "docker.sock").exists())
            need(daemon.poll() is None, f"Docker engine: {Path(folder, 'log').read_text()[-500:]}")
            with contextlib.closing(docker.APIClient(address, timeout=300)) as api:
                api.import_image_from_file(
                    str(archive), *IMAGE.split(":"), changes=["ENV PATH=/usr/sbin:/usr/bin"]
                )
            yield address
        finally:
            daemon.terminate()
            daemon.wait(60)
