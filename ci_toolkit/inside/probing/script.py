"""Runs a file as `python FILE` would, and then finds out which of its tests nothing has run."""

from __future__ import annotations

import _ast
import gc
import sys
from _frozen_importlib_external import SourceFileLoader
from itertools import groupby, islice

from ci_toolkit.inside.probing import calls, children, definitions, record, sessions

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import CodeType
    from typing import Any

_DEFINES, _RUNS, _MAIN_BLOCK = range(3)
_IMPORTS = (_ast.Import, _ast.ImportFrom)
_DEFINITIONS = (*_IMPORTS, *definitions.FUNCTIONS, _ast.ClassDef)
#: The compiler flags that `from __future__ import …` sets.
_FUTURE = 0x1FE0000
#: It is not round, so that it is unlikely to equal a module's own setting.
_THRESHOLD_FOR_IMPORTS = 99_991
_STARTS_NO_TEST = 'it starts none of its tests, and `launch = "script"` keeps pytest from doing so'


class Script:
    def __init__(self, file: str) -> None:
        self._file = calls.file = file
        self._statements: list[Any] = []
        self._pieces: list[tuple[int, CodeType]] = []
        self._own_functions: set[str] = set()
        self._variables_seen = 0
        #: How many children there were when the __main__ block began. None until it has.
        self._children_before_block: int | None = None
        #: The top-level line at which the file left, and whether the exit was called right there.
        self._left_at: tuple[int, bool] | None = None

    @property
    def _namespace(self) -> dict[str, Any]:
        """The file's globals. Storing them would keep its objects alive at exit."""
        return vars(sys.modules["__main__"])

    @property
    def has_main_block(self) -> bool:
        return any(role == _MAIN_BLOCK for role, _ in self._pieces)

    def run(self) -> None:
        """The file runs in pieces, so that its imports and definitions are not watched."""
        self._compile()
        namespace = self._namespace
        for name in [name for name in namespace if not name.startswith("__")]:
            del namespace[name]
        loader = SourceFileLoader("__main__", self._file)
        namespace.update(__file__=self._file, __doc__=None, __loader__=loader)
        for role, code in self._pieces:
            if role == _DEFINES:
                calls.stop()
                _define(code, namespace)
            else:
                self._watch(role)
                exec(code, namespace)

    def is_for_pytest(self) -> bool:
        """Whether it has tests, none of which has begun, and no block that would start them."""
        untouched = not (self.has_main_block or sessions.began or calls.started or _is_forced())
        return untouched and any(definitions.tests_among(self._statements, self._namespace))

    def note_exit(self, places: list[tuple[CodeType, int]]) -> None:
        """`places` are the calls that led to an exit, outermost first."""
        for depth, (code, line) in enumerate(places):
            if any(code is piece for _, piece in self._pieces):
                self._left_at = (line, depth == len(places) - 1)

    def conclude(self) -> bool:
        """Record what was left out, after an end with status 0. True if pytest should run it."""
        calls.stop()
        if children.has_the_file or sessions.selected:
            return False
        defined = [name for name, _ in definitions.tests_in(list(self._namespace.items()))]
        defined += definitions.tests_among(self._statements_not_reached(), self._namespace)
        line, statements = sessions.unittest_main_line, self._statements
        too_late = list(definitions.tests_below(line, statements, self._namespace)) if line else []
        defined += too_late
        # If unittest.main() has left, a test of the same name that has run is another one.
        unreached = too_late if self._left_at and self._left_at[0] == line else []
        unrun = [n for n in dict.fromkeys(defined) if n in unreached or not self._has_run(n)]
        if not sessions.began:
            if unrun and not self.has_main_block and not self._left_at:
                if not _is_forced():
                    return True
                if not calls.started and not calls.blind:
                    record.write("verdict", "empty", "no_tests", _STARTS_NO_TEST)
            if not calls.started and not calls.blind and self._explain_no_test(bool(defined)):
                return False
        if unrun and not calls.blind and (worth_naming := self._without_helpers(unrun)):
            record.write("unrun", [f"{self._file}::{name}" for name in worth_naming])
            if sure := [name for name in worth_naming if name in too_late]:
                record.write("cannot-run", [f"{self._file}::{name}" for name in sure])
        return False

    def _compile(self) -> None:
        with open(self._file, "rb") as source:
            tree: Any = compile(source.read(), self._file, "exec", _ast.PyCF_ONLY_AST, True)
        self._statements, flags = tree.body, 0
        self._own_functions = {n.name for n in tree.body if isinstance(n, definitions.FUNCTIONS)}
        for role, statements in groupby(self._with_roles(), key=lambda pair: pair[0]):
            tree.body = [node for _, node in statements]
            self._pieces.append((role, compile(tree, self._file, "exec", flags, True)))
            flags |= self._pieces[-1][1].co_flags & _FUTURE

    def _with_roles(self) -> Iterator[tuple[int, Any]]:
        role = _DEFINES
        for node in self._statements:
            # A string must not come first in a piece, where it would become the docstring.
            if not (isinstance(node, _ast.Expr) and isinstance(node.value, _ast.Constant)):
                role = _role_of(node)
            yield role, node

    def _watch(self, role: int) -> None:
        new = list(islice(self._namespace.items(), self._variables_seen, None))
        self._variables_seen = len(self._namespace)
        for name, code in definitions.tests_in(new):
            # By its name, a function is found even under a decorator that hides it.
            calls.awaited.setdefault(name if name in self._own_functions else code, []).append(name)
        if role == _MAIN_BLOCK and self._children_before_block is None:
            self._children_before_block = children.count
        calls.watch(main_block=role == _MAIN_BLOCK)

    def _statements_not_reached(self) -> list[Any]:
        return [
            node for node in self._statements if self._left_at and node.lineno > self._left_at[0]
        ]

    def _has_run(self, name: str) -> bool:
        owners = (f"{self._file}::{name}", f"{self._file}::{name.partition('::')[0]}", self._file)
        return name in calls.started or not sessions.covered.isdisjoint(owners)

    def _explain_no_test(self, has_tests: bool) -> bool:
        """No session began and no test was called. True if the file did nothing in their place."""
        in_block = self._children_before_block is not None
        if in_block and children.count != self._children_before_block:
            return False
        # A script that has no tests may do its checks in any way.
        busy = calls.called_own or (not has_tests and (calls.called_other or self._block_checks()))
        if self._left_at:
            line, called_there = self._left_at
            before_block = self.has_main_block and not in_block
            at_its_end = called_there and busy and line >= _last_of(self._statements).lineno
            if before_block or (not at_its_end if has_tests else in_block and not busy):
                reason = f"it left with status 0 on line {line}, before it reached its tests"
                record.write("module-skipped", reason)
                return True
        elif in_block and not busy:
            record.write("idle-main")
            return True
        return False

    def _block_checks(self) -> bool:
        blocks = [node for node in self._statements if _role_of(node) == _MAIN_BLOCK]
        return any(isinstance(node, (_ast.Assert, _ast.Raise)) for node in _walk(blocks))

    def _without_helpers(self, unrun: list[str]) -> list[str]:
        """Drops mixins, whose tests run in their subclasses, and functions that other tests call.

        Calls inside a test session are not watched, so the source shows which those are.
        """
        classes = [v for v in list(self._namespace.values()) if issubclass(type(v), type)]
        helpers = {base.__name__ for kind in classes for base in kind.__mro__[1:]}
        if sessions.began:
            holders = [node for node in self._statements if isinstance(node, _DEFINITIONS)]
            names = {node.id for node in _walk(holders) if isinstance(node, _ast.Name)}
            helpers |= names & {name for name in unrun if "::" not in name}
        return [name for name in unrun if name.partition("::")[0] not in helpers]


