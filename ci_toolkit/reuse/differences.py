"""Compares the checkout with that of a pass, and says which difference may matter to its job."""

import os
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from ci_toolkit.inside.tracing import WIDE_HOOKS
from ci_toolkit.model.config import Reuse
from ci_toolkit.repo.globs import file_matcher
from ci_toolkit.reuse.checkout import Tree
from ci_toolkit.reuse.mentions import ALL
from ci_toolkit.reuse.modules import Name
from ci_toolkit.reuse.outline import Outline, Statement
from ci_toolkit.reuse.statements import ModuleEdit, NewCode, UseOf
from ci_toolkit.reuse.store import Store
from ci_toolkit.reuse.trace import ModuleUse, Trace, module_names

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
        return (before, of.code.modules.outline(self.path)) if before else None

    @cached_property
    def edit(self) -> ModuleEdit | None:
        """None unless the module can be compared by its statements."""
        is_parsed = self.outlines and all(outline.is_parsed for outline in self.outlines)
        return (
            ModuleEdit(self.path, *self.outlines, self._of.code, self._of.paths)
            if self.outlines and is_parsed
            else None
        )

    @cached_property
    def has_wide_hooks(self) -> bool:
        is_conftest = os.path.basename(self.path) == "conftest.py"
        return is_conftest and any(map(self._of.code.modules.binders(self.path).get, WIDE_HOOKS))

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
    def __init__(self, old: Tree, new: Tree, store: Store, rules: Rules, code: NewCode) -> None:
        self.old, self.new, self.store, self.rules, self.code = old, new, store, rules, code
        paths = {path for path, _ in old.files.items() ^ new.files.items()}
        self._changes = [_Change(path, self) for path in sorted(paths)]
        self._edited = {c.path: c for c in self._changes if c.is_edit and c.is_python}
        self.paths = list(old.files)
        self._is_shaken = cache(self._find_if_shaken)
        self._asked: dict[Name, bool] = {}
        code.modules.on_change += (self._is_shaken.cache_clear, self._asked.clear)

    def in_doubt(self, trace: Trace) -> dict[str, bool]:
        """The modules that may now fail, each with whether only its import can tell.

        The others have changes only in their functions' bodies, and need only compile.
        """
        edits = {p: c.edit for p, c in self._edited.items() if c.place in trace.modules and c.edit}
        found = {path: edit.changes_top_level for path, edit in edits.items()}
        for place, use in trace.modules.items() if any(found.values()) else ():
            # A job that uses all of a module runs for any change that could make it fail.
            if self._is_shaken(self.paths[place]) and ALL not in use.names.split():
                found[self.paths[place]] = True
        return found

    def _find_if_shaken(self, path: str) -> bool:
        """Whether a statement of the module mentions a name that has another value now."""
        statements = self.code.modules.outline(path).statements
        return any(self._mentions_a_change(path, statement) for statement in statements)

    def _mentions_a_change(self, path: str, statement: Statement) -> bool:
        references = filter(None, (statement.target, *statement.code.mentions))
        meanings = (self.code.modules.meaning(path, one) for one in references)
        return any(self._has_changed(name) for meaning in meanings for name in meaning.names)

    def _has_changed(self, name: Name) -> bool:
        if name not in self._asked:
            self._asked[name], (path, own) = False, name
            edit = path in self._edited and self._edited[path].edit
            binders = self.code.modules.binders(path).get(own, {}).values()
            self._asked[name] = bool(edit and edit.names().keys() & {own, ALL}) or any(
                self._mentions_a_change(path, binder) for binder in binders
            )
        return self._asked[name]

    def first(self) -> str:
        more = f", and {len(self._changes) - 1} more file(s)" if len(self._changes) > 1 else ""
        return self._changes[0].text + more

    def harm_to(self, test: str, trace: Trace) -> Harm | None:
        """None if every difference is known to be harmless to this test file."""
        others, everything = f" {trace.sought} ", f" {trace.sought} {trace.found_here} "
        for top in trace.tops:
            self.code.modules.learn(*top)

        def use_of(path: str) -> ModuleUse | None:
            return trace.modules.get(self.old.places.get(path, -1))

        for change in self._changes:
            if text := _use_of(change, trace, others if change.is_edit else everything, use_of):
                return Harm(text)
        for change in self._changes:
            if any(matches(test) for matches in change.users):
                return Harm(f"{change.text}, which is one of its inputs")
        uncovered = (change for change in self._changes if not change.is_covered)
        return next((Harm(change.text, is_used=False) for change in uncovered), None)


def _use_of(change: _Change, trace: Trace, sought: str, use_of: UseOf) -> str:
    """How the job has used, or could have found, what changed. Empty if it has not."""
    if trace.has_read(change.place) or change.path.startswith(trace.handed_over):
        is_same = change.outlines and change.outlines[0].text == change.outlines[1].text
        return "" if is_same else change.text
    if use := use_of(change.path):
        return change.edit.harm_to(trace, use, use_of) if change.edit else change.text
    if change.has_wide_hooks:
        return change.text
    if name := next((name for name in change.names if name in sought), None):
        return f"{change.text}, and it imports{name.rstrip()}"
    if not change.is_edit:
        if not trace.listed.isdisjoint(map(os.path.dirname, change.entries)):
            return f"{change.text}, in a folder that it lists"
        below = change.places_below
        if not all(map(below.isdisjoint, (trace.modules, trace.read, trace.entered))):
            return change.text
    return ""
