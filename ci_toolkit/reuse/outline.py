"""Splits a module into its top-level statements and the bodies of its functions. Pure."""

import ast
import warnings
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from ci_toolkit.registry.markers import without_estimates
from ci_toolkit.reuse.checkout import digest_of
from ci_toolkit.reuse.mentions import (
    Code,
    Definition,
    bound_in,
    code_in,
    code_of,
    imports_in,
    root_of,
)

#: Python or pytest looks these names up, though no code mentions them.
_HOOKS = ("__getattr__", "__dir__", "__path__", "__package__", "__name__", "__builtins__")
EXPORTS = "__all__"


class Kind(StrEnum):
    FUNCTION = "def"
    CLASS = "class"
    IMPORT = "import"
    CONSTANT = "constant"
    #: An assignment of something that could be changed in place, or the head of an `if`.
    OBJECT = "object"
    #: Any other statement, which may do anything.
    EFFECT = "effect"
    #: It is under `if __name__ == "__main__"`.
    MAIN = "main"


class Statement(Struct, frozen=True, array_like=True):
    kind: Kind
    #: Of the statement without its functions' bodies, and of the conditions around it.
    digest: str
    line: int
    binds: tuple[str, ...]
    code: Code = Code()
    #: The qualified names of the functions in it.
    functions: tuple[str, ...] = ()
    bases: tuple[str, ...] = ()
    metaclasses: tuple[str, ...] = ()
    #: For an import: what its name stands for, and the deepest module that it may load.
    target: str = ""
    loads: str = ""


class Function(Struct, frozen=True, array_like=True):
    #: Digests of its body's syntax, and of all of its lines.
    body: str
    text: str
    code: Code


class Outline(Struct, frozen=True):
    """Comments, layout and the estimates in markers count for nothing but `text`."""

    #: A digest of the whole file, without the estimates.
    text: str
    is_parsed: bool = False
    statements: tuple[Statement, ...] = ()
    #: By qualified name. A nested function is part of the one around it.
    functions: dict[str, Function] = {}
    #: `__all__`, if it is a plain list.
    exports: tuple[str, ...] | None = None


def outline_of(source: bytes) -> Outline:
    source = without_estimates(source)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = ast.parse(source)
        return _Splitter(source).outline(module)
    except (SyntaxError, ValueError, RecursionError):
        return Outline(digest_of(source))


