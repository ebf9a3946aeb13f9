"""Says which tests must run on one worker: by --dist, and by the marks that order tests."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import Any

from ci_toolkit.inside.probing.selection import path_of, targets_of

_MARKS = frozenset(["dependency", "order", "run"])


def groups_of(items: Sequence[Any], dist: str, config: Any) -> list[str]:
    """A name for each item's group, or "" if it has none. It is empty if no item has one."""
    roots: dict[str, str] = {}

    def root(label: str) -> str:
        while roots.setdefault(label, label) != label:
            label = roots[label]
        return label

    def join(one: str, other: str) -> None:
        first, second = sorted([root(one), root(other)])
        roots[second] = first

    for one, other in _tied_files(items, config):
        join(one, other)
    if not roots and dist not in ("loadfile", "loadscope", "loadgroup"):
        return []
    labels = [_label(item, dist) for item in items]
    for number, item in enumerate(items):
        if (path := path_of(item)) in roots:
            join(path, labels[number] or path)
            labels[number] = path
    return [label and root(label) for label in labels]


def _label(item: Any, dist: str) -> str:
    if dist == "loadfile":
        return path_of(item)
    if dist == "loadscope":
        return f"{path_of(item)}::{item.parent.nodeid.partition('::')[2]}"
    marks = item.iter_markers("xdist_group") if dist == "loadgroup" else ()
    names = {str(m.args[0] if m.args else m.kwargs.get("name", "default")) for m in marks}
    return f"@{'_'.join(sorted(names))}" if names else ""


def _tied_files(items: Sequence[Any], config: Any) -> Iterator[tuple[str, str]]:
    """Pairs of files that belong together. A file that must not be split is tied to itself."""
    marked = [(item, mark) for item in items for mark in item.iter_markers() if mark.name in _MARKS]
    if "pytest_dependency" in sys.modules:
        # While it runs, such a test may name any marked test, or with `automark_dependency` any.
        callers = {path_of(item) for item in items if _may_call_depends(item)}
        known = (
            items
            if getattr(sys.modules["pytest_dependency"], "_automark", False)
            else [one for one, _ in marked]
        )
        for path in {*callers, *map(path_of, known)} if callers else ():
            yield path, "@depends"
    files = {item.nodeid.partition("::")[0]: path_of(item) for item in items} if marked else {}
    named = {mark.kwargs["name"]: path_of(item) for item, mark in marked if "name" in mark.kwargs}
    is_ordered_apart = getattr(config.option, "order_scope", None) in ("module", "class")
    for item, mark in marked:
        path = path_of(item)
        yield path, path
        for target in targets_of(mark):
            file = target.partition("::")[0]
            found = (files[name] for name in files if f"/{name}".endswith(f"/{file}"))
            yield from ((path, other) for other in ([named[target]] if target in named else found))
        if mark.name != "dependency":
            has_ordinal = mark.args or "index" in mark.kwargs or "order" in mark.kwargs
            yield path, "@ordered" if has_ordinal and not is_ordered_apart else path


def _may_call_depends(item: Any) -> bool:
    """In its own module, or in a fixture."""
    names = getattr(getattr(item, "module", None), "__dict__", {})
    fixtures = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {}).values()
    codes = (getattr(one.func, "__code__", None) for own in fixtures for one in own)
    in_a_fixture = any(code and "depends" in code.co_names for code in codes)
    return in_a_fixture or "depends" in names or "pytest_dependency" in names
