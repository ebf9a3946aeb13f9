"""Watches pytest, unittest, the frameworks and the modules that start processes or compile."""

from __future__ import annotations

import os
import sys

from ci_toolkit.inside import frameworks
from ci_toolkit.inside.probing import children, sessions

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any


def _lazy_watcher(name: str) -> Callable[[Any], None]:
    """Our module for a test runner is imported only once the tests have imported that runner."""
    return lambda module: __import__(f"{__package__}.{name}", fromlist=["watch"]).watch(module)


def _framework_watcher(package: str, name: str) -> Callable[[Any], None]:
    patches_caches = package == name and frameworks.CACHE_VARIABLE in os.environ

    def watch(module: Any) -> None:
        framework = __import__(f"{frameworks.__name__}.{name}", fromlist=["note_import"])
        framework.note_import()
        for inner, patch in framework.CACHE_PATCHES.items() if patches_caches else ():
            when_loaded(inner, patch)

    return watch


_OF_SCRIPTS: dict[str, Callable[[Any], None]] = {
    "unittest": _lazy_watcher("probe_unittest"),
    "threading": sessions.watch_threads,
    "subprocess": children.watch_subprocess,
    "multiprocessing.process": children.watch_multiprocessing,
    "os": children.watch_os,
}
_OF_ALL: dict[str, Callable[[Any], None]] = {
    "pytest": _lazy_watcher("probe_pytest"),
    **{package: _framework_watcher(package, name) for package, name in frameworks.PACKAGES.items()},
}
#: What to call when each module has loaded.
_waiting: dict[str, list[Callable[[Any], None]]] = {}


def install(pytest_only: bool = False) -> None:
    """A fork of the warm parent has it already."""
    if _Finder not in sys.meta_path:
        for name, watch in {**({} if pytest_only else _OF_SCRIPTS), **_OF_ALL}.items():
            when_loaded(name, watch)
        sys.meta_path.insert(0, _Finder)


def when_loaded(name: str, watch: Callable[[Any], None]) -> None:
    if name in sys.modules:
        watch(sys.modules[name])
    else:
        _waiting.setdefault(name, []).append(watch)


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
        for watch in _waiting.pop(module.__name__, ()):
            watch(module)
