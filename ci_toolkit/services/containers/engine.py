"""The Docker engine, through its SDK: connecting, images, and creating a container."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import requests
from docker.errors import DockerException, ImageNotFound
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
    except FAULTS as error:
        why = getattr(error, "explanation", None) or error
        raise HostError(f"Docker could not {doing}: {why}") from error


def provide_image(api: Api, container: Container, show: Callable[[str], None]) -> None:
    image = str(container.image)
    if "$" in image:
        raise HostError(f"the image {image} names a variable that is not set. Set it")
    if container.dockerfile:
        with explained(f"build {container.dockerfile}"):
            progress = api.build(
                path=str(Path(container.dockerfile).parent),
                dockerfile=Path(container.dockerfile).name,
                tag=image,
                buildargs=container.build_args,
                network_mode=container.network,
                pull=container.pull == "always",
                forcerm=True,
                rm=True,
                decode=True,
            )
            _follow(progress, show)
    elif container.pull == "always" or not _present(api, image):
        if container.pull == "never":
            raise HostError(f'the image {image} is not here, and pull is "never". Load it first')
        with explained(f"pull the image {image}"):
            _follow(api.pull(image, stream=True, decode=True), show)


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
    return str(created["Id"])


def _present(api: Api, image: str) -> bool:
    with explained(f"look for the image {image}"):
        try:
            api.inspect_image(image)
        except ImageNotFound:
            return False
    return True


def _follow(progress: Iterator[dict[str, Any]], show: Callable[[str], None]) -> None:
    """One line for each change, and for each tenth of a layer."""
    seen = set()
    for event in progress:
        if "error" in event:
            raise DockerException(event["error"])
        done = event.get("progressDetail") or {}
        share = (
            f" {done.get('current', 0) * 10 // done['total'] * 10}%" if done.get("total") else ""
        )
        line = (
            event.get("stream", "").rstrip()
            or f"{event.get('id', '')} {event.get('status', '')}{share}"
        )
        if line.strip() and line not in seen:
            seen.add(line)
            show(line)
