"""What we know about JAX."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

from ci_toolkit.inside.caching import store
from ci_toolkit.inside.frameworks import BLIND, DEVICE_COUNT, FELL_BACK, SEES, USED
from ci_toolkit.inside.frameworks.cache import Cache
from ci_toolkit.inside.imports import when_loaded

#: Otherwise the first process on a device takes most of its memory.
NO_PREALLOCATION = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
_METADATA_IN_KEY = "JAX_COMPILATION_CACHE_INCLUDE_METADATA_IN_KEY"
CACHE = Cache(
    "jax", "JAX_COMPILATION_CACHE_DIR", products="*-cache", in_their_folder={_METADATA_IN_KEY: "1"}
)
#: Each function with its question, and the one index of its result that we leave as it was.
QUESTIONS = {
    **dict.fromkeys(("device_count", "local_device_count"), (DEVICE_COUNT, None)),
    **dict.fromkeys(("devices", "local_devices"), (DEVICE_COUNT, 0)),
}
_BRIDGE = "jax._src.xla_bridge"
_PLUGINS = ("jax_cuda", "jax_rocm", "jax_plugins.", "libtpu")
_devices: list[Any] = []
#: By the id of a program from our cache, its key and a call that loads it again.
_loaded: dict[int, tuple[str, Callable[[], Any]]] = {}
#: By default JAX stores only what took this many seconds to compile, and tests have little of it.
_USUAL_THRESHOLD = 1.0
#: In a module's text, a location that has a name, and the use of a location.
_NAMED = re.compile(r'(?m)^(#loc\d*) = loc\(("(?:[^"\\]|\\.)*")(?:\((#loc\d*)\))?\)$')
_USED = re.compile(r'(?<!= )loc\((?:(#loc\d*)|("(?:[^"\\]|\\.)*")(?!:))?')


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


def allocations() -> int | None:
    """How many arrays it has put on the device. None if it is not loaded, and -1 if unknown."""
    if not has_used(""):
        return 0 if _BRIDGE in sys.modules else None
    stats = (device.memory_stats() or {} for device in _default_devices())
    return max(sum(int(one.get("num_allocs", -1)) for one in stats), -1)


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


def patch_cache() -> None:
    """Our cache serves while JAX has no folder, so a test that gives it one gets that one."""
    try:
        _patch_key(sys.modules["jax._src.cache_key"])
        _patch_entries(sys.modules["jax._src.compilation_cache"], sys.modules["jax._src.compiler"])
    except (AttributeError, KeyError, TypeError):
        config = sys.modules["jax"].config
        if config.jax_compilation_cache_dir is None:
            config.update("jax_compilation_cache_dir", f"{store.settings().work}/own/{CACHE.name}")
            config.update("jax_persistent_cache_min_compile_time_secs", 0)
        raise


def _patch_key(module: Any) -> None:
    usual = store.expect(module._hash_computation, "hash_obj", "module")
    stripped = store.expect(module._canonicalize_ir, "m_original")
    config = sys.modules["jax"].config

    def _hash_computation(hash_obj: Any, module: Any, *more: Any, **named: Any) -> None:
        given = store.settings()
        is_set_by_us = CACHE.variable in given.theirs and _METADATA_IN_KEY not in given.theirs
        if config.jax_compilation_cache_include_metadata_in_key and not is_set_by_us:
            usual(hash_obj, module, *more, **named)
            return
        hash_obj.update(stripped(module, *more, **named))
        text = module.operation.get_asm(enable_debug_info=True, large_elements_limit=1)
        hash_obj.update("\n".join(_names_in(text)).encode(errors="replace"))
        # For these, the compiler itself calls the user's Python.
        if "@CustomSPMDPartitioning" in text or "@InspectSharding" in text:
            hash_obj.update(given.salt.encode())

    module._hash_computation = _hash_computation


def _names_in(text: str) -> Iterator[str]:
    """The name of each operation and argument, without the Python stack that lies within it."""
    named = {alias: (name, inner) for alias, name, inner in _NAMED.findall(text)}
    for alias, inline in _USED.findall(text):
        name, inner = named.get(alias, (inline, ""))
        # A name that ends with a colon is the primitive's, and the operation's comes next.
        yield name + named.get(inner, ("",))[0] if name.endswith(':"') else name


class _Entries:
    """Takes the place of JAX's folder."""

    def __init__(self, platform: str) -> None:
        self._host = store.processor() if platform == "cpu" else store.settings().devices

    def get(self, key: str) -> bytes | None:
        return store.load(CACHE.name, key, self._host).get("program")

    def put(self, key: str, value: bytes) -> None:
        store.save(CACHE.name, key, self._host, files={"program": value}, compress=False)


