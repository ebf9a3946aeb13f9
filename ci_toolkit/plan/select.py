"""The first stage of a plan: which items did the user ask for? Pure."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from ci_toolkit.model.errors import InputError, nearest
from ci_toolkit.model.item import Item


def select(items: Sequence[Item], keyword: str | None, paths: Collection[str]) -> list[Item]:
    """With no keyword and no paths, every item."""
    known = {item.path for item in items}
    if unknown := sorted(set(paths) - known):
        raise InputError(f"there is nothing to run at {unknown[0]}. {nearest(unknown[0], known)}")
    wanted = [
        item.id
        for item in items
        if matches_keyword(item.id, keyword or "") and (not paths or item.path in paths)
    ]
    return with_awaited(items, wanted)


def with_awaited(items: Sequence[Item], ids: Collection[str]) -> list[Item]:
    """The items with those ids, and all that they wait for."""
    after = {item.id: item.after for item in items}
    chosen, fresh = set(ids), set(ids)
    while fresh := {other for id in fresh for other in after[id]} - chosen:
        chosen |= fresh
    return [item for item in items if item.id in chosen]


def matches_keyword(name: str, pattern: str) -> bool:
    """The meaning of -k: a part of the name, as text or as a glob."""
    return pattern in name or fnmatchcase(name, f"*{pattern}*")
