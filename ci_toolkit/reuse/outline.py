"""Splits a module into the code that runs at import and the bodies of its functions. Pure."""

import ast
import warnings
from collections.abc import Iterator

from msgspec import Struct

from ci_toolkit.registry.markers import without_estimates
from ci_toolkit.reuse.checkout import digest_of

Function = ast.FunctionDef | ast.AsyncFunctionDef


class Outline(Struct, frozen=True):
    """Comments, layout and the estimates in markers count for nothing but `text`."""

    #: A digest of the whole file, without the estimates.
    text: str
    #: Empty if the file cannot be parsed.
    at_import: str = ""
    #: By qualified name. A nested function is part of the one around it.
    bodies: dict[str, str] = {}


def outline_of(source: bytes) -> Outline:
    source = without_estimates(source)
    bodies: dict[str, str] = {}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = ast.parse(source)
        for kind in (node for node in ast.walk(module) if isinstance(node, ast.ClassDef)):
            # A class gets a cell for these names, which a NamedTuple refuses on import.
            names = {node.id for node in ast.walk(kind) if isinstance(node, ast.Name)}
            if (kind.bases or kind.keywords) and names & {"super", "__class__"}:
                kind.decorator_list.append(ast.Name("__class__", ast.Load()))
        for name, function in _functions(module, ""):
            # A property's getter and setter have one name, and so have the branches of an `if`.
            whole = bodies.get(name, "") + "".join(map(ast.dump, function.body))
            bodies[name] = digest_of(whole.encode(errors="replace"))[:16]
            # Both of these show on the function, whether or not it is ever entered.
            shown = (ast.get_docstring(function, clean=False), _yields(function))
            function.body = [ast.Expr(ast.Constant(repr(shown)))]
        at_import = digest_of(ast.dump(module).encode(errors="replace"))
    except (SyntaxError, ValueError, RecursionError):
        return Outline(digest_of(source))
    return Outline(digest_of(source), at_import, bodies)


def _functions(node: ast.AST, prefix: str) -> Iterator[tuple[str, Function]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, Function):
            yield prefix + child.name, child
        elif not isinstance(child, ast.expr):
            inner = f"{prefix}{child.name}." if isinstance(child, ast.ClassDef) else prefix
            yield from _functions(child, inner)


def _yields(function: Function) -> bool:
    waiting: list[ast.AST] = list(function.body)
    for node in waiting:
        if isinstance(node, ast.Yield | ast.YieldFrom):
            return True
        nested = node.body if isinstance(node, Function) else []
        nested = [node.body] if isinstance(node, ast.Lambda) else nested  # type: ignore[list-item]
        waiting += (child for child in ast.iter_child_nodes(node) if child not in nested)
    return False
