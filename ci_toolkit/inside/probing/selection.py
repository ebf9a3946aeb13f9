"""A pytest plugin that narrows what is collected: to a lane's part, or to what the user named.

Only pytest knows which files it collects, and which words of a command are paths. So the choice is
made here, in its process.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pytest

from ci_toolkit.inside.probing.id_patterns import matcher
from ci_toolkit.inside.probing.part import PartFiles, absolute, lies_in
from ci_toolkit.inside.probing.settings import ProbeSettings


class Selection:
    def __init__(self, settings: ProbeSettings) -> None:
        self._settings = settings
        #: A Slurm task has a chunk of a part, and so two of these.
        self._parts = [PartFiles(setting) for setting in settings.part]
        self._folder = os.getcwd()
        #: Files that an argument names a test of. pytest must collect them to find that test.
        self._named: set[str] = set()
        #: The tests for lack of which pytest-dependency has skipped another.
        self._missed: set[str] = set()

    def owns(self, path: str) -> bool:
        return all(part.owns(path, self._folder) for part in self._parts)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: Any) -> None:
        """A call of `depends()` names its tests in no mark."""
        if self._parts and call.excinfo and call.excinfo.errisinstance(pytest.skip.Exception):
            modules = (entry.frame.f_globals.get("__name__") for entry in call.excinfo.traceback)
            if "pytest_dependency" in modules:
                self._missed.add(str(call.excinfo.value).partition(" depends on ")[2])

    def ties(self, items: Sequence[Any]) -> tuple[list[str], list[str]]:
        """For a part: the names that pytest-dependency has for its tests, and those it lacks."""
        if not self._parts or "pytest_dependency" not in sys.modules:
            return [], []
        marked = [(item, mark) for item in items for mark in item.iter_markers("dependency")]
        names = {str(mark.kwargs.get("name") or item.nodeid) for item, mark in marked}
        needed = {target for _, mark in marked for target in targets_of(mark)} | self._missed
        return sorted(names), sorted(needed - names - {item.nodeid for item in items})

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: Any) -> None:
        tests, given = self._settings.tests, self._settings.given
        rest = _without(config.args, tests)
        if any(word in given and lies_in(word, tests, self._folder) for word in rest):
            config.args = rest
        self._named = {
            absolute(word.partition("::")[0], self._folder) for word in config.args if "::" in word
        }

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(self, collector: Any) -> Any:
        """Another part's file is not even imported, nor is one whose import has crashed."""
        if not isinstance(collector, pytest.File) or isinstance(collector, pytest.Package):
            return None
        path = path_of(collector)
        crashes = path in self._settings.crashes
        if crashes or not (self.owns(path) or path in self._named):
            from _pytest.reports import CollectReport

            return CollectReport(collector.nodeid, "passed", None, [])
        return None

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        if started := self._settings.started:
            names = (item.nodeid.partition("::")[2].partition("[")[0] for item in items)
            items[:] = [item for item, name in zip(items, names) if name not in started]
        if only := self._settings.only:
            matches = matcher(only, False)
            items[:] = [item for item in items if matches(item.nodeid.partition("::")[2])]
        if self._parts and self._named:
            items[:] = [item for item in items if self.owns(path_of(item))]


def path_of(node: Any) -> str:
    return str(getattr(node, "path", None) or node.fspath)


def targets_of(mark: Any) -> Iterator[str]:
    """The tests that a mark names, where they may be in another file."""
    is_wide = mark.kwargs.get("scope") in ("session", "package")
    for key in ("before", "after", *(["depends"] if is_wide else [])):
        value = mark.kwargs.get(key) or ()
        yield from map(str, [value] if isinstance(value, str) else value)


def _without(words: Sequence[str], removed: Iterable[str]) -> list[str]:
    """One copy of each is removed, since the user may have named the same path again."""
    rest = list(words)
    for word in removed:
        if word in rest:
            rest.remove(word)
    return rest
