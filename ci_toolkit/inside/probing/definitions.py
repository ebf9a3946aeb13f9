"""Finds the tests that a script defines, by the rules that pytest would apply to it.

This decides only whether pytest is asked to run the file, and what a warning names.
"""

from __future__ import annotations

import _ast
import sys

from ci_toolkit.inside.probing import record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any

FUNCTIONS = (_ast.FunctionDef, _ast.AsyncFunctionDef)
_FUNCTION = type(lambda: None)


def tests_in(variables: Iterable[tuple[str, object]]) -> Iterator[tuple[str, Any]]:
    """The name and the code of each test: a function, or `Class::method`."""
    for name, value in variables:
        # Not isinstance, which would wake a lazy object up to ask for its class.
        if issubclass(type(value), type):
            yield from _methods(name, value)
        elif _named_as("functions", "test", name) and (code := _code_of(value)):
            yield name, code


def tests_among(statements: Iterable[Any]) -> Iterator[str]:
    """The same for statements that never ran, as far as their text tells."""
    for node in statements:
        if isinstance(node, FUNCTIONS) and _named_as("functions", "test", node.name):
            yield node.name
        elif isinstance(node, _ast.ClassDef):
            named = _named_as("classes", "Test", node.name)
            methods = list(tests_among(node.body)) if named or node.bases else []
            yield from (f"{node.name}::{method}" for method in methods)
            if named and node.bases and not methods:
                yield node.name


def _methods(name: str, kind: Any) -> Iterator[tuple[str, Any]]:
    unittest = sys.modules.get("unittest")
    case = unittest is not None and issubclass(kind, getattr(unittest, "TestCase", ()))
    plain = not case and _named_as("classes", "Test", name) and kind.__init__ is object.__init__
    abstract = bool(vars(kind).get("__abstractmethods__"))
    if not (case or plain) or abstract or not getattr(kind, "__test__", True):
        return
    members = {key: value for base in kind.__mro__[-2::-1] for key, value in vars(base).items()}
    for key, value in members.items():
        named = key.startswith("test") if case else _named_as("functions", "test", key)
        if named and (code := _code_of(value)):
            yield f"{name}::{key}", code
        elif plain and issubclass(type(value), type) and value is not kind:
            yield from _methods(f"{name}::{key}", value)


def _code_of(value: Any) -> Any:
    """The code under a test's decorators. None for what pytest would not collect."""
    code = None
    for _ in range(20):
        own = getattr(value, "__dict__", {}) if callable(value) else {}
        if "_pytestfixturefunction" in own or "_fixture_function_marker" in own:
            return None
        if not own.get("__test__", True):
            return None
        code = value.__code__ if type(value) is _FUNCTION else code
        if type(value).__name__ in ("partial", "partialmethod"):
            value = value.func
        elif type(value).__name__ in ("staticmethod", "classmethod", "method"):
            value = value.__func__
        elif "__wrapped__" in own:
            value = own["__wrapped__"]
        else:
            break
    return code


def _named_as(setting: str, default: str, name: str) -> bool:
    """Each of the repository's `python_functions` and `python_classes` is a prefix or a glob."""
    if setting not in record.settings:
        return name.startswith(default)
    from fnmatch import fnmatchcase

    return any(name.startswith(p) or fnmatchcase(name, p) for p in record.settings[setting])