def _patch_entries(cache: Any, compiler: Any) -> None:
    config, world = sys.modules["jax"].config, sys.modules["jax._src.distributed"]
    usual_cache = store.expect(cache._get_cache, "backend")
    usual_get = store.expect(
        cache.get_executable_and_time, "cache_key", "compile_options", "backend"
    )
    usual_put = store.expect(cache.put_executable_and_time, "cache_key", "module_name")
    usual_write = store.expect(compiler._cache_write, "cache_key", "compile_time_secs")
    usual_log = store.expect(compiler.log_persistent_cache_hit, "module_name")
    usual_update, is_switched_off = config.update, False
    _patch_folder(sys.modules["jax._src.lru_cache"])

    def is_ours() -> bool:
        """Where several processes compile together, one that hits leaves the others waiting."""
        is_unset = config.jax_compilation_cache_dir is None and cache._cache is None
        is_on = config.jax_enable_compilation_cache and not is_switched_off
        return is_unset and is_on and (world.global_state.num_processes or 1) == 1

    def is_managed() -> bool:
        return is_ours() or _is_their_folder(getattr(cache._cache, "path", ""))

    def update(name: str, val: Any) -> None:
        """To set no folder where there is none can only mean that no cache is wanted."""
        nonlocal is_switched_off
        if name == "jax_compilation_cache_dir":
            is_switched_off |= val is None and config.jax_compilation_cache_dir is None
        usual_update(name, val)

    def get_executable_and_time(cache_key: str, options: Any, *more: Any, **named: Any) -> Any:
        # The key leaves these flags out, and a hit writes no dump.
        if (
            is_ours()
            and "xla_dump" in f"{os.environ.get('XLA_FLAGS')}{options.env_option_overrides}"
        ):
            return None, None
        try:
            found = usual_get(cache_key, options, *more, **named)
        except Exception:  # JAX would warn, and a warning can fail a test.
            if not is_managed():
                raise
            return None, None
        if found[0] is not None:
            store.note("hit", CACHE.name)
            if is_ours() and found[0].client.platform == "cpu":
                _loaded[id(found[0])] = (
                    cache_key,
                    partial(usual_get, cache_key, options, *more, **named),
                )
        return found

    def put_executable_and_time(*more: Any, **named: Any) -> None:
        with suppress(*[Exception] * is_managed()):
            usual_put(*more, **named)

    def _cache_write(cache_key: str, seconds: float, *more: Any, **named: Any) -> None:
        store.note("miss", CACHE.name, seconds)
        if is_managed() and config.jax_persistent_cache_min_compile_time_secs == _USUAL_THRESHOLD:
            seconds = max(seconds, _USUAL_THRESHOLD)
        usual_write(cache_key, seconds, *more, **named)

    is_ours()  # It reads the other private names.
    config.update = update
    when_loaded("jax.experimental.serialize_executable", _patch_pickling)
    cache._get_cache = lambda backend: (
        _Entries(backend.platform) if is_ours() else usual_cache(backend)
    )
    cache.get_executable_and_time = get_executable_and_time
    cache.put_executable_and_time = put_executable_and_time
    compiler._cache_write = _cache_write
    # Tests count the lines of `jax.log_compiles`.
    compiler.log_persistent_cache_hit = lambda *facts: None if is_ours() else usual_log(*facts)


def _patch_pickling(module: Any) -> None:
    """A program for the CPU that was loaded loses its kernels when it is serialised again."""
    cache, pickler = (
        sys.modules["jax._src.compilation_cache"],
        getattr(module, "_JaxPjrtPickler", None),
    )
    if not pickler:
        return
    usual = pickler.persistent_id

    def persistent_id(self: Any, obj: Any) -> Any:
        result = usual(self, obj)
        if result and result[0] == "exec" and id(obj) in _loaded:
            key, load = _loaded[id(obj)]
            stored, again = _Entries("cpu").get(key), load()[0]
            # Programs take no weak references, so the id may now be that of another.
            if stored and again and _text_of(again) == _text_of(obj):
                return "exec", cache.extract_executable_and_time(
                    cache.decompress_executable(stored)
                )[0]
        return result

    pickler.persistent_id = persistent_id


def _text_of(program: Any) -> list[str]:
    return [module.to_string() for module in program.hlo_modules()]


def _patch_folder(module: Any) -> None:
    """JAX writes in place and never replaces an entry, so one kill would spoil it for good."""
    usual, suffix = store.expect(module.LRUCache.put, "self", "key"), module._CACHE_SUFFIX

    def put(self: Any, key: str, value: bytes) -> None:
        if _is_their_folder(self.path) and not self.eviction_enabled:
            store.write_whole(f"{self.path}/{key}{suffix}", value)
        else:
            usual(self, key, value)

    module.LRUCache.put = put


def _is_their_folder(path: object) -> bool:
    """Whether it is the local folder that the user had set before the run."""
    theirs = store.settings().theirs.get(CACHE.variable, "")
    return bool(theirs) and "://" not in theirs and os.path.normpath(theirs) == str(path)
