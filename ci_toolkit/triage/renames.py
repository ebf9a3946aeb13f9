"""Finds the id that a test had at an earlier commit, so that a rename is not taken for a cause."""

import ast
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from ci_toolkit.model.test_ids import function_of
from ci_toolkit.repo.git import git

_MOST_READ = 300


class Renames:
    def __init__(self, root: Path, tested: str | None) -> None:
        """`tested` is the commit that the ids belong to, or None for the checkout."""
        self._root, self._tested = root, tested
        self._changed, self._functions = cache(self._find_changed), cache(self._find_functions)
        self._exists = cache(lambda commit, path: git(root, "ls-tree", commit, "--", path) != "")

    def path_at(self, commit: str, path: str) -> str | None:
        if self._exists(commit, path):
            return path
        return next((old for old, new in self._changed(commit).items() if new == path), None)

    def test_at(self, commit: str, test: str) -> str | None:
        """None if its file did not exist."""
        file, _, name = function_of(test).partition("::")
        parameters, old = test[len(function_of(test)) :], self.path_at(commit, file)
        body = self._functions(self._tested, file).get(name)
        if body and not (old and name in self._functions(commit, old)):
            changed = self._changed(commit)
            for path in [path for path in changed if "test" in path][:_MOST_READ]:
                now = self._functions(self._tested, changed[path])
                for other, its_body in self._functions(commit, path).items():
                    if other not in now and (its_body == body or other == name):
                        return f"{path}::{other}{parameters}"
        return old and f"{old}::{name}{parameters}"

    def _find_changed(self, commit: str) -> dict[str, str]:
        """The commit's files that have changed since, each with its present path."""
        command = ("diff-tree", "-r") if self._tested else ("diff-index",)
        flags = ("-M", "-z", "--name-status", "--relative", "--diff-filter=DMR")
        listed = git(self._root, *command, *flags, commit, *filter(None, [self._tested]), "--")
        words, found = iter((listed or "").split("\0")[:-1]), {}
        for status in words:
            old = next(words)
            found[old] = next(words) if status.startswith("R") else old
        return found

    def _find_functions(self, commit: str | None, path: str) -> dict[str, str]:
        """The body of each, by the name that pytest gives it."""
        with suppress(OSError, SyntaxError, ValueError, RecursionError):
            if not path.endswith(".py"):
                return {}
            if not commit:
                return dict(_functions_in(ast.parse((self._root / path).read_bytes()), ""))
            source = git(self._root, "cat-file", "blob", f"{commit}:./{path}") or ""
            return dict(_functions_in(ast.parse(os.fsencode(source)), ""))
        return {}


def _functions_in(scope: ast.Module | ast.ClassDef, prefix: str) -> Iterator[tuple[str, str]]:
    for node in scope.body:
        if isinstance(node, ast.ClassDef):
            yield from _functions_in(node, f"{prefix}{node.name}::")
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield prefix + node.name, "".join(map(ast.dump, node.body))
