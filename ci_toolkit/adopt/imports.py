"""Follows a test file's imports through the repository's own modules. Nothing is imported."""

import ast
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ci_toolkit.adopt.reach import Definition, parsed
from ci_toolkit.registry.candidates import python_files
from ci_toolkit.repo.reading import read_bytes
from ci_toolkit.reuse.trace import module_names

#: A test's helpers, theirs, and so on.
_MOST_HOPS = 4
_FOR_TESTS = re.compile(r"(^|[/_])(tests?|testing|ci|conftest|helpers?)([/_.]|$)")
#: A top-level folder with more modules than this is taken for the product.
_MOST_HELPERS = 40


class Statement(NamedTuple):
    """A top-level statement."""

    file: str
    node: ast.stmt

    @property
    def place(self) -> str:
        return f"{self.file}:{self.node.lineno}"


class _Module:
    def __init__(self, source: bytes) -> None:
        self.lines, tree = source.splitlines(), parsed(source)
        self.statements = tree.body if tree else []
        #: The statements that define each top-level name, and those that run at import.
        self.named: dict[str, list[ast.stmt]] = {}
        self.at_import: list[ast.stmt] = []
        for node in self.statements:
            targets = getattr(node, "targets", [getattr(node, "target", None)])
            names = [target.id for target in targets if isinstance(target, ast.Name)]
            if isinstance(node, Definition):
                names = [node.name]
            for name in names:
                self.named.setdefault(name, []).append(node)
            if not names and not (isinstance(node, ast.If) and "__main__" in ast.dump(node.test)):
                self.at_import.append(node)
        #: What each imported name stands for, as a dotted path. Leading dots make it relative.
        self.imported = dict(_bindings(_all_statements(self.statements)))
        self.top_imports = [
            path for _, path in _bindings(_outside_functions(self.statements), True)
        ]


