"""Finds the tests that a script defines, by the rules that pytest would apply to it.

This decides whether pytest is asked to run the file, and which tests are named as not run.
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
_MAY_BE_A_FUNCTION = (_ast.Call, _ast.Lambda, _ast.Name, _ast.Attribute)
_FUNCTION = type(lambda: None)


def tests_in(variables: Iterable[tuple[str, object]]) -> Iterator[tuple[str, Any]]:
    """The name and the code of each test: a function, or `Class::method`."""
    for name, value in variables:
        # Not isinstance, which would wake a lazy object up to ask for its class.
        if issubclass(type(value), type):
            yield from _methods(name, value)
        elif _is_test_name(name) and (code := _code_of(value)):
            yield name, code


def tests_among(statements: Iterable[Any], variables: dict[str, Any]) -> Iterator[str]:
    """The same for statements that never ran, as far as their text and what has loaded tell."""
    for node in statements:
        if isinstance(node, FUNCTIONS) and _is_test_name(node.name):
            yield node.name
        elif isinstance(node, _ast.ClassDef):
            yield from _tests_of_class(node, variables)
        elif isinstance(node, _ast.Assign) and isinstance(node.value, _MAY_BE_A_FUNCTION):
            for target in node.targets:
                if _is_test_name(_dotted(target)[-1]):
                    yield "::".join(_dotted(target))
        elif isinstance(node, _ast.ImportFrom):
            known = getattr(sys.modules.get(node.module or ""), "__dict__", {})
            imported = ((alias.asname or alias.name, known.get(alias.name)) for alias in node.names)
            yield from (name for name, _ in tests_in(imported))
        elif isinstance(node, (_ast.If, _ast.Try, _ast.With)):
            yield from tests_among([*node.body, *getattr(node, "orelse", ())], variables)


def tests_below(line: int, statements: list[Any], variables: dict[str, Any]) -> Iterator[str]:
    """The tests that a `def` or a `class` after that line defines, where there is no doubt."""
    nodes = [node for node in _definitions_among(statements) if node.lineno > line]
    classes = [node for node in nodes if isinstance(node, _ast.ClassDef)]
    bases = {_dotted(base)[0] for node in classes for base in node.bases}
    cases: set[str] = set()
    methods: dict[str, list[str]] = {}
    for node in nodes:
        if isinstance(node, _ast.ClassDef):
            names = [_dotted(base)[-1] for base in node.bases]
            own = (name.partition("::")[2] for name in _tests_of_class(node, variables))
            inherited = (method for name in names for method in methods.get(name, ()))
            methods[node.name] = [*own, *tests_among(node.body, variables), *inherited]
            # An import below that line has not run, so only its name tells what a base is.
            is_a_case = any(name in cases or name.endswith("TestCase") for name in names)
            if is_a_case or any(_is_a_case(_value_of(base, variables)) for base in node.bases):
                cases.add(node.name)
            elif node.name in bases or not _is_class_name(node.name):
                continue
            if not any(_dotted(getattr(s, "targets", [s])[0]) == ["__test__"] for s in node.body):
                yield from (f"{node.name}::{m}" for m in dict.fromkeys(methods[node.name]) if m)
        elif not any("fixture" in _dotted(getattr(d, "func", d))[-1] for d in node.decorator_list):
            yield from tests_among([node], variables)


def _definitions_among(statements: Iterable[Any]) -> Iterator[Any]:
    for node in statements:
        if isinstance(node, (*FUNCTIONS, _ast.ClassDef)):
            yield node
        elif isinstance(node, (_ast.If, _ast.Try, _ast.With)):
            # What is under the `else` of a __main__ block is not meant to run with it.
            yield from _definitions_among(node.body)


def _value_of(node: Any, variables: dict[str, Any]) -> Any:
    first, *rest = _dotted(node)
    value = variables.get(first)
    for name in rest:
        value = getattr(value, "__dict__", {}).get(name)
    return value


def _is_a_case(kind: Any) -> bool:
    base = getattr(sys.modules.get("unittest"), "TestCase", ())
    return issubclass(type(kind), type) and issubclass(kind, base)


def _tests_of_class(node: Any, variables: dict[str, Any]) -> Iterator[str]:
    named = _is_class_name(node.name)
    methods = list(tests_among(node.body, variables)) if named or node.bases else []
    for base in (_value_of(one, variables) for one in node.bases):
        if issubclass(type(base), type):
            methods += (name for name in dir(base) if name.startswith(("test", "runTest")))
    methods += (n.name for n in node.body if node.bases and getattr(n, "name", "") == "runTest")
    yield from (f"{node.name}::{method}" for method in dict.fromkeys(methods))
    if named and node.bases and not methods:
        yield node.name


def _dotted(node: Any) -> list[str]:
    if isinstance(node, _ast.Attribute):
        return [*_dotted(node.value), node.attr]
    return [getattr(node, "id", "")]


def _methods(name: str, kind: Any) -> Iterator[tuple[str, Any]]:
    case = _is_a_case(kind)
    plain = not case and _is_class_name(name) and kind.__init__ is object.__init__
    abstract = bool(vars(kind).get("__abstractmethods__"))
    if not (case or plain) or abstract or not getattr(kind, "__test__", True):
        return
    members = {key: value for base in kind.__mro__[-2::-1] for key, value in vars(base).items()}
    # unittest falls back on runTest in a class that has no other test.
    prefix = "test" if any(key.startswith("test") for key in members) else "runTest"
    for key, value in members.items():
        named = key.startswith(prefix) if case else _is_test_name(key)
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


def _is_test_name(name: str) -> bool:
    return _matches(name, record.settings.functions or ("test",))


def _is_class_name(name: str) -> bool:
    return _matches(name, record.settings.classes or ("Test",))


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    """Each of the repository's `python_functions` and `python_classes` is a prefix or a glob."""
    if all(map(str.isidentifier, patterns)):
        return name.startswith(patterns)
    from fnmatch import fnmatchcase

    return any(name.startswith(p) or fnmatchcase(name, p) for p in patterns)
