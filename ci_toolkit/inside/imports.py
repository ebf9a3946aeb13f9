"""Calls a function once a module has loaded.

`hook/sitecustomize.py` runs a copy of this file, so it imports nothing of ours.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container
    from importlib.machinery import ModuleSpec
    from typing import Any

_waiting: dict[str, list[Callable[[Any], None]]] = {}


def when_loaded(name: str, watch: Callable[[Any], None]) -> None:
    if name in sys.modules:
        watch(sys.modules[name])
        return
    _waiting.setdefault(name, []).append(watch)
    if Finder not in sys.meta_path:
        sys.meta_path.insert(0, Finder)


def announce(names: Container[str]) -> None:
    """These modules have appeared without passing a finder."""
    for name in [name for name in _waiting if name in names]:
        for watch in _waiting.pop(name, ()):
            watch(sys.modules[name])


def spec_after(finder: object, name: str, path: Any) -> ModuleSpec | None:
    """The earlier finders have declined, or one of them is asking this one."""
    later = sys.meta_path[sys.meta_path.index(finder) + 1 :]  # type: ignore[arg-type]
    specs = (one.find_spec(name, path, None) for one in later if hasattr(one, "find_spec"))
    return next(filter(None, specs), None)


def is_an_import() -> bool:
    """For a finder. Code may also just ask whether a module is installed."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_code.co_name in ("find_spec", "<genexpr>", "spec_after", "_find_spec"):
        frame = frame.f_back
    return bool(frame) and frame.f_code.co_name == "_find_and_load_unlocked"


class Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = spec_after(Finder, name, path) if name in _waiting else None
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