def _define(code: CodeType, namespace: dict[str, Any]) -> None:
    """Imports make many objects and little garbage, so the collector runs less often meanwhile."""
    usual = gc.get_threshold()[0]
    if usual:
        gc.set_threshold(_THRESHOLD_FOR_IMPORTS)
    try:
        exec(code, namespace)
    finally:
        if gc.get_threshold()[0] == _THRESHOLD_FOR_IMPORTS:  # Otherwise a module has set its own.
            if gc.get_count()[0] > usual and not gc.get_freeze_count():
                # This moves them to the oldest generation, where two collections would put them.
                gc.freeze()
                gc.unfreeze()
            gc.set_threshold(usual)


def _is_forced() -> bool:
    """The suite says `launch = "script"`."""
    return record.settings.forced


def _role_of(node: Any) -> int:
    if isinstance(node, _ast.If) and any(map(_asks_for_main, _walk([node.test]))):
        return _MAIN_BLOCK
    guarded_import = isinstance(node, _ast.Try) and all(isinstance(n, _IMPORTS) for n in node.body)
    return _DEFINES if isinstance(node, _DEFINITIONS) or guarded_import else _RUNS


def _asks_for_main(node: Any) -> bool:
    if not isinstance(node, _ast.Compare) or not isinstance(node.ops[0], (_ast.Eq, _ast.In)):
        return False
    sides = [node.left, *getattr(node.comparators[0], "elts", node.comparators)]
    words = [getattr(side, "id", None) or getattr(side, "value", None) for side in sides]
    return "__name__" in words and "__main__" in words


def _last_of(statements: list[Any]) -> Any:
    last = statements[-1]
    return last.body[-1] if _role_of(last) == _MAIN_BLOCK else last


def _walk(nodes: list[Any]) -> Iterator[Any]:
    """As `ast.walk`, whose module takes longer to import than a small file takes to run."""
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        yield node
        for field in node._fields:
            value = getattr(node, field, None)
            inner = value if isinstance(value, list) else [value]
            waiting += [part for part in inner if isinstance(part, _ast.AST)]
