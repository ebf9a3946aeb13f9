"""The Docker engine, through its SDK: connecting, and creating a container."""

import os
import tarfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import requests
from docker.credentials.errors import StoreError
from docker.errors import DockerException
from docker.types import DeviceRequest, Ulimit

import docker
from ci_toolkit.model.config import Container
from ci_toolkit.model.errors import HostError
from ci_toolkit.services.containers.spec import Spec

#: The SDK's low-level client, whose replies are plain dictionaries.
Api = Any
FAULTS = (DockerException, requests.RequestException)


def connect(timeout: int = 60) -> Api:
    try:
        api = docker.from_env(timeout=timeout).api
        api.ping()
    except (*FAULTS, OSError, ValueError) as error:
        where = os.environ.get("DOCKER_HOST") or "its default socket"
        denied = "Permission denied" in str(error)
        fix = "Add this user to the docker group" if denied else "Start Docker, or set DOCKER_HOST"
        raise HostError(f"no Docker engine answers at {where}. {fix}") from error
    return api


@contextmanager
def explained(doing: str) -> Iterator[None]:
    try:
        yield
    except (*FAULTS, StoreError) as error:
        why = getattr(error, "explanation", None) or error
        if isinstance(error, StoreError) or "docker-credential-" in str(why):
            why = f"{why}. Install that helper, or remove it from docker's config.json"
        raise HostError(f"Docker could not {doing}: {why}") from error


def check_gpu_requests(api: Api) -> None:
    """Podman accepts a request for GPUs and ignores it, and then every test would skip."""
    with explained("tell its version"):
        components = api.version().get("Components") or ()
    if any("podman" in str(component.get("Name")).lower() for component in components):
        raise HostError(
            "this engine is Podman, which ignores requests for GPUs. Point DOCKER_HOST at a Docker "
            "engine, or run on the host with --container="
        )


def create(api: Api, spec: Spec, name: str, env: Mapping[str, str], labels: dict[str, str]) -> str:
    container = spec.container
    memlock = Ulimit(name="memlock", soft=container.memlock, hard=container.memlock)
    gpus = DeviceRequest(driver="nvidia", capabilities=[["gpu"]], device_ids=list(spec.gpu_ids))
    host_config = api.create_host_config(
        auto_remove=True,
        init=True,
        binds=[*container.mounts, *container.caches],
        devices=list(container.devices),
        device_requests=[gpus] if spec.gpu_ids else None,
        shm_size=container.shm_size,
        mem_limit=container.memory,
        memswap_limit=container.memory,
        cap_add=list(container.cap_add),
        group_add=list(container.group_add),
        ulimits=[memlock] if container.memlock else None,
        network_mode=container.network,
    )
    passed = {variable: env[variable] for variable in spec.by_name if variable in env}
    # The high-level call does not take stop_timeout.
    created = api.create_container(
        container.image,
        list(spec.command),
        entrypoint=["sh"],
        name=name,
        labels=labels,
        environment=passed | container.env,
        working_dir=container.workspace,
        user=container.user,
        stop_timeout=container.stop_timeout,
        host_config=host_config,
    )
    _open_workspace(api, created["Id"], container)
    return str(created["Id"])


def _open_workspace(api: Api, id: str, container: Container) -> None:
    """The engine makes the working folder as root, so another user could not write to it."""
    user = container.user or api.inspect_container(id)["Config"].get("User") or "root"
    name = user.partition(":")[0]
    targets = (mount.split(":")[1] for mount in (*container.mounts, *container.caches))
    if name in ("root", "0") or any(map(Path(container.workspace).is_relative_to, targets)):
        return
    folder = tarfile.TarInfo(container.workspace.strip("/"))
    folder.type, folder.mode = tarfile.DIRTYPE, 0o777
    if name.isdigit():
        folder.uid = int(name)
    api.put_archive(id, "/", folder.tobuf() + bytes(2 * tarfile.BLOCKSIZE))
