"""Imports a library in the parent, notes what it saw and changed, and undoes those changes."""

from __future__ import annotations

import logging
import os
import random
import signal
import sys
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder
from itertools import takewhile
from typing import Any

from ci_toolkit.inside.frameworks import torch
from ci_toolkit.inside.imports import is_an_import, when_loaded
from ci_toolkit.inside.preloading import hidden
from ci_toolkit.inside.probing.accelerator import open_nodes

_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_seedings: list[object] = []


class Barred(BaseException):
    """The import needs a module that forks must load for themselves."""


class Recorder:
    """As a finder, it notes each module that is looked for."""

    def __init__(self, barred: Collection[str], rewritten: Collection[str]) -> None:
        self._barred, self._rewritten = barred, tuple(f"{name}." for name in rewritten)
        #: Each with the variables that had been set by then.
        self.sought: dict[str, dict[bytes, bytes]] = {}
        self.is_barred = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if (name in self._barred or f"{name}.".startswith(self._rewritten)) and is_an_import():
            self.is_barred = True
            raise Barred(name)
        self.sought.setdefault(name, dict(os.environb._data))  # type: ignore[attr-defined]

    def record(self, name: str) -> hidden.Import:
        """The variables and the path are as the leader had them. It may raise anything."""
        before, env, path = set(sys.modules), dict(os.environ), list(sys.path)
        sys.meta_path.insert(0, self)
        try:
            with warnings.catch_warnings(record=True) as warned, _noting_reads() as read:
                warnings.simplefilter("always")
                filters = list(warnings.filters)
                __import__(name)  # `import_module` would get the warnings for its caller.
                # One that was appended could never come before pytest's.
                added = list(takewhile(lambda one: one not in filters[:1], warnings.filters))
        finally:
            sys.meta_path.remove(self)
        new = {key: one for key, one in list(sys.modules.items()) if key not in before}
        modules = {key: one for key, one in new.items() if not _is_standard(key)}
        now, suffixes = dict(os.environ), tuple(EXTENSION_SUFFIXES)
        return hidden.Import(
            name=name,
            modules=modules,
            missing=[
                one
                for one in list(self.sought)
                if "." not in one and one not in sys.modules and not PathFinder.find_spec(one)
            ],
            env=env,
            variables_read=read,
            is_native=any(file_of(one).endswith(suffixes) for one in modules.values()),
            variables_set=hidden.changes(env, now),
            paths_added=[(n, entry) for n, entry in enumerate(sys.path) if entry not in path],
            filters_added=added,
            warnings=warned,
        )


def file_of(module: Any) -> str:
    return str(getattr(module, "__dict__", {}).get("__file__") or "")


def shared_state() -> dict[str, object]:
    """What an import may change for the whole process, and a fork could not put off or repeat."""
    root, numpy = logging.getLogger(), sys.modules.get("numpy.random")
    return {
        "logging": (root.level, list(root.handlers)),
        "a signal's handler": [signal.getsignal(number) for number in signal.valid_signals()],
        "the folder": os.getcwd(),
        "the open files": {
            one for one in open_nodes(("/", "socket:", "pipe:")) if one[:5] != "/dev/"
        },
        "a standard stream": (sys.stdin, sys.stdout, sys.stderr),
        "the seed of `random`": len(_seedings),
        # Whoever gives numpy's own generator a seed drops the entropy that it was made with.
        "numpy's seed": bool(numpy and numpy.mtrand._rand._bit_generator._seed_seq is None),
        **({"torch's seed": seed} if (seed := torch.seed()) is not None else {}),
    }


@contextmanager
def watching_state() -> Iterator[list[str]]:
    """Gives the names of what has changed, once the block has ended."""
    before, changed, usual = shared_state(), list[str](), random.seed
    if "torch" not in sys.modules:
        when_loaded("torch", lambda module: before.update({**shared_state(), **before}))

    def seed(*given: Any, **named: Any) -> None:
        _seedings.append(given)
        usual(*given, **named)

    random.seed = seed
    yield changed
    random.seed = usual
    changed += (name for name, value in shared_state().items() if before.get(name, value) != value)


@contextmanager
def _noting_reads() -> Iterator[set[str]]:
    """A copy of all the variables, as for a child process, reads none in particular."""
    kind: Any = type(os.environ)
    usual_get, usual_iter = kind.__getitem__, kind.__iter__
    read, listed = set[str](), set[str]()

    def get(own: Any, name: Any) -> Any:
        if isinstance(name, (str, bytes)):
            text = os.fsdecode(name)
            listed.remove(text) if text in listed else read.add(text)
        return usual_get(own, name)

    def iterate(own: Any) -> Iterator[Any]:
        for name in usual_iter(own):
            listed.add(os.fsdecode(name))
            yield name

    kind.__getitem__, kind.__iter__ = get, iterate
    try:
        yield read
    finally:
        kind.__getitem__, kind.__iter__ = usual_get, usual_iter


def _is_standard(name: str) -> bool:
    file = file_of(sys.modules.get(top := name.partition(".")[0]))
    is_there = file.startswith(_STANDARD_LIBRARY) and not hidden.is_library(file)
    return is_there or top in (*sys.builtin_module_names, "ci_toolkit", "__mp_main__")
