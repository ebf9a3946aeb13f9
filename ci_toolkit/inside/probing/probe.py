"""Watches pytest, unittest, the frameworks and the modules that start processes."""

from __future__ import annotations

from ci_toolkit.inside import frameworks
from ci_toolkit.inside.imports import when_loaded
from ci_toolkit.inside.probing import children, sessions

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def _lazy_watcher(name: str) -> Callable[[Any], None]:
    """Our module for a test runner is imported only once the tests have imported that runner."""
    return lambda module: __import__(f"{__package__}.{name}", fromlist=["watch"]).watch(module)


def _framework_watcher(name: str) -> Callable[[Any], None]:
    return lambda module: __import__(f"{frameworks.__name__}.{name}", fromlist=["_"]).note_import()


_OF_SCRIPTS: dict[str, Callable[[Any], None]] = {
    "unittest": _lazy_watcher("probe_unittest"),
    "threading": sessions.watch_threads,
    "subprocess": children.watch_subprocess,
    "multiprocessing.process": children.watch_multiprocessing,
    "os": children.watch_os,
}
_OF_ALL: dict[str, Callable[[Any], None]] = {
    "pytest": _lazy_watcher("probe_pytest"),
    **{package: _framework_watcher(name) for package, name in frameworks.PACKAGES.items()},
}
_is_installed = False


def install(pytest_only: bool = False) -> None:
    """A fork of the warm parent has it already."""
    global _is_installed
    if not _is_installed:
        _is_installed = True
        for name, watch in {**({} if pytest_only else _OF_SCRIPTS), **_OF_ALL}.items():
            when_loaded(name, watch)
