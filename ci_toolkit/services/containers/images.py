"""Provides a container's image, by pulling or building it."""

import os
import re
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from docker.errors import DockerException, ImageNotFound

from ci_toolkit.model.config import Container
from ci_toolkit.model.errors import HostError
from ci_toolkit.repo.programs import output_of
from ci_toolkit.repo.reading import read_text
from ci_toolkit.services.containers.engine import Api, explained

_NEEDS_BUILDKIT = re.compile(
    r"(?im)^\s*(#\s*syntax\s*=|RUN[\s\\]+--"
    r"|(COPY|ADD)\s.*--(link|chmod|parents|exclude|checksum)|(RUN|COPY)\s.*<<)"
)


def provide_image(api: Api, container: Container, show: Callable[[str], None]) -> None:
    image = str(container.image)
    if "$" in image:
        raise HostError(f"the image {image} names a variable that is not set. Set it")
    if container.dockerfile:
        _build(api, container, Path(container.dockerfile), show)
    elif container.pull == "always" or not _present(api, image):
        if container.pull == "never":
            raise HostError(f'the image {image} is not here, and pull is "never". Load it first')
        with explained(f"pull the image {image}"):
            _follow(api.pull(image, stream=True, decode=True), show)


def _build(api: Api, container: Container, dockerfile: Path, show: Callable[[str], None]) -> None:
    """The engine can run BuildKit alone, but without a log or the user's credentials."""
    buildkit = bool(_NEEDS_BUILDKIT.search(read_text(dockerfile)))
    if buildkit and output_of("docker", "buildx", "version") is not None:
        return _build_with_buildx(container, dockerfile)
    if buildkit:
        show("this Dockerfile needs BuildKit. Install docker's buildx to see the log of its build.")
        api.params = {"version": "2"}  # The SDK has no argument for this.
    context = str(container.context)
    inside = dockerfile.is_relative_to(context)
    with explained(f"build {dockerfile}"):
        progress = api.build(
            path=context,
            dockerfile=os.path.relpath(dockerfile, context) if inside else str(dockerfile),
            tag=container.image,
            buildargs=container.build_args,
            network_mode=container.network,
            pull=container.pull == "always",
            gzip=buildkit,  # BuildKit takes the SDK's plain archive for a Dockerfile.
            forcerm=True,
            rm=True,
            decode=True,
        )
        return _follow(progress, show)


def _build_with_buildx(container: Container, dockerfile: Path) -> None:
    flags = [
        *(f"--build-arg={name}={value}" for name, value in container.build_args.items()),
        *([f"--network={container.network}"] if container.network else []),
        *(["--pull"] if container.pull == "always" else []),
    ]
    where = [f"--tag={container.image}", f"--file={dockerfile}", str(container.context)]
    command = ["docker", "buildx", "build", "--load", "--progress=plain", *flags, *where]
    if status := subprocess.run(command).returncode:
        raise HostError(
            f"Docker could not build {dockerfile}: buildx ended with exit status {status}"
        )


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
        if "aux" in event:  # These records are for programs, and not for the log.
            continue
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
