"""Real services that the tests start for themselves, in folders and on sockets of their own."""

import contextlib
import fcntl
import json
import os
import shutil
import socket
import stat
import subprocess
import tempfile
from pathlib import Path

import docker
from tests.harness import need, wait_until

IMAGE = "ci-toolkit-tests:python"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ci-toolkit-tests"


def python_root_filesystem():
    """Debian with Python and pytest, as a tar file. It takes a minute, so it is kept."""
    CACHE.mkdir(parents=True, exist_ok=True)
    archive = CACHE / "bookworm-python.tar"
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not archive.exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as folder:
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


@contextlib.contextmanager
def image_registry(folder):
    """Yields the host and port of an empty registry."""
    need(shutil.which("docker-registry"), "docker-registry")
    address = ("127.0.0.1", free_ports(1)[0])
    settings = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(folder / "images")}},
        "http": {"addr": "{}:{}".format(*address)},
    }
    (folder / "registry.yml").write_text(json.dumps(settings))

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(address) == 0

    with (folder / "registry.log").open("w") as log:
        command = ["docker-registry", "serve", folder / "registry.yml"]
        server = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        wait_until(listening)
        yield settings["http"]["addr"]
    finally:
        server.terminate()
        server.wait(30)


SLURM_CONF = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
AuthType=auth/munge
CredType=cred/munge
AuthInfo=socket={folder}/munge.sock
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/ctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MpiDefault=none
ReturnToService=2
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2 Gres=gpu:2
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2 Gres=gpu:2
PartitionName=p Nodes=n1,n2 Default=YES State=UP
PartitionName=short Nodes=n1,n2 MaxTime=1 State=UP
"""


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for _ in range(count)
        ]


@contextlib.contextmanager
def slurm_cluster():
    """Yields the path of slurm.conf: two nodes on loopback, with two stand-in GPUs each."""
    need(
        os.geteuid() == 0 and all(map(shutil.which, ("slurmctld", "slurmd", "munged"))),
        "Slurm, munge and root",
    )
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp")))
        folder.chmod(0o755)
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(os.urandom(128))
        for number in range(2):
            os.mknod(folder / f"gpu{number}", 0o666 | stat.S_IFCHR, os.makedev(1, 3))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
        host = socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(
            SLURM_CONF.format(host=host, folder=folder, ports=free_ports(3))
        )
        env = {"PATH": os.environ["PATH"], "SLURM_CONF": str(folder / "slurm.conf")}
        log = stack.enter_context((folder / "log").open("w"))

        def start(*command):
            daemon = subprocess.Popen(command, env=env, stdout=log, stderr=log)
            stack.callback(daemon.wait, 30)
            stack.callback(daemon.terminate)

        names = {
            "key-file": "key",
            "socket": "munge.sock",
            "pid-file": "munge.pid",
            "seed-file": "seed",
        }
        start("munged", "-F", "-f", *(f"--{flag}={folder}/{name}" for flag, name in names.items()))
        wait_until((folder / "munge.sock").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "n1")
        start("slurmd", "-D", "-N", "n2")
        states = ["sinfo", "-h", "-N", "-p", "p", "-o", "%t"]
        wait_until(
            lambda: (
                subprocess.run(states, env=env, capture_output=True).stdout.split() == [b"idle"] * 2
            )
        )
        yield env["SLURM_CONF"]
