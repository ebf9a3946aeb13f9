"""What we know about JAX."""

from __future__ import annotations

import os
import sys
from importlib import import_module
from typing import Any

from ci_toolkit.inside.frameworks import BLIND, DEVICE_COUNT, FELL_BACK, SEES, USED
from ci_toolkit.inside.frameworks.cache import Cache, draft_of, is_ours

#: Otherwise the first process on a device takes most of its memory.
NO_PREALLOCATION = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
CACHE = Cache(
    "jax",
    "JAX_COMPILATION_CACHE_DIR",
    {
        # By default, only what took a second to compile is stored, and tests have little of it.
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES": "-1",
        # XLA's store of autotuning results would put the folder's path into every key.
        "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES": "none",
    },
    packages=("jax", "libtpu"),
    autotuning=("xla_gpu_per_fusion_autotune_cache_dir/*",),
)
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
    os.environ.update(NO_PREALLOCATION)
    return SEES if _has_an_accelerator() else BLIND


def build() -> str:
    has_plugin = any(name.startswith(_PLUGINS) for name in list(sys.modules))
    plugin = "whose device plugin did not start" if has_plugin else "with no device plugin"
    return f"JAX {getattr(sys.modules.get('jax'), '__version__', '?')} ({plugin})"


def memory_stats() -> dict[str, int] | None:
    """Of the fullest device. The CPU has none."""
    found = [s for d in _default_devices() if (s := d.memory_stats())] if is_initialised() else []
    names = ("bytes_in_use", "peak_bytes_in_use", "pool_bytes", "bytes_limit")
    return {name: max(int(s.get(name, 0)) for s in found) for name in names} if found else None


def region_for(size: int, stats: dict[str, int]) -> int:
    """The bytes that XLA takes from the device for arrays of this size: the next power of two."""
    region = 1 << (size - 1).bit_length() if size > 0 else 0
    return max(min(region, stats["bytes_limit"] or region), size)


def try_devices(backend: str) -> list[str]:
    """For `doctor --try`: computes on a device, and returns an empty text for each chip."""
    os.environ.update({**NO_PREALLOCATION, **os.environ})
    jax = import_module("jax")
    devices = [device for device in jax.devices() if device.platform != "cpu"]
    if devices:
        (jax.device_put(1, devices[0]) + 1).block_until_ready()
    # The cores of one TPU chip have the same coordinates.
    return [""] * len({str(getattr(device, "coords", device.id)) for device in devices})


def _default_devices() -> Any:
    note_import()
    return _devices[0]()


def _has_an_accelerator() -> bool:
    try:
        return any(getattr(device, "platform", "") != "cpu" for device in _default_devices())
    except Exception:  # JAX was told to use a platform that does not start.
        return False


def _is_meant_for_the_cpu() -> bool:
    values = getattr(getattr(sys.modules.get("jax"), "config", None), "values", {})
    names = ("jax_platforms", "jax_platform_name")
    asked = (values.get(name) or os.environ.get(name.upper()) or "" for name in names)
    return any(platforms.split(",")[0].strip().lower() == "cpu" for platforms in asked)


def _patch_cache_files(module: Any) -> None:
    if not (hasattr(module, "LRUCache") and hasattr(module, "_CACHE_SUFFIX")):
        return
    usual = module.LRUCache.put

    def put(self: Any, key: str, *value: Any, **named: Any) -> None:
        if getattr(self, "eviction_enabled", True) or named or not is_ours(self.path):
            return usual(self, key, *value, **named)  # type: ignore[no-any-return]
        path = f"{self.path}/{key}{module._CACHE_SUFFIX}"
        try:
            with open(draft := draft_of(path), "wb") as file:
                file.write(*value)
            os.replace(draft, path)
        except OSError:  # JAX would warn, and a warning can fail a test.
            pass
        return None

    module.LRUCache.put = put


def _patch_cache_reading(module: Any) -> None:
    if not (usual := getattr(module, "get_executable_and_time", None)):
        return

    def get_executable_and_time(*arguments: Any, **named: Any) -> Any:
        try:
            return usual(*arguments, **named)
        except Exception:
            if not is_ours(getattr(getattr(module, "_cache", None), "path", "")):
                raise
            return None, None  # JAX compiles it again, and that replaces the entry.

    module.get_executable_and_time = get_executable_and_time


#: What to do to each of these modules once it has loaded.
CACHE_PATCHES = {
    "jax._src.lru_cache": _patch_cache_files,
    "jax._src.compilation_cache": _patch_cache_reading,
}
