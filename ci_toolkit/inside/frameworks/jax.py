"""What we know about JAX."""

from __future__ import annotations

import os
import sys

from ci_toolkit.inside.frameworks.facts import BLIND, DEVICE_COUNT, FELL_BACK, SEES, USED

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

PACKAGES = ("jax",)
#: Each function with its question, and the one index of its result that we leave as it was.
QUESTIONS = {
    **dict.fromkeys(("device_count", "local_device_count"), (DEVICE_COUNT, None)),
    **dict.fromkeys(("devices", "local_devices"), (DEVICE_COUNT, 0)),
}
_BRIDGE = "jax._src.xla_bridge"
_PLUGINS = ("jax_cuda", "jax_rocm", "jax_plugins.", "libtpu")
_devices: list[Any] = []


def note_import() -> None:
    """Tests replace `jax.devices` with mocks."""
    _devices[:] = _devices or [getattr(sys.modules.get("jax"), "devices", None)]


def is_initialised() -> bool:
    return getattr(sys.modules.get(_BRIDGE), "backends_are_initialized", bool)() is True


def has_used(backend: str) -> bool:
    return is_initialised() and _has_an_accelerator()


def view_of(backend: str) -> str | None:
    """What it has done with the devices. None if it is not loaded, or is meant to use the CPU.

    This may start its runtime.
    """
    if _BRIDGE not in sys.modules:
        return None
    if has_used(backend):
        return USED
    if _is_meant_for_the_cpu():
        return None
    if is_initialised():
        return FELL_BACK
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return SEES if _has_an_accelerator() else BLIND


def build() -> str:
    has_plugin = any(name.startswith(_PLUGINS) for name in list(sys.modules))
    plugin = "whose device plugin did not start" if has_plugin else "with no device plugin"
    return f"JAX {getattr(sys.modules.get('jax'), '__version__', '?')} ({plugin})"


def memory_stats() -> dict[str, int] | None:
    """Of the fullest device. The CPU has none."""
    found = [s for d in _default_devices() if (s := d.memory_stats())] if is_initialised() else []
    names = ("bytes_in_use", "peak_bytes_in_use", "pool_bytes")
    return {name: max(int(s.get(name, 0)) for s in found) for name in names} if found else None


def _default_devices() -> Any:
    note_import()
    return _devices[0]()


def _has_an_accelerator() -> bool:
    try:
        return any(getattr(device, "platform", "") != "cpu" for device in _default_devices())
    except Exception:  # It was told to use a platform that does not start.
        return False


def _is_meant_for_the_cpu() -> bool:
    values = getattr(getattr(sys.modules.get("jax"), "config", None), "values", {})
    names = ("jax_platforms", "jax_platform_name")
    asked = (values.get(name) or os.environ.get(name.upper()) or "" for name in names)
    return any(platforms.split(",")[0].strip().lower() == "cpu" for platforms in asked)