class Repository:
    def __init__(self, root: Path) -> None:
        files = python_files(root)
        self._root, self._files = root, set(files)
        self._module, self._used_by = cache(self._read_module), cache(self._find_uses)
        self._sizes = Counter(file.partition("/")[0] for file in files)
        self._by_name: dict[str, list[str]] = {}
        for file in files:
            for name in module_names(file):
                self._by_name.setdefault(name, []).append(file)

    def reached_by(self, file: str) -> list[Statement]:
        """The file, the conftest.py files above it, and what they use of other modules.

        In the product, only functions of the same module are followed further. All of it hangs
        together, and a test runs very little of that.
        """
        found = {
            Statement(own, n): 0
            for own in self._with_conftests(file)
            for n in self._module(own).statements
        }
        waiting = list(found)
        for code in waiting:
            in_product = self.is_product(code.file)
            if in_product and isinstance(code.node, ast.ClassDef):
                continue
            for used in self._used_by(code, only_here=in_product):
                hops = found[code] + (used.file != code.file)
                if used not in found and hops <= _MOST_HOPS:
                    found[used] = hops
                    waiting.append(used)
        return list(found)

    def mentions(self, pattern: re.Pattern[bytes]) -> bool:
        paths = (self._root / file for file in self._files)
        return any(pattern.search(read_bytes(path)) for path in paths if path.is_file())

    def text_of(self, code: Statement) -> bytes:
        first = min(node.lineno for node in (code.node, *getattr(code.node, "decorator_list", ())))
        return b"\n".join(self._module(code.file).lines[first - 1 : code.node.end_lineno])

    def is_product(self, file: str) -> bool:
        return self._sizes[file.partition("/")[0]] > _MOST_HELPERS and not _FOR_TESTS.search(file)

    def packages_loaded_by(self, file: str) -> set[str]:
        """The foreign packages that are imported before its first test."""
        packages, found = set(), dict.fromkeys(self._with_conftests(file), 0)
        waiting = list(found)
        for own in waiting:
            for path in self._module(own).top_imports:
                target, _ = self._locate(path, own)
                if not target:
                    packages.add(path.partition(".")[0])
                elif target not in found and found[own] < _MOST_HOPS and not self.is_product(own):
                    found[target] = found[own] + 1
                    waiting.append(target)
        return packages

    def _with_conftests(self, file: str) -> list[str]:
        above = ((folder / "conftest.py").as_posix() for folder in Path(file).parents)
        return [file, *(name for name in above if name in self._files)]

    def _read_module(self, file: str) -> _Module:
        path = self._root / file
        return _Module(read_bytes(path) if path.is_file() else b"")

    def _find_uses(self, code: Statement, only_here: bool) -> list[Statement]:
        own = self._module(code.file).named
        names = (n for n in _dotted_names(code.node) if not only_here or n.partition(".")[0] in own)
        used = (one for name in names for one in self._resolve(name, code.file))
        return list(dict.fromkeys(used))

    def _resolve(self, name: str, file: str, depth: int = 0) -> Iterator[Statement]:
        """The statements behind a dotted name, as it is spelled in `file`."""
        module, (head, dot, rest) = self._module(file), name.partition(".")
        yield from (Statement(file, node) for node in module.named.get(head, ()))
        stars = (path for alias, path in module.imported.items() if alias.startswith("*"))
        paths = (
            [module.imported[head] + dot + rest]
            if head in module.imported
            else [f"{p}.{name}" for p in stars]
        )
        for path in paths if depth < _MOST_HOPS and head not in module.named else ():
            target, inside = self._locate(path, file)
            if target:
                yield from (Statement(target, node) for node in self._module(target).at_import)
                yield from self._resolve(inside, target, depth + 1) if inside else ()

    def _locate(self, path: str, importer: str) -> tuple[str | None, str]:
        """The module that a dotted path begins with, and the rest of the path."""
        names = path.lstrip(".").split(".")
        level = len(path) - len(path.lstrip("."))
        base = importer.split("/")[:-level] if level else []
        for end in range(len(names), -1 if level else 0, -1):
            steps = [*base, *names[:end]]
            files = self._by_name.get(".".join(steps), ())
            if found := [f for f in files if level or self._is_importable(f, len(steps), importer)]:
                return max(found, key=lambda f: len(os.path.commonpath([f, importer]))), ".".join(
                    names[end:]
                )
        return None, ""

    def _is_importable(self, file: str, depth: int, importer: str) -> bool:
        """Tests put many folders on `sys.path`, but not the inside of another package."""
        folder = "/".join(file.removesuffix("/__init__.py").split("/")[:-depth])
        return (
            not folder
            or importer.startswith(f"{folder}/")
            or f"{folder}/__init__.py" not in self._files
        )


def _bindings(nodes: Iterator[ast.AST], whole: bool = False) -> Iterator[tuple[str, str]]:
    """`import a.b` binds only `a`, unless the `whole` path is asked for."""
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if isinstance(node, ast.ImportFrom):
                source = "." * node.level + (node.module or "")
                if alias.name == "*":
                    yield f"*{source}", source
                else:
                    yield (
                        alias.asname or alias.name,
                        f"{source}{'.' if node.module else ''}{alias.name}",
                    )
            else:
                top = alias.name.partition(".")[0]
                yield alias.asname or top, alias.name if alias.asname or whole else top


def _all_statements(statements: Sequence[ast.AST]) -> Iterator[ast.AST]:
    for node in statements:
        yield node
        for block in ("body", "orelse", "finalbody", "handlers"):
            yield from _all_statements(getattr(node, block, ()))


def _outside_functions(statements: Sequence[ast.AST]) -> Iterator[ast.AST]:
    for node in statements:
        yield node
        if isinstance(node, ast.Try | ast.With) or (
            isinstance(node, ast.If) and "TYPE_CHECKING" not in ast.dump(node.test)
        ):
            yield from _outside_functions(node.body)


def _dotted_names(statement: ast.stmt) -> set[str]:
    names = set()
    for node in ast.walk(statement):
        steps = []
        while isinstance(node, ast.Attribute):
            steps.append(node.attr)
            node = node.value
        if isinstance(node, ast.Name):
            names.add(".".join([node.id, *reversed(steps)]))
    return names
