"""Calls a function once a module has loaded.

`hook/sitecustomize.py` runs a copy of this file, so it imports nothing of ours.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any

_waiting: dict[str, list[Callable[[Any], None]]] = {}


def when_loaded(name: str, watch: Callable[[Any], None]) -> None:
    if name in sys.modules:
        watch(sys.modules[name])
        return
    _waiting.setdefault(name, []).append(watch)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        # The earlier finders have declined, or one of them is the copy that is asking this one.
        later = sys.meta_path[sys.meta_path.index(_Finder) + 1 :]
        specs = (one.find_spec(name, path, target) for one in later if hasattr(one, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's loader until the module has loaded."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for watch in _waiting.pop(module.__name__, ()):
            watch(module)
