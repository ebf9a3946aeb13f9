"""Decides which pool each kind of job draws from, and how much of it."""

from collections.abc import Mapping

from msgspec.structs import replace

from ci_toolkit.devices.discovery import ToolFailure
from ci_toolkit.devices.vendors import NO_DEVICES, VENDORS, Vendor, find_pool, vendor_of
from ci_toolkit.model.config import Settings
from ci_toolkit.model.errors import HostError
from ci_toolkit.model.job import Pool

#: In the order in which a host is asked for them.
_DETECTED = ("cuda", "amd", "npu", "xpu", "tpu")
_HIDING = ("", *NO_DEVICES)


class DevicePools:
    """The pools of one run. Each backend is looked up once."""

    def __init__(
        self, given: str | None, env: Mapping[str, str], dry_run: bool, settings: Settings
    ) -> None:
        self._settings = settings
        self._given = given
        self._env = env
        self._dry_run = dry_run
        self._found: dict[str, Pool] = {}
        self.warnings: list[str] = []

    def vendor(self, backend: str) -> Vendor:
        return vendor_of(self._settings.vendor(backend))

    def devices(
        self, backend: str, width: int | None, allow_cpu: bool, subject: str
    ) -> Pool | None:
        """The backend's pool, checked to fit `width`; None where the work goes to CPU slots."""
        if backend == "cpu":
            return None
        pool = self._pool(backend)
        if not self._is_trusted(pool, allow_cpu):
            return None
        if not pool.devices and allow_cpu:
            self.warnings.append(
                f"no {backend} device was found, so no accelerator was used: {subject} runs on "
                "CPU slots (allow_cpu)."
            )
            return None
        if not pool.devices:
            self._refuse(
                f"{subject} needs a {backend} device, but {self._why_empty(backend)}. Name the "
                "devices with --devices 0,1, or run without one: --allow-cpu (allow_cpu = true)."
            )
            return None
        if width:
            self.vendor(backend).check_width(width, pool, subject)
            if width > len(pool.devices):
                ids = ",".join(device.id for device in pool.devices)
                self._refuse(
                    f"{subject} needs {width} {backend} devices for each job, but the pool has "
                    f"{len(pool.devices)} ({ids}). Use a larger host, or widen --devices."
                )
                return None
            if width < len(pool.devices) and backend not in {*VENDORS, *self._settings.backends}:
                self._warn(
                    f"{backend} is not a known backend, so its jobs are kept apart only by "
                    f"{self.vendor(backend).variable({})}. If its devices follow another vendor's "
                    f'variable, say so: [backends.{backend}] like = "rocm". An empty table '
                    "confirms this one."
                )
        return pool

    def found(self, backend: str) -> Pool | None:
        """The backend's pool if it has any device, unchecked."""
        pool = None if backend in ("cpu", "sim") else self._pool(backend)
        return pool if pool and pool.devices else None

    def with_sizes(self, backend: str, assumed_mb: float, consequence: str) -> Pool:
        """The backend's pool, with what packing must know. Some devices do not tell their size.

        `consequence` ends the warning about those, and may have the field `size`.
        """
        pool, why = self._pool(backend), ""
        if any(device.model for device in pool.devices):
            return pool
        try:
            sizes = self.vendor(backend).sizes()
        except ToolFailure as failure:
            sizes, why = {}, f" ({failure})"
        devices = []
        for device in pool.devices:
            model, total, measurable = sizes.get(device.key, (backend, 0, False))
            size = total or assumed_mb
            devices.append(replace(device, model=model, memory_mb=size, measurable=measurable))
        if silent := [device for device in devices if not device.measurable]:
            self._warn(
                f"the memory of {backend} device(s) {','.join(d.id for d in silent)} cannot be "
                f"read{why}, so {consequence.format(size=silent[0].memory_mb)}."
            )
        self._found[backend] = replace(pool, devices=tuple(devices))
        return self._found[backend]

    def accelerator(self, own_env: Mapping[str, str], allow_cpu: bool = False) -> str:
        """The backend whose devices this host offers, or "cpu". `own_env` may hide them."""
        env = {**self._env, **own_env}
        offered = [b for b in _DETECTED if env.get(self.vendor(b).variable(env)) not in _HIDING]
        for backend in offered if self._given not in _HIDING else ():
            if self._pool(backend).on_host:
                return backend
        for backend in offered if self._given not in _HIDING else ():
            # A host whose vendor tool fails must not be taken for one that has no device.
            self._is_trusted(self._pool(backend), allow_cpu)
            if self._pool(backend).devices:  # Their ids were given, and there is no tool to ask.
                return backend
        return "cpu"

    def limit(self, backend: str, count: int) -> None:
        """Use the backend's first `count` devices; where none is known, ids from 0."""
        pool = self._pool(backend)
        if not pool.devices and self._given is None:
            pool = self._find(backend, ",".join(map(str, range(count))))
        self._found[backend] = replace(pool, devices=pool.devices[:count])

    def hidden(self, backend: str) -> dict[str, str]:
        """The variables that hide all of a backend's devices from a step that holds none."""
        pool = None if backend == "cpu" else self._pool(backend)
        # Helpers index the variable when it is set, so an empty one would only break them.
        if not pool or not (pool.devices or pool.on_host or pool.given):
            return {}
        return self.vendor(backend).job_environment((), Pool(backend, ()), self._env)

    def _pool(self, backend: str) -> Pool:
        if backend not in self._found:
            self._found[backend] = self._find(backend, self._given)
        return self._found[backend]

    def _find(self, backend: str, given: str | None) -> Pool:
        """A pool's `name` is what the user calls it, and its `backend` whose rules it follows."""
        return replace(find_pool(self._settings.vendor(backend), given, self._env), name=backend)

    def _is_trusted(self, pool: Pool, allow_cpu: bool) -> bool:
        """Refuses a pool whose devices are not known, or not there."""
        source = "--devices" if pool.given else self.vendor(pool.name).variable(self._env)
        if pool.failure and pool.on_host and pool.devices:
            ids = ",".join(device.id for device in pool.devices)
            self._warn(f"{pool.failure}. Only the healthy {pool.name} device(s) are used: {ids}.")
            return True
        if pool.failure and not (pool.devices or pool.absent):
            if allow_cpu and pool.discovered:
                self._warn(f"{pool.failure}.")
            if allow_cpu or not pool.discovered:
                return True
        if pool.failure:
            # Without its keys, a lease would not be the one that other runs hold.
            self._refuse(
                f"{pool.failure}, so this host's {pool.name} devices are not known. Repair the "
                "driver, or hide them with --devices none."
            )
        elif pool.absent:
            self._refuse(
                f"{source} names the {pool.name} device(s) {','.join(pool.absent)}, but this host "
                f"has {pool.on_host}, and none by that id. A container counts from 0. "
                f"Correct {source}."
            )
        return not (pool.failure or pool.absent)

    def _warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)

    def _refuse(self, message: str) -> None:
        if not self._dry_run:
            raise HostError(message)
        self._warn(f"this host could not run it: {message}")

    def _why_empty(self, backend: str) -> str:
        variable = self.vendor(backend).variable(self._env)
        if self._given is not None:
            return f"--devices {self._given!r} names none"
        if variable in self._env:
            return f"{variable}={self._env[variable]!r} names none"
        return "none was found on this host"
