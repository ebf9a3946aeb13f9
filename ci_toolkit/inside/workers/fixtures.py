"""Names the fixtures that outlive a test, so that their tests can be scheduled together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ci_toolkit.inside.probing.selection import path_of

_ACROSS_FILES = ("session", "package")


def name_of(fixture: Any, item: Any) -> str:
    """The name of the instance that this item uses."""
    owners = {"module": path_of(item), "class": item.parent.nodeid}
    owner = owners.get(fixture.scope, fixture.baseid)
    return f"{fixture.scope} {owner} {fixture.argname} {_parameter(item, fixture.argname)}"


def users_of(items: Sequence[Any]) -> list[tuple[list[str], list[int]]]:
    """Each set of wide fixtures, with the positions of the items that use it."""
    found: dict[tuple[str, ...], list[int]] = {}
    for position, item in enumerate(items):
        used = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {}).values()
        if names := tuple(name_of(own[-1], item) for own in used if own[-1].scope != "function"):
            found.setdefault(names, []).append(position)
    return [(list(names), positions) for names, positions in found.items()]


def parameters_of(items: Sequence[Any]) -> list[str]:
    """For each item, the parameters by which pytest groups it with the tests of other files."""
    found = []
    for item in items:
        scopes = getattr(getattr(item, "callspec", None), "_arg2scope", {})
        names = sorted(name for name, scope in scopes.items() if scope.value in _ACROSS_FILES)
        found.append(" ".join(f"{name}={_parameter(item, name)}" for name in names))
    return found if any(found) else []


def _parameter(item: Any, name: str) -> str:
    """Its value if that is a plain one, since another object may be slow to describe."""
    spec = getattr(item, "callspec", None)
    if not spec or name not in spec.params:
        return ""
    value = spec.params[name]
    return repr(value)[:200] if type(value) in (str, int, bool) else f"#{spec.indices[name]}"
