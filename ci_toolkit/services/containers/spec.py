"""One container as a value, and the same as a `docker` command line."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ci_toolkit.devices import vendor_of
from ci_toolkit.model.config import Container
from ci_toolkit.model.job import Device

#: Inside the container: the folder that the helper reads afterwards, and the toolkit's own.
EXCHANGE = "/tmp/ci-out"
ENTRY = "/ci-toolkit/entry.sh"
PACKAGE = "/ci-toolkit/ci_toolkit"
#: In `devices`: the nodes of the devices that the step has leased.
LEASED = "leased"


def shipped(name: str) -> Path:
    """A file of docker/, which a wheel carries inside this package."""
    here = Path(__file__).resolve().parent
    return (here if (here / "docker").is_dir() else here.parents[2]) / "docker" / name


class Spec(Struct, frozen=True, kw_only=True):
    """Holds no secret's value, so it may stand in a command line."""

    #: With an image, absolute paths, and all of the step's plain variables.
    container: Container
    command: tuple[str, ...] = ()
    #: Variables whose values are taken from the helper's own environment.
    by_name: tuple[str, ...] = ()
    host_setup: tuple[str, ...] = ()
    name: str | None = None
    gpu_ids: tuple[str, ...] = ()
    limit: float = 0
    #: Globs for the files to bring back, from the folder in which the tests start.
    artifacts: tuple[str, ...] = ()

    def holding(self, devices: Sequence[Device]) -> "Spec":
        vendor, container = vendor_of(self.container.backend or ""), self.container
        leased = [node for device in devices if (node := vendor.node_of(device))]
        nodes = [
            n for listed in container.devices for n in (leased if listed == LEASED else [listed])
        ]
        # By UUID where it is known, since the engine may count in another order.
        ids = (d.key if d.key.startswith(("GPU-", "MIG-")) else d.id for d in devices)
        gpu_ids = tuple(ids) if container.gpus else ()
        return replace(self, container=replace(container, devices=tuple(nodes)), gpu_ids=gpu_ids)

    def run_line(self) -> str:
        container = self.container
        memlock = container.memlock
        flags: list[tuple[str, Sequence[object]]] = [
            ("--device", container.devices),
            ("--gpus", [self.gpu_ids and f'"device={",".join(self.gpu_ids)}"']),
            ("--shm-size", [container.shm_size]),
            ("--memory", [container.memory]),
            ("--memory-swap", [container.memory]),
            ("--stop-timeout", [str(container.stop_timeout)]),
            ("--cap-add", container.cap_add),
            ("--group-add", container.group_add),
            ("--ulimit", [memlock and f"memlock={memlock}:{memlock}"]),
            ("--network", [container.network]),
            ("--user", [container.user]),
            ("-v", (*container.mounts, *container.caches)),
            ("-w", [container.workspace]),
            ("-e", [*self.by_name, *(f"{name}={value}" for name, value in container.env.items())]),
            ("--entrypoint", ["sh"]),
        ]
        words = [word for flag, values in flags for v in values if v for word in (flag, str(v))]
        return shlex.join(
            ["docker", "run", "--rm", "--init", *words, str(container.image), *self.command]
        )

    def image_line(self) -> str:
        container = self.container
        if not container.dockerfile:
            return f"docker pull {shlex.quote(str(container.image))}  # pull = {container.pull}"
        arguments = (f"--build-arg={name}={value}" for name, value in container.build_args.items())
        where = ("-f", container.dockerfile, str(container.context))
        return shlex.join(["docker", "build", "-t", str(container.image), *arguments, *where])
