"""Tells the toolkit of each library that this process begins to import, and of the conditions."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Collection
from typing import Any

from ci_toolkit.inside.frameworks import LOADING_LAZILY
from ci_toolkit.inside.imports import is_an_import, spec_after
from ci_toolkit.inside.preloading import hidden
from ci_toolkit.inside.probing import record


class Leader:
    """A finder that finds nothing. To wrap a loader would change where warnings seem to arise."""

    def __init__(self, tell: Callable[[dict[str, Any]], None], inherited: Collection[str]) -> None:
        self._tell = tell
        #: The variables that the parent has too, or that are each worker's own.
        self._env = {name: value for name, value in os.environ.items() if name not in inherited}
        #: The library that was last told of. What it imports in turn comes with it.
        self._outermost = ""
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        spec = getattr(sys.modules.get(self._outermost), "__spec__", None)
        if getattr(spec, "_initializing", False) or hidden.has(name) or not is_an_import():
            return
        # What a test imports may patch others, and a fresh worker must not have that.
        is_wanted = not hidden.tests_have_begun or (
            name.partition(".")[0] in LOADING_LAZILY and path
        )
        if not (is_wanted and os.getpid() == record.pid and (spec := spec_after(self, name, path))):
            return
        place = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
        if hidden.is_library(place) and not hidden.is_measured(place):
            self._outermost, changes = name, hidden.changes(self._env, dict(os.environ))
            # pytest rewrites the assertions of its plugins' packages.
            rewritten = {
                one for hook in sys.meta_path for one in getattr(hook, "_must_rewrite", ())
            }
            request = {"name": name, "env": changes, "rewritten": sorted(rewritten)}
            self._tell(
                request | {"path": list(map(str, sys.path)), "argv": list(map(str, sys.argv))}
            )