class _Splitter:
    def __init__(self, source: bytes) -> None:
        self._source, self._lines = source, source.splitlines()
        self._functions: dict[str, Function] = {}
        self._names: dict[ast.AST, str] = {}
        self._exports: list[list[str] | None] = []
        #: What the module takes from `__future__`, which changes the meaning of its annotations.
        self._features = ""

    def outline(self, module: ast.Module) -> Outline:
        self._take_bodies(module, "")
        if ast.get_docstring(module) is not None:
            docstring, name = module.body[0], ast.Name("__doc__", ast.Store())
            module.body[0] = ast.Assign([name], docstring.value, lineno=docstring.lineno)  # type: ignore[attr-defined]
        statements = tuple(self._statements(module.body, "", Code()))
        listed = [name for names in self._exports for name in names or ()]
        changes = sum(EXPORTS in (*one.binds, *_roots(one.code.runs)) for one in statements)
        is_plain = None not in self._exports and 0 < changes == len(self._exports)
        exports = tuple(listed) if is_plain else None
        return Outline(digest_of(self._source), True, statements, self._functions, exports)

    def _take_bodies(self, node: ast.AST, prefix: str) -> None:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, Definition):
                self._take_body(child, prefix + child.name)
            elif isinstance(child, ast.ClassDef):
                # A class gets a cell for these names, which a NamedTuple refuses on import.
                is_tuple = any(root_of(base)[-1:] == ("NamedTuple",) for base in child.bases)
                names = {getattr(one, "id", "") for one in ast.walk(child)} if is_tuple else ()
                child.body += [ast.Pass()] * bool({"super", "__class__"}.intersection(names))
                self._take_bodies(child, f"{prefix}{child.name}.")
            elif not isinstance(child, ast.expr):
                self._take_bodies(child, prefix)

    def _take_body(self, node: Definition, name: str) -> None:
        first = min(one.lineno for one in (node, *node.decorator_list))
        text = digest_of(b"\n".join(self._lines[first - 1 : node.end_lineno]))[:16]
        syntax = "".join(map(ast.dump, node.body))
        function = Function(_digest(syntax), text, code_in(node))
        # A property's getter and setter have one name, and so have the branches of an `if`.
        if other := self._functions.get(name):
            code = _joined(other.code, function.code)
            function = Function(other.body + function.body, other.text + text, code)
        self._functions[name], self._names[node] = function, name
        # Both of these show on the function, whether or not it is ever entered.
        shown = (ast.get_docstring(node, clean=False), "Yield" in syntax and _yields(node))
        node.body = [ast.Expr(ast.Constant(repr(shown)))]

    def _statements(
        self, nodes: Sequence[ast.stmt], under: str, given: Code
    ) -> Iterator[Statement]:
        """`under` stands for the conditions around them, and `given` is what those mention."""
        for node in nodes:
            if isinstance(node, ast.If):
                yield from self._branches(node, under, given)
            elif isinstance(node, ast.Try | ast.TryStar | ast.With):
                yield from self._attempt(node, under, given)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                for name, target, loads in imports_in(node):
                    kind = Kind.EFFECT if _is_hook(name) else Kind.IMPORT
                    self._features += target if target.startswith("__future__:") else ""
                    digest = _digest(f"{under} {name} {target} {loads}")
                    yield Statement(
                        kind, digest, node.lineno, (name,), given, target=target, loads=loads
                    )
            elif not isinstance(node, ast.Pass) and not _is_literal(node):
                yield self._statement(node, under, given)

    def _branches(self, node: ast.If, under: str, given: Code) -> Iterator[Statement]:
        test, code = ast.unparse(node.test), _joined(given, code_of([node.test]))
        binds, given = tuple(bound_in([node.test])), replace(code, runs=())
        yield Statement(Kind.OBJECT, _digest(f"{under} if {test}"), node.lineno, binds, code)
        body = self._statements(node.body, f"{under} if {test}", given)
        if test == "__name__ == '__main__'":
            yield from (replace(one, kind=Kind.MAIN) for one in body)
        elif test != "typing.TYPE_CHECKING" and test != "TYPE_CHECKING":
            yield from body
        yield from self._statements(node.orelse, f"{under} unless {test}", given)

    def _attempt(
        self, node: ast.Try | ast.TryStar | ast.With, under: str, given: Code
    ) -> Iterator[Statement]:
        """Whether any part of it runs depends on all the others."""
        under, given = under + _digest(ast.dump(node)), _joined(given, code_of([node]))
        given = replace(given, runs=())
        if isinstance(node, ast.With):
            binds, code = tuple(bound_in(node.items)), code_of(node.items)
            yield Statement(Kind.OBJECT, _digest(under), node.lineno, binds, code)
            yield from self._statements(node.body, under, given)
        else:
            handlers = (handler.body for handler in node.handlers)
            for block in (node.body, *handlers, node.orelse, node.finalbody):
                yield from self._statements(block, under, given)

    def _statement(self, node: ast.stmt, under: str, given: Code) -> Statement:
        binds, code, kind = tuple(bound_in([node])), code_of([node]), _kind_of(node)
        if binds == (EXPORTS,) and isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign):
            items = getattr(node.value, "elts", [None])
            names = [getattr(item, "value", None) for item in items]
            is_plain = not under and all(isinstance(name, str) for name in names)
            self._exports.append(list(map(str, names)) if is_plain else None)
            kind, code = Kind.OBJECT, replace(code, words=())
        classes = [one for one in ast.walk(node) if isinstance(one, ast.ClassDef)]
        metaclasses = _dotted(keyword.value for one in classes for keyword in one.keywords)
        code = replace(code, runs=code.runs + metaclasses)
        may_annotate = any(isinstance(one, Definition | ast.AnnAssign) for one in ast.walk(node))
        return Statement(
            Kind.EFFECT if any(map(_is_hook, binds)) else kind,
            _digest(under + ast.dump(node) + self._features * may_annotate),
            node.lineno,
            binds,
            _joined(given, code),
            tuple(self._names[one] for one in ast.walk(node) if one in self._names),
            _dotted(base for one in classes for base in one.bases),
            metaclasses,
        )


def _kind_of(node: ast.stmt) -> Kind:
    if isinstance(node, Definition | ast.ClassDef):
        return Kind.CLASS if isinstance(node, ast.ClassDef) else Kind.FUNCTION
    if type(node).__name__ == "TypeAlias":
        return Kind.CONSTANT
    if not isinstance(node, ast.Assign | ast.AnnAssign):
        return Kind.EFFECT
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    parts = (part for target in targets for part in ast.walk(target))
    if any(isinstance(part, ast.Attribute | ast.Subscript) for part in parts):
        return Kind.EFFECT
    return Kind.CONSTANT if isinstance(node.value, ast.Constant) else Kind.OBJECT


def _is_hook(name: str) -> bool:
    return name in _HOOKS or name.startswith("pytest_")


def _is_literal(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _dotted(nodes: Iterable[ast.expr]) -> tuple[str, ...]:
    return tuple(".".join(chain) for chain in map(root_of, nodes) if chain)


def _roots(references: Sequence[str]) -> list[str]:
    return [reference.partition(".")[0] for reference in references]


def _joined(one: Code, other: Code) -> Code:
    return Code(one.mentions + other.mentions, one.runs + other.runs, one.words + other.words)


def _digest(text: str) -> str:
    return digest_of(text.encode(errors="replace"))[:16]


def _yields(function: Definition) -> bool:
    waiting: list[ast.AST] = list(function.body)
    for node in waiting:
        if isinstance(node, ast.Yield | ast.YieldFrom):
            return True
        nested = node.body if isinstance(node, Definition) else []
        nested = [node.body] if isinstance(node, ast.Lambda) else nested  # type: ignore[list-item]
        waiting += (child for child in ast.iter_child_nodes(node) if child not in nested)
    return False
