"""Compares the checkout with that of a pass, and says which difference may matter to its job."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from ci_toolkit.model.config import Reuse
from ci_toolkit.repo.globs import file_matcher
from ci_toolkit.reuse.checkout import Tree
from ci_toolkit.reuse.outline import Outline
from ci_toolkit.reuse.store import Store
from ci_toolkit.reuse.trace import Trace, module_names

#: Python files that shape a build, which no test imports.
_BUILD_FILES = ("setup.py", "hatch_build.py", "conanfile.py")


class Harm(NamedTuple):
    text: str
    #: The job is known to use what changed.
    is_used: bool = True


class Rules:
    """`[reuse] ignore` and `inputs`, for paths from the top of the checkout."""

    def __init__(self, reuse: Reuse, root: str, durations: Sequence[str]) -> None:
        self._root, self._durations = root, set(map(os.path.normpath, durations))
        self._ignored = file_matcher(reuse.ignore)
        self._inputs = [
            (file_matcher([g]), file_matcher(tests)) for g, tests in reuse.inputs.items()
        ]

    def is_ignored(self, path: str) -> bool:
        return self._ignored(os.path.relpath(path, self._root or "."))

    def about(self, path: str) -> tuple[bool, list[Callable[[str], bool]]]:
        """Whether a rule covers the path, and the matchers of the tests that it is an input of."""
        own = os.path.relpath(path, self._root or ".")
        users = [tests for matches, tests in self._inputs if matches(own)]
        return bool(users) or own in self._durations or self._ignored(own), users


class _Change:
    """One path that differs. What is costly to know is worked out once, when a job asks."""

    def __init__(self, path: str, of: "Differences") -> None:
        self.path, self._of = path, of
        self.place = of.old.places.get(path)
        self.is_edit = self.place is not None and path in of.new.files
        verb = "changed" if self.is_edit else "is new" if self.place is None else "is gone"
        self.text = f"{path} {verb}"
        self.is_python = path.endswith(".py")
        self.is_covered, self.users = of.rules.about(path)
        self.is_covered |= self.is_python and os.path.basename(path) not in _BUILD_FILES

    @cached_property
    def outlines(self) -> tuple[Outline, Outline] | None:
        of = self._of
        if not (self.is_edit and self.is_python):
            return None
        old, new = of.old.files[self.path], of.new.files[self.path]
        before = of.store.outline(old) if old.endswith("x") == new.endswith("x") else None
        return (before, of.current_outline(self.path)) if before else None

    @cached_property
    def functions(self) -> list[tuple[int, str]] | None:
        """The bit and name of each function whose body changed. None if more than those did."""
        if not self.outlines:
            return None
        old, new = self.outlines
        if old.text != new.text and (not old.at_import or old.at_import != new.at_import):
            return None
        bodies = enumerate(old.bodies.items())
        return [(1 << n, name) for n, (name, body) in bodies if new.bodies.get(name) != body]

    @cached_property
    def entries(self) -> list[str]:
        """The path itself, and the folders that have come or gone with it."""
        found, of = [self.path], self._of
        while (folder := os.path.dirname(found[-1])) and (folder in of.old.folders) != (
            folder in of.new.folders
        ):
            found.append(folder)
        return found

    @cached_property
    def names(self) -> list[str]:
        """The names by which a new file could be imported, each with a space on both sides."""
        if not self.is_edit:
            entries = self.entries[0 if self.is_python else 1 :]
            return [f" {name} " for entry in entries for name in module_names(entry)]
        # An installed copy has a name that starts at the top of its package.
        depth, folder = 0, os.path.dirname(self.path.removesuffix("/__init__.py"))
        while folder and f"{folder}/__init__.py" in self._of.new.files:
            depth, folder = depth + 1, os.path.dirname(folder)
        return [f" {name} " for name in module_names(self.path)[depth:]] if self.is_python else []

    @cached_property
    def places_below(self) -> frozenset[int]:
        """A conftest.py or __init__.py changes how every file under its folder is run."""
        folder, name = os.path.split(self.path)
        if self.is_edit or name not in ("conftest.py", "__init__.py"):
            return frozenset()
        prefix = f"{folder}/" if folder else ""
        return frozenset(n for path, n in self._of.old.places.items() if path.startswith(prefix))


class Differences:
    def __init__(
        self, old: Tree, new: Tree, store: Store, rules: Rules, outline: Callable[[str], Outline]
    ) -> None:
        """`outline` gives that of a file in the checkout."""
        self.old, self.new, self.store, self.rules = old, new, store, rules
        self.current_outline = outline
        paths = {path for path, _ in old.files.items() ^ new.files.items()}
        self._changes = [_Change(path, self) for path in sorted(paths)]
        self.edited_modules = tuple(c.path for c in self._changes if c.is_edit and c.is_python)

    def edits_imported_by(self, trace: Trace) -> list[str]:
        return [path for path in self.edited_modules if self.old.places[path] in trace.entered]

    def first(self) -> str:
        more = f", and {len(self._changes) - 1} more file(s)" if len(self._changes) > 1 else ""
        return self._changes[0].text + more

    def harm_to(self, test: str, trace: Trace) -> Harm | None:
        """None if every difference is known to be harmless to this test file."""
        others, everything = f" {trace.sought} ", f" {trace.sought} {trace.found_here} "
        for change in self._changes:
            if text := _use_of(change, trace, others if change.is_edit else everything):
                return Harm(text)
        for change in self._changes:
            if any(matches(test) for matches in change.users):
                return Harm(f"{change.text}, which is one of its inputs")
        uncovered = (change for change in self._changes if not change.is_covered)
        return next((Harm(change.text, is_used=False) for change in uncovered), None)


def _use_of(change: _Change, trace: Trace, sought: str) -> str:
    """How the job has used, or could have found, what changed. Empty if it has not."""
    if change.place in trace.read or change.path.startswith(trace.handed_over):
        is_same = change.outlines and change.outlines[0].text == change.outlines[1].text
        return "" if is_same else change.text
    if change.place is not None and (bits := trace.entered.get(change.place)) is not None:
        if change.functions is None:
            return (
                f"{change.path}: its import-time code changed" if change.outlines else change.text
            )
        entered = (name for bit, name in change.functions if bit & int(bits, 16))
        return next((f"{change.path}: {name} changed" for name in entered), "")
    if name := next((name for name in change.names if name in sought), None):
        return f"{change.text}, and it imports{name.rstrip()}"
    if not change.is_edit:
        if not trace.listed.isdisjoint(map(os.path.dirname, change.entries)):
            return f"{change.text}, in a folder that it lists"
        below = change.places_below
        if not (below.isdisjoint(trace.entered) and below.isdisjoint(trace.read)):
            return change.text
    return ""
