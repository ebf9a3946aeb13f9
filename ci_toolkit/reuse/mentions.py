"""Finds the names that a piece of code mentions, and those that it runs or changes. Pure.

A reference is `NAME.ATTRIBUTE…` for a global, or `MODULE:ATTRIBUTE…` for what an import gives.
One that is assigned to ends in `.=`.
"""

import ast
import re
import zlib
from collections.abc import Iterable, Iterator

from msgspec import Struct

Definition = ast.FunctionDef | ast.AsyncFunctionDef
ALL, ASSIGNED = "*", "="
#: Code with this word may take any name from a module that it has been given.
OPENING = "__dict__"
ALSO_OPENING = ("attrgetter", "__getattribute__", "__globals__")
_DOTTED = re.compile(r"[^\W\d][\w.:]{0,200}")
_SCOPES = (ast.Lambda, ast.ClassDef, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Code(Struct, frozen=True, array_like=True):
    mentions: tuple[str, ...] = ()
    #: What it calls or assigns to.
    runs: tuple[str, ...] = ()
    #: Its strings, and the attributes of objects that are not known. Any module may have those.
    words: tuple[int, ...] = ()


def word(name: str) -> int:
    """A string may be a secret, so only a few bits of it are kept."""
    return zlib.crc32(name.encode(errors="replace")) & 0xFFFFF


def imports_in(node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, str, str]]:
    """For each of its names: the name that it binds, its reference, and the deepest module."""
    for alias in node.names:
        if isinstance(node, ast.Import):
            top = alias.name if alias.asname else alias.name.partition(".")[0]
            yield alias.asname or top, f"{top}:", f"{alias.name}:"
        else:
            target = f"{'.' * node.level}{node.module or ''}:{alias.name}"
            yield alias.asname or alias.name, target, target


def extended(reference: str, attributes: Iterable[str]) -> str:
    more = ".".join(attributes)
    return f"{reference}.{more}" if more and reference[-1] != ":" else reference + more


def code_of(nodes: Iterable[ast.AST]) -> Code:
    return _Reader(set()).read(nodes)


def code_in(function: Definition) -> Code:
    arguments = (node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg))
    return _Reader({*arguments, *bound_in(function.body)}).read(function.body)


def bound_in(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """The names that these statements bind in their own scope."""
    waiting = list(nodes)
    for node in waiting:
        if isinstance(node, Definition | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from (name for name, _, _ in imports_in(node))
        elif isinstance(node, ast.Name):
            yield from () if isinstance(node.ctx, ast.Load) else [node.id]
        elif not isinstance(node, _SCOPES):
            waiting += ast.iter_child_nodes(node)


class _Reader:
    def __init__(self, own: set[str]) -> None:
        #: The names that are surely not globals, and those that may not be.
        self._own, self._inner = own, set[str]()
        self._imported: dict[str, list[str]] = {}
        self._chains: set[tuple[str, ...]] = set()
        self._runs: set[tuple[str, ...]] = set()
        self._words: set[str] = set()
        self._wrappers: list[Definition] = []

    def read(self, nodes: Iterable[ast.AST]) -> Code:
        self._visit(nodes)
        runs = set(self._runs)
        while self._wrappers:  # A decorator does not run the wrapper that it returns.
            wrapper = self._wrappers.pop()
            self._visit(wrapper.body)
            runs = set(self._runs) if (wrapper.name,) in runs else runs
        mentions = {one for targets in self._imported.values() for one in targets if one[-1] != ":"}
        for chain in self._chains:
            mentions.update(self._references(chain))
            if chain[0] in self._inner or (chain[0] in self._own - self._imported.keys()):
                self._words.update(chain[1 + (chain[0] in ("self", "cls")) :])
            if chain[-1] in ALSO_OPENING:
                self._words.add(OPENING)
        takes_own = {("locals",), ("vars",)} & runs and not self._own
        finds_itself = {("sys", "modules"), ("__name__",)} <= self._chains
        if takes_own or finds_itself or ("globals",) in self._chains:
            mentions.add(ALL)
        if ("sys", "modules", ASSIGNED) in runs:  # A module gets another name.
            self._words.add(OPENING)
        running = {one for chain in runs for one in self._references(chain)}
        words = set(map(word, self._words))
        return Code(tuple(sorted(mentions)), tuple(sorted(running)), tuple(sorted(words)))

    def _references(self, chain: tuple[str, ...]) -> Iterator[str]:
        yield from (extended(target, chain[1:]) for target in self._imported.get(chain[0], ()))
        if chain[0] not in self._own:
            yield ".".join(chain)

    def _visit(self, nodes: Iterable[ast.AST]) -> None:
        waiting = list(nodes)
        for node in waiting:
            if isinstance(node, ast.Constant):
                if isinstance(node.value, str) and _DOTTED.fullmatch(node.value):
                    self._words.update(re.split("[.:]", node.value))
            elif isinstance(node, ast.Name):
                is_read = isinstance(node.ctx, ast.Load)
                self._chains.add((node.id,)) if is_read else self._inner.add(node.id)
            elif isinstance(node, ast.Attribute):
                self._note_assignment(node)
                base, attributes = _split(node)
                if isinstance(base, ast.Name):
                    self._chains.add((base.id, *attributes))
                else:
                    self._words.update(attributes)
                    waiting.append(base)
            else:
                waiting += self._children(node)

    def _children(self, node: ast.AST) -> Iterable[ast.AST]:
        if isinstance(node, ast.Call):
            is_setter = getattr(node.func, "id", "") in ("setattr", "delattr") and node.args
            self._run(node.args[0], ASSIGNED) if is_setter else self._run(node.func)
        elif isinstance(node, ast.Subscript):
            self._note_assignment(node)
        elif isinstance(node, ast.arg):
            self._inner.add(node.arg)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            self._chains.add((node.target.id,))
        elif isinstance(node, ast.Global):
            self._own -= {*node.names}
            self._runs.update((name, ASSIGNED) for name in node.names)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for name, target, _ in imports_in(node):
                self._imported.setdefault(name, []).append(target)
                self._runs.add(("__import__",))
        elif isinstance(node, Definition | ast.ClassDef):
            for decorator in node.decorator_list:
                self._run(decorator)
            if isinstance(node, Definition) and self._own and _is_wrapper(node):
                self._wrappers.append(node)
                return [node.args, *node.decorator_list]
        return ast.iter_child_nodes(node)

    def _note_assignment(self, node: ast.Attribute | ast.Subscript) -> None:
        if not isinstance(node.ctx, ast.Load):
            self._run(node.value, ASSIGNED)

    def _run(self, node: ast.AST, *ending: str) -> None:
        if chain := root_of(node):
            self._runs.add((*chain, *ending))


def root_of(node: ast.AST) -> tuple[str, ...]:
    """The dotted name at the start of an expression such as `a.b(c)[d].e`."""
    base, attributes = _split(node)
    if isinstance(base, ast.Call | ast.Subscript):
        return root_of(base.func if isinstance(base, ast.Call) else base.value)
    return (base.id, *attributes) if isinstance(base, ast.Name) else ()


def _split(node: ast.AST) -> tuple[ast.AST, list[str]]:
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    return node, attributes


def _is_wrapper(function: Definition) -> bool:
    wraps = (root_of(decorator)[-1:] == ("wraps",) for decorator in function.decorator_list)
    return bool(function.args.vararg) or any(wraps)
