"""Tells our containers from others, and those of a dead run from those of a live one.

A container's label names a file in the lease folder, which its helper keeps locked. If the file
is there and unlocked, the owner is dead. If it is not there, the owner may be a runner with
another lease folder, so the container is left alone.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from docker.errors import APIError, NotFound

from ci_toolkit.model.errors import HostError
from ci_toolkit.repo.paths import slug
from ci_toolkit.runner.host.leases import Leases
from ci_toolkit.services.containers.engine import Api, explained

LABEL = "ci-toolkit.owner"
_REMOVAL_LIMIT = 60


def _file_of(owner: str) -> str:
    return f"{slug(owner)}.owner"


@contextmanager
def owning(api: Api, name: str) -> Iterator[dict[str, str]]:
    """The labels for a container of this name, which is gone when the block ends."""
    leases = Leases(os.environ)
    descriptor = leases.hold(_file_of(name))
    try:
        yield {LABEL: name}
    finally:
        # By our label and then by id: a create whose answer was lost has a container too.
        with explained(f"remove the container {name}"):
            for found in api.containers(all=True, filters={"label": f"{LABEL}={name}"}):
                remove(api, found["Id"])
        (leases.folder / _file_of(name)).unlink(missing_ok=True)
        os.close(descriptor)


def abandoned(api: Api) -> list[tuple[str, str]]:
    """(id, name) of each container of ours whose owner is dead."""
    leases = Leases(os.environ)
    with explained("list its containers"):
        ours = [
            (c["Id"], c["Labels"][LABEL])
            for c in api.containers(all=True, filters={"label": LABEL})
        ]
    return [
        (id, name)
        for id, name in ours
        if (leases.folder / _file_of(name)).exists() and not leases.is_locked(_file_of(name))
    ]


def remove(api: Api, id: str) -> None:
    """Returns when the engine no longer knows it, and so its devices are free."""
    deadline = time.monotonic() + _REMOVAL_LIMIT
    with explained(f"remove the container {id[:12]}"), suppress(NotFound):
        while time.monotonic() < deadline:
            try:
                api.remove_container(id, force=True, v=True)
            except APIError as error:
                if error.status_code != 409:  # The engine is removing it already.
                    raise
                time.sleep(0.05)
        raise HostError(f"the container {id[:12]} could not be removed. Restart Docker")
