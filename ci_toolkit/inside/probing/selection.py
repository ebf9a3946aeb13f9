"""A pytest plugin that narrows what is collected: to a lane's part, or to what the user named.

Only pytest knows which files it collects, and which words of a command are paths. So the choice is
made here, in its process.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pytest

from ci_toolkit.inside.probing.part import FileShare, absolute, lies_in


class Selection:
    def __init__(self, settings: Mapping[str, Sequence[str]]) -> None:
        self._settings = settings
        self._part = FileShare(settings["part"][0]) if "part" in settings else None
        self._folder = os.getcwd()
        #: Files that an argument names a test of. pytest must collect them to find that test.
        self._named: set[str] = set()

    def owns(self, path: str) -> bool:
        if not self._part:
            return True
        return self._part.owns(path, self._folder)

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: Any) -> None:
        tests, given = (self._settings.get(name, ()) for name in ("tests", "given"))
        rest = _without(config.args, tests)
        if any(word in given and lies_in(word, tests, self._folder) for word in rest):
            config.args = rest
        self._named = {
            absolute(word.partition("::")[0], self._folder) for word in config.args if "::" in word
        }

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(self, collector: Any) -> Any:
        """Another part's file is not even imported."""
        is_file = isinstance(collector, pytest.File) and not isinstance(collector, pytest.Package)
        if is_file and not self.owns(path := path_of(collector)) and path not in self._named:
            from _pytest.reports import CollectReport

            return CollectReport(collector.nodeid, "passed", None, [])
        return None

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        if started := self._settings.get("started"):
            names = (item.nodeid.partition("::")[2].partition("[")[0] for item in items)
            items[:] = [item for item, name in zip(items, names) if name not in started]
        if self._part and self._named:
            items[:] = [item for item in items if self.owns(path_of(item))]


def path_of(node: Any) -> str:
    return str(getattr(node, "path", None) or node.fspath)


def _without(words: Sequence[str], removed: Iterable[str]) -> list[str]:
    """One copy of each is removed, since the user may have named the same path again."""
    rest = list(words)
    for word in removed:
        if word in rest:
            rest.remove(word)
    return rest
