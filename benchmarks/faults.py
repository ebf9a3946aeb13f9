"""Plants faults in a real project's source, since few real commits break a test."""

import ast
import random
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_IS_TEST = re.compile(r"(^|/)(tests?/|test_[^/]*$|conftest\.py$)|_test\.py$")
_NOT_SOURCE = ("examples/", "docs/", "benchmarks/", "testing/", ".")
KINDS = (
    *("function", "constant", "default", "decorator", "registry", "override", "re-export"),
    *("hidden name", "effect at import", "error at import"),
)


class Fault(NamedTuple):
    kind: str
    path: str
    #: The name by which tests would reach it.
    name: str
    #: `text` takes the place of this node, for which … stands, or else ends the file.
    node: ast.stmt | ast.expr | None
    text: str

    def plant(self, checkout: Path) -> None:
        source = (file := checkout / self.path).read_bytes()
        start = end = len(source)
        if node := self.node:
            lines = source.splitlines(keepends=True)
            start = len(b"".join(lines[: node.lineno - 1])) + node.col_offset
            end = len(b"".join(lines[: node.end_lineno - 1])) + node.end_col_offset
        text = self.text.replace("…", source[start:end].decode()) if node else f"\n{self.text}\n"
        file.write_bytes(source[:start] + text.encode() + source[end:])


def choose(checkout: Path, paths: tuple[str, ...]) -> list[Fault]:
    """One of each kind, at random among those near a name that a test under `paths` has.

    For a kind that the project has no place for, it takes a second of another.
    """
    files = subprocess.check_output(["git", "ls-files", "*.py"], cwd=checkout, text=True).split()
    tests = [file for file in files if _IS_TEST.search(file)]
    selected = [file for file in tests if file.startswith(paths or "")]
    words = {
        word for file in selected for word in re.findall(r"\w+", (checkout / file).read_text())
    }
    found = [
        fault
        for file in files
        if file not in tests and not file.startswith(_NOT_SOURCE)
        for fault in _possible(file, ast.parse((checkout / file).read_bytes()))
        if fault.name in words
    ]
    chance = random.Random(1)
    by_kind = ([fault for fault in found if fault.kind == kind] for kind in KINDS)
    chosen = [chance.choice(faults) for faults in by_kind if faults]
    others = [fault for fault in found if fault not in chosen and "import" not in fault.kind]
    return chosen + chance.sample(others, len(KINDS) - len(chosen))


def _possible(path: str, module: ast.Module) -> Iterator[Fault]:
    values = {
        target.id: node.value
        for node in module.body
        if isinstance(node, ast.Assign | ast.AnnAssign)
        for target in (node.targets if isinstance(node, ast.Assign) else [node.target])
        if isinstance(target, ast.Name)
    }
    for node in module.body:
        if isinstance(node, ast.ImportFrom) and path.endswith("__init__.py"):
            for name in (alias.asname or alias.name for alias in node.names):
                yield Fault("re-export", path, name, None, f"from builtins import object as {name}")
        if not isinstance(node, ast.FunctionDef | ast.ClassDef):
            continue
        mentioned = sorted({one.id for one in ast.walk(node) if isinstance(one, ast.Name)})
        for name in mentioned:
            if isinstance(values.get(name), ast.Dict):
                yield Fault("registry", path, node.name, values[name], "{}")
            elif values.get(name) and name.isupper():
                yield Fault("constant", path, node.name, values[name], "None")
        if "len" in mentioned:
            yield Fault("hidden name", path, node.name, None, "len = id")
        yield Fault("effect at import", path, node.name, None, "__import__('math').pi = 3.0")
        yield Fault("error at import", path, node.name, None, "UNUSED = 1 // 0")
        yield from (_in_class if isinstance(node, ast.ClassDef) else _in_function)(path, node)


def _in_function(path: str, node: ast.FunctionDef) -> Iterator[Fault]:
    if isinstance(last := node.body[-1], ast.Return):
        yield Fault("function", path, node.name, last, "raise OSError")
    yield Fault("decorator", path, node.name, node, "@(lambda f: lambda *a, **k: None)\n…")
    for default in node.args.defaults:
        yield Fault("default", path, node.name, default, "NotImplemented")


def _in_class(path: str, node: ast.ClassDef) -> Iterator[Fault]:
    if node.bases and (last := node.body[-1]).lineno > node.lineno:
        text = f"…\n{' ' * last.col_offset}def __new__(*a, **k): raise OSError"
        yield Fault("override", path, node.name, last, text)
