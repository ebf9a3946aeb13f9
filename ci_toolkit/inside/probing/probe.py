"""Watches pytest, unittest and the modules that start processes or compile, once they load."""

from __future__ import annotations

import sys

from ci_toolkit.inside.probing import children, compile_caches, sessions

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any


def _watch_unittest(module: Any) -> None:
    from ci_toolkit.inside.probing.probe_unittest import watch

    watch(module)


def _watch_pytest(module: Any) -> None:
    from ci_toolkit.inside.probing.probe_pytest import watch

    watch(module)


_waiting: dict[str, Callable[[Any], None]] = {
    "unittest": _watch_unittest,
    "pytest": _watch_pytest,
    "threading": sessions.watch_threads,
    "subprocess": children.watch_subprocess,
    "multiprocessing.process": children.watch_multiprocessing,
    "os": children.watch_os,
}
_of_scripts = _waiting.keys() - {"pytest"}
_waiting.update(compile_caches.watched())


def install(pytest_only: bool = False) -> None:
    for name in list(_waiting):
        if pytest_only and name in _of_scripts:
            del _waiting[name]
        elif name in sys.modules:
            _waiting.pop(name)(sys.modules[name])
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        others = (f for f in sys.meta_path if f is not _Finder and hasattr(f, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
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
        if watch := _waiting.pop(module.__name__, None):
            watch(module)
