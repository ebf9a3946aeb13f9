"""Makes JAX and Inductor write whole entries into our cache, since both write them in place.

Otherwise a worker could read half of what its neighbour is writing, or of what a killed one wrote.
A release that lacks these private names is left as it is.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

#: The folder of our caches. A test may use a cache of its own elsewhere, which is left alone.
VARIABLE = "CI_TOOLKIT_CACHE_IN_USE"
_folder = os.environ.get(VARIABLE)


def _is_ours(path: object) -> bool:
    return str(path).startswith(f"{_folder}/")


def _draft_of(path: object) -> str:
    return f"{path}.{os.urandom(6).hex()}.tmp"


def _mend_jax_files(module: Any) -> None:
    if not (hasattr(module, "LRUCache") and hasattr(module, "_CACHE_SUFFIX")):
        return
    usual = module.LRUCache.put

    def put(self: Any, key: str, *value: Any, **named: Any) -> None:
        if getattr(self, "eviction_enabled", True) or named or not _is_ours(self.path):
            return usual(self, key, *value, **named)  # type: ignore[no-any-return]
        path = f"{self.path}/{key}{module._CACHE_SUFFIX}"
        try:
            with open(draft := _draft_of(path), "wb") as file:
                file.write(*value)
            os.replace(draft, path)
        except OSError:  # JAX would warn, and a warning can fail a test.
            pass
        return None

    module.LRUCache.put = put


def _mend_jax_reading(module: Any) -> None:
    if not (usual := getattr(module, "get_executable_and_time", None)):
        return

    def get_executable_and_time(*arguments: Any, **named: Any) -> Any:
        try:
            return usual(*arguments, **named)
        except Exception:
            if not _is_ours(getattr(getattr(module, "_cache", None), "path", "")):
                raise
            return None, None  # It is compiled again, and that replaces the entry.

    module.get_executable_and_time = get_executable_and_time


def _mend_inductor_builds(module: Any) -> None:
    if not (usual := getattr(getattr(module, "CppBuilder", None), "build", None)):
        return

    def build(self: Any, *arguments: Any, **named: Any) -> Any:
        if not _is_ours(target := getattr(self, "_target_file", "")):
            return usual(self, *arguments, **named)
        draft = _draft_of(target)
        command = self.get_command_line()
        if f"-o {target} " not in f"{command} ":
            return usual(self, *arguments, **named)
        self.get_command_line = lambda: command.replace(f"-o {target}", f"-o {draft}")
        try:
            result = usual(self, *arguments, **named)
        finally:
            del self.get_command_line
        os.replace(draft, target)
        return result

    module.CppBuilder.build = build


def _move_inductor_headers(module: Any) -> None:
    """They would stay in the temp folder, which a container or a new runner does not keep."""
    folder = os.environ.get("TORCHINDUCTOR_CACHE_DIR", "")
    if _is_ours(folder) and hasattr(module, "_HEADER_DIR"):
        module._HEADER_DIR = f"{folder}/precompiled_headers"
        module._HEADER_LOCK_DIR = f"{module._HEADER_DIR}/locks"


def watched() -> dict[str, Callable[[Any], None]]:
    """What to do to each module once it has loaded."""
    mends: dict[str, Callable[[Any], None]] = {
        "jax._src.lru_cache": _mend_jax_files,
        "jax._src.compilation_cache": _mend_jax_reading,
        "torch._inductor.cpp_builder": _mend_inductor_builds,
        "torch._inductor.codecache": _move_inductor_headers,
    }
    return mends if _folder else {}
