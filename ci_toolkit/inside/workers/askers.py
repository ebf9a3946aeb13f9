"""A worker's plugin that knows which tests depend on the number of devices or the free memory.

Such a test belongs to a worker that has what plain pytest would have. A question is heard when it
is asked. So that few tests run twice, it is also foreseen from the names in a test's code.
"""

from __future__ import annotations

import inspect
import os
import re
import sys
from collections.abc import Collection, Generator, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import takewhile
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import pytest

from ci_toolkit.inside.frameworks import DEVICE_COUNT
from ci_toolkit.inside.probing import questions
from ci_toolkit.inside.probing.selection import path_of
from ci_toolkit.inside.workers import marks

#: What these hooks of a conftest learn, they may keep for any test, as its top level may.
_STARTING_HOOKS = ("pytest_addoption", "pytest_configure", "pytest_sessionstart")
_RUNNERS = ("_pytest", "pluggy", "unittest", "ci_toolkit")
#: `torch.cuda.memory.mem_get_info` has this many steps after its first name.
_DEEPEST_NAME = 3


class _Kept(NamedTuple):
    """A module has asked during its import, and keeps the answer under this name."""

    file: str
    name: str
    kind: str


class Askers:
    def __init__(self, kinds: Collection[str]) -> None:
        #: The questions of the running test.
        self._heard: set[str] = set()
        self._is_in_a_test = False
        self._wide_fixtures: list[Any] = []
        #: The questions by who has asked them: a file's top level, a wide fixture or a function.
        self._asked: dict[Any, set[str]] = {}
        self._foreseen: dict[CodeType, set[str]] = {}
        self._kept: set[_Kept] = set()
        self._of_files: dict[str, set[str]] = {}
        self._item: Any = None
        self._stays = False
        questions.listen(kinds, self._hear)

    def begin_test(self, item: Any, stays: bool) -> str:
        """The question that it will ask, if that is known. With `stays`, it runs here anyway."""
        self._item, self._stays = item, stays
        self._heard = set() if stays else self._expected_of(item)
        return self.end_test()

    def end_test(self) -> str:
        """The question that it has asked. A worker with all the devices has all the memory too."""
        if self._stays or not self._heard:
            return ""
        heard = self._heard - {DEVICE_COUNT} if marks.has_chosen(self._item) else self._heard
        return min(heard, key=lambda kind: kind != DEVICE_COUNT, default="")

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_setup(self) -> Generator[None, Any, None]:
        self._is_in_a_test = True
        yield

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self) -> Generator[None, Any, None]:
        self._is_in_a_test = False  # A clean-up for each device cannot change what was tested.
        yield

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self) -> None:
        if self.end_test():
            pytest.skip("a fixture has asked about the devices, so it runs in another worker")

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, Any, None]:
        before = self._wide_fixtures
        self._wide_fixtures = before if fixturedef.scope == "function" else [*before, fixturedef]
        yield
        self._wide_fixtures = before

    def _hear(self, kind: str, frame: FrameType) -> None:
        askers: list[Any] = []
        if importing := questions.importing_frame(frame):
            # A library's file is no test file and no conftest, so no test is under it.
            called = takewhile(lambda one: one is not importing, _callers(frame))
            askers = [_file_of(importing), *(one.f_code for one in called)]
            if name := questions.name_assigned(importing):
                self._kept.add(_Kept(_file_of(importing), name, kind))
                self._of_files.clear()
        elif self._is_in_a_test:
            self._heard.add(kind)
            # A function may keep the answer, and then its next caller would not be heard.
            askers = [*self._wide_fixtures, *(one.f_code for one in _callers(frame))]
        else:
            for hook in _callers(frame):
                if hook.f_code.co_name in _STARTING_HOOKS:
                    askers.append(_file_of(hook))
                elif hook.f_code.co_name == "pytest_generate_tests":
                    test = _function_in(getattr(hook.f_locals.get("metafunc"), "function", None))
                    askers += [test.__code__] if test else []
        for asker in askers:
            if kind not in self._asked.setdefault(asker, set()):
                self._asked[asker].add(kind)
                self._foreseen.clear()
                self._of_files.clear()

    def _expected_of(self, item: Any) -> set[str]:
        found: set[str] = set()
        with suppress(Exception):  # Whatever is not foreseen is still heard.
            owner = getattr(item, "cls", None)
            for entry in (getattr(item, "function", None), getattr(owner, "setUp", None)):
                found |= self._foresee(entry, owner)
        if self._asked:
            fixtures = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {}).values()
            found = found.union(*(self._asked.get(one, ()) for own in fixtures for one in own))
            found = found.union(*map(self._of_file, _files_above(path_of(item))))
        return found

    def _of_file(self, path: str) -> set[str]:
        """The questions of its top level, and those whose answer it takes from a test helper."""
        if path not in self._of_files:
            found = self._of_files[path] = set(self._asked.get(path, ()))
            helpers = [kept for kept in self._kept if _is_a_helper(kept.file, path)]
            if helpers and os.path.isfile(path):
                with open(path, "rb") as source:
                    words = set(re.findall(rb"\w+", source.read()))
                found.update(kept.kind for kept in helpers if kept.name.encode() in words)
        return self._of_files[path]

    def _foresee(self, entry: Any, owner: Any) -> set[str]:
        """The questions of a function, and of those in its own file that it names."""
        if not (function := _function_in(entry)):
            return set()
        if (code := function.__code__) not in self._foreseen:
            found = self._foreseen[code] = set(self._asked.get(code, ()))
            for inner in _with_inner_code(code):
                for name, value in _named(inner.co_names, function.__globals__, owner):
                    found.update(filter(None, [questions.asked_by(inner, name, value)]))
                    if (other := _function_in(value)) and other.__globals__ is function.__globals__:
                        found |= self._foresee(other, owner)
                    elif other:
                        found |= self._asked.get(other.__code__, set())
        return self._foreseen[code]


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    """The frames below the test runner's."""
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] not in _RUNNERS:
        yield frame
        frame = frame.f_back


