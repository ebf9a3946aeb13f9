"""Proposes a lane for each member of a uv workspace that has tests."""

import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ci_toolkit.repo.globs import matcher
from ci_toolkit.repo.reading import read_config_text

_PYTEST = re.compile(r"pytest(?![\w.-])", re.I)


def member_lanes(root: Path, test_files: Sequence[str]) -> dict[str, dict[str, Any]]:
    """By the members' names. Each has its `cwd` and its `uv` table."""
    top = _project(root)
    workspace = top.get("tool", {}).get("uv", {}).get("workspace", {})
    is_member, is_excluded = (
        matcher([glob.removeprefix("./").rstrip("/") for glob in workspace.get(key, ())])
        for key in ("members", "exclude")
    )
    folders = {str(folder) for file in test_files for folder in Path(file).parents} - {"."}
    lanes = {}
    for folder in sorted(one for one in folders if is_member(one) and not is_excluded(one)):
        member = _project(root / folder)
        if name := member.get("project", {}).get("name"):
            uv = {"package": name} | ({"frozen": True} if (root / "uv.lock").exists() else {})
            lanes[name] = {"cwd": folder, "uv": uv | _source_of_pytest(member, top)}
    return lanes


def _project(folder: Path) -> Mapping[str, Any]:
    """A file that cannot be read counts as empty. uv itself will say what is wrong."""
    path = folder / "pyproject.toml"
    try:
        return tomllib.loads(read_config_text(path)) if path.is_file() else {}
    except ValueError:
        return {}


def _source_of_pytest(member: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, list[str]]:
    """uv also takes a group from the workspace's root, if the member has none of that name."""
    groups = top.get("dependency-groups", {}) | member.get("dependency-groups", {})
    lists = (
        ("groups", member.get("dependency-groups", {})),
        ("extras", member["project"].get("optional-dependencies", {})),
        ("groups", groups),
    )
    found = ({key: [name]} for key, tables in lists for name in _with_pytest(tables))
    is_there = any(map(_PYTEST.match, member["project"].get("dependencies", ())))
    return {} if is_there else next(found, {"with": ["pytest"]})


def _with_pytest(lists: Mapping[str, Sequence[object]]) -> Iterator[str]:
    return (name for name, own in lists.items() if any(_PYTEST.match(str(one)) for one in own))
