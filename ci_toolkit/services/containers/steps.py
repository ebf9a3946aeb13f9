"""Turns a step that would run on the host into one that runs in a container."""

import grp
import hashlib
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from string import Template

from msgspec.structs import replace

import ci_toolkit
from ci_toolkit.config.presets import PRESETS, SHIPPED
from ci_toolkit.devices import discovery, vendor_of
from ci_toolkit.inside.probing.record import VARIABLE as PROBE_VARIABLE
from ci_toolkit.inside.probing.settings import ProbeSettings, settings_in
from ci_toolkit.model.config import Container
from ci_toolkit.model.errors import HostError, InputError
from ci_toolkit.model.job import ARTIFACTS_VARIABLE, Device, Job, Pool, Step, helper_command
from ci_toolkit.repo.globs import literally
from ci_toolkit.services.containers import IMAGE_LIMIT
from ci_toolkit.services.containers.copying import GIT_FOLDER, git_folders
from ci_toolkit.services.containers.spec import ENTRY, EXCHANGE, PACKAGE, Spec, shipped
from ci_toolkit.shell import failing_before_tee

_HELPER = "ci_toolkit.services.containers.helper"
_ON_CPU = {"JAX_PLATFORMS": "cpu", "PJRT_DEVICE": "CPU"}


class ContainerRunner:
    """One container of the config, as this host would start it."""

    start_script = f"{PACKAGE}/inside/start.py"

    def __init__(
        self,
        name: str,
        container: Container,
        root: Path,
        pool: Pool | None,
        on_cpu: bool,
        in_place: bool = False,
    ) -> None:
        """`in_place` mounts the checkout where it is, writable, for steps that share files."""
        if in_place:
            user = container.user or f"{os.getuid()}:{os.getgid()}"
            container = replace(container, workspace=str(root), user=user)
        if pool and pool.backend != pool.name and container.backend in (None, pool.name):
            container = replace(container, backend=pool.backend)
        self._in_place = in_place
        self._root = root
        self._pool = pool
        self._git_folders = git_folders(root)
        self._container = _resolved(
            name, _without_accelerator(container) if on_cpu else container, root
        )

    def path(self, host_path: str) -> str:
        """Where a path under the root is in the workspace."""
        return os.path.normpath(
            f"{self._container.workspace}/{os.path.relpath(host_path, self._root)}"
        )

    def program(self, name: str) -> str:
        """A program in the checkout is copied, even if it lies in a virtual environment."""
        if "/" in name and not os.path.isabs(name):
            folder = (
                f"./{literally(os.path.dirname(os.path.dirname(os.path.normpath(name))) or name)}"
            )
            included = tuple(dict.fromkeys((*self._container.include, folder)))
            self._container = replace(self._container, include=included)
        return os.path.join(self._container.workspace, name) if "/" in name else name

    def image_id(self) -> str:
        """The id of the image that a run would use, as far as that is known before a pull or a
        build.
        """
        from ci_toolkit.services.containers import engine

        container, api = self._container, engine.connect()
        with closing(api), engine.explained(f"look at the image {container.image}"):
            local = api.inspect_image(container.image)
            if container.pull == "always":
                newest = api.inspect_distribution(container.image)["Descriptor"]["digest"]
                return f"{local['Id']} {newest}"
            return str(local["Id"])

    @staticmethod
    def cpu_seconds(mounted: Path) -> float | None:
        """The processor time of the containers that mount this folder, if the engine counts it."""
        from ci_toolkit.services.containers import engine

        with suppress(HostError, KeyError, *engine.FAULTS), closing(engine.connect(2)) as api:
            ours = api.containers(filters={"volume": str(mounted)})
            stats = (api.stats(one["Id"], stream=False, one_shot=True) for one in ours)
            return sum(one["cpu_stats"]["cpu_usage"]["total_usage"] for one in stats) / 1e9 or None
        return None

    def image_job(self, pool: str = "cpu") -> Job:
        spec = Spec(container=self._container)
        step = Step(
            name="image",
            argv=helper_command(_HELPER, "image", spec),
            cwd=str(self._root),
            timeout=IMAGE_LIMIT,
            pool=pool,
            helper=True,
            shown=spec.image_line(),
        )
        return Job(id=f"image {self._container.image}", est_time=0, steps=(step,))

    def around(
        self,
        step: Step,
        secrets: Sequence[str],
        setup_timeout: float,
        setup: Sequence[str] = (),
        host_setup: Sequence[str] = (),
        shell_name: str | None = None,
        more_mounts: Sequence[str] = (),
    ) -> Step:
        """The step, changed to run in the container.

        With `shell_name`, the container has that name and waits for a shell instead.
        """
        container = self._container
        env = {"PYTHONUNBUFFERED": "1", **container.env, **step.env}
        hidden = {name: env.pop(name) for name in secrets if name in env}
        checkout = (
            f"{self._root}:{self._root}"
            if self._in_place
            else f"{self._root}:{container.source}:ro"
        )
        mounts = [checkout, f"{shipped('entry.sh')}:{ENTRY}:ro"]
        if self._git_folders:
            shared = self._git_folders[0]
            mounts.append(f"{shared}:{shared if self._in_place else GIT_FOLDER}:ro")
        if step.probed:
            mounts.append(f"{Path(ci_toolkit.__file__).parent}:{PACKAGE}:ro")
            env[PROBE_VARIABLE] = f"{EXCHANGE}/probe"
            env |= (settings_in(env) | ProbeSettings(in_container=True)).variable()
        if step.artifacts is not None:
            env[ARTIFACTS_VARIABLE] = f"{EXCHANGE}/artifacts"
        partial = self._pool and step.width != self._pool.on_host
        carried = vendor_of(container.backend or "").carried if partial else ()
        spec = Spec(
            container=replace(
                container, env=env, mounts=(*mounts, *more_mounts, *container.mounts)
            ),
            command=self._entry_command(step, setup, shell=bool(shell_name)),
            by_name=tuple(dict.fromkeys((*secrets, *carried))),
            host_setup=tuple(host_setup),
            name=shell_name,
            limit=step.timeout,
            artifacts=step.artifacts or (),
        )
        example = (
            self._pool.devices if self._pool else [Device(str(n), "") for n in range(step.width)]
        )
        return replace(
            step,
            argv=helper_command(_HELPER, "run", spec),
            cwd=str(self._root),
            env=hidden,
            # The entry script holds the tests to their own limit.
            timeout=step.timeout + setup_timeout + container.device_wait,
            private_tmp=False,
            helper=True,
            workspace=container.workspace,
            shown="\n".join([*host_setup, spec.holding(example[: step.width]).run_line()]),
        )

    def _entry_command(self, step: Step, setup: Sequence[str], shell: bool) -> tuple[str, ...]:
        container = self._container
        limits = [str(math.ceil(step.timeout)), str(max(container.stop_timeout, 1))]
        return (
            ENTRY,
            *(word for line in container.setup for word in ("--do", failing_before_tee(line))),
            *(word for folder in _writable_caches(container) for word in ("--cache", folder)),
            *(() if self._in_place else ("--copy", container.source, container.workspace)),
            *("--cd", self.path(step.cwd)),
            # In `find`, * crosses folders, so this takes more than the glob. The helper sifts it.
            *(
                w
                for glob in step.artifacts or ()
                for w in ("--keep", "./" + os.path.normpath(glob).replace("**/", "*"))
            ),
            *(word for line in setup for word in ("--do", failing_before_tee(line))),
            *(["--shell"] if shell else ["--run", *limits, *step.argv]),
        )