def _is_a_helper(module: str, user: str) -> bool:
    """Whether a module is no library, since it lies beside `user` or in a folder of tests."""
    folder = os.path.dirname(module)
    below = os.path.relpath(folder, os.path.dirname(user)).split("/")
    shared = os.path.basename(os.path.commonpath([module, user]))
    is_among_tests = any(name.startswith("test") for name in (shared, *below))
    return "-packages/" not in module and (below == ["."] or is_among_tests)


def _file_of(frame: FrameType) -> str:
    """Bytecode that pytest cached in another folder has that folder's path."""
    return os.path.realpath(frame.f_globals.get("__file__") or frame.f_code.co_filename)


@cache
def _files_above(path: str) -> list[str]:
    """A test's file, and each place where a conftest of it could be."""
    files = [path]
    while path != (path := os.path.dirname(path)):
        files.append(os.path.join(path, "conftest.py"))
    return list(map(os.path.realpath, files))


def _function_in(value: Any) -> FunctionType | None:
    """The function under any decorators. No other object is touched, since it may be a lazy one."""
    if type(value).__name__ in ("method", "staticmethod", "classmethod"):
        value = value.__func__
    if type(value) is FunctionType or type(value).__name__ == "_lru_cache_wrapper":
        value = inspect.unwrap(value)
    return value if type(value) is FunctionType else None


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _with_inner_code(constant)


def _named(
    names: Iterable[str], variables: dict[str, Any], owner: Any
) -> Iterator[tuple[str, Any]]:
    """What the names may stand for: globals, modules, their members, and methods of `owner`."""
    scopes = [variables, sys.modules, *map(vars, getattr(owner, "__mro__", ()))]
    for _ in range(_DEEPEST_NAME + 1):
        found = [(name, scope[name]) for scope in scopes for name in names if name in scope]
        yield from found
        modules = {id(value): value for _, value in found if issubclass(type(value), ModuleType)}
        scopes = [object.__getattribute__(module, "__dict__") for module in modules.values()]