def _writable_caches(container: Container) -> list[str]:
    """Their paths inside the container."""
    mounts = (cache.split(":") for cache in container.caches)
    return [inside for _, inside, *options in mounts if "ro" not in ",".join(options).split(",")]


def _without_accelerator(container: Container) -> Container:
    env = container.env | {k: v for k, v in _ON_CPU.items() if k in container.env}
    drivers = {mount for preset in PRESETS.values() for mount in preset.get("mounts", ())}
    mounts = tuple(mount for mount in container.mounts if mount not in drivers)
    nothing = {"devices": (), "gpus": False, "cap_add": (), "group_add": (), "memlock": 0}
    return replace(container, env=env, mounts=mounts, lock_file="", **nothing)


def _expanded(text: str) -> str:
    """A workflow sets a variable that nobody has defined to nothing, so that counts as unset."""
    return Template(text).safe_substitute(
        {name: value for name, value in os.environ.items() if value}
    )


def _nodes_on_this_host(container: Container) -> tuple[str, ...]:
    """The preset names the nodes of newer TPU hosts. Up to v4 they are /dev/accel*."""
    is_preset = list(container.devices) == PRESETS["tpu"]["devices"]
    return tuple(discovery.tpu_nodes() if is_preset else ()) or container.devices


def _groups_on_this_host(names: Sequence[str]) -> Iterator[str]:
    """The number of `render` differs from host to host, and most images lack the name."""
    for name in names:
        with suppress(KeyError):  # Then no node of this host belongs to it.
            yield str(grp.getgrnam(name).gr_gid) if name == "render" else name


def _resolved(name: str, container: Container, root: Path) -> Container:
    def mount(text: str) -> str:
        host, *rest = os.path.expanduser(_expanded(text)).split(":")
        host = os.path.normpath(root / host)
        return ":".join([host, *(rest or [host])])

    if ":" in str(root):
        raise InputError(f"Docker cannot mount {root}, as its path has a colon. Move the checkout.")
    image = container.image and _expanded(container.image)
    dockerfile = container.dockerfile
    if dockerfile and dockerfile.startswith(SHIPPED):
        dockerfile = None if image else str(shipped(dockerfile.removeprefix(SHIPPED)))
    elif dockerfile:
        dockerfile = str(root / dockerfile)
        if not os.path.isfile(dockerfile):
            raise InputError(f"container {name}: there is no {dockerfile}. Correct `dockerfile`.")
    if not image and not dockerfile:
        raise InputError(f"container {name} has no image. Set `image` in [containers.{name}].")
    context = (
        os.path.normpath(root / container.context)
        if container.context
        else os.path.dirname(dockerfile or "")
    )
    if container.context and not os.path.isdir(context):
        raise InputError(f"container {name}: there is no folder {context}. Correct `context`.")
    made_of = (dockerfile, container.build_args, *([context] if container.context else []))
    recipe = hashlib.sha256(repr(made_of).encode()).hexdigest()[:12]
    return replace(
        container,
        image=image or f"ci-toolkit:{recipe}",
        dockerfile=dockerfile,
        context=context,
        devices=_nodes_on_this_host(container),
        group_add=tuple(_groups_on_this_host(container.group_add)),
        mounts=tuple(map(mount, container.mounts)),
        caches=tuple(map(mount, container.caches)),
    )
