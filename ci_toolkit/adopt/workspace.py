"""Proposes a lane for each member of a uv workspace that has tests."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct, ValidationError, convert, field

from ci_toolkit.config.document import Document
from ci_toolkit.model.errors import InputError
from ci_toolkit.repo.globs import matcher
from ci_toolkit.repo.reading import read_text

_PYTEST = re.compile(r"pytest(?![\w.-])", re.I)


class _Workspace(Struct):
    members: list[str] = []
    exclude: list[str] = []


class _Uv(Struct):
    workspace: _Workspace = field(default_factory=_Workspace)


class _Tools(Struct):
    uv: _Uv = field(default_factory=_Uv)


class _Package(Struct, rename="kebab"):
    name: str = ""
    dependencies: list[str] = []
    optional_dependencies: dict[str, list[object]] = {}


class _PyProject(Struct, rename="kebab"):
    project: _Package = field(default_factory=_Package)
    dependency_groups: dict[str, list[object]] = {}
    tool: _Tools = field(default_factory=_Tools)


def member_lanes(root: Path, test_files: Sequence[str]) -> dict[str, dict[str, Any]]:
    """By the members' names. Each has its `cwd` and its `uv` table."""
    if not ((path := root / "pyproject.toml").is_file() and "workspace" in read_text(path)):
        return {}
    top, frozen = _read(root), {"frozen": True} if (root / "uv.lock").exists() else {}
    workspace = top.tool.uv.workspace
    is_member, is_excluded = (
        matcher([glob.removeprefix("./").rstrip("/") for glob in globs])
        for globs in (workspace.members, workspace.exclude)
    )
    folders = {str(folder) for file in test_files for folder in Path(file).parents} - {"."}
    lanes = {}
    for folder in sorted(one for one in folders if is_member(one) and not is_excluded(one)):
        member = _read(root / folder)
        if name := member.project.name:
            uv = {"package": name, **frozen, **_source_of_pytest(member, top)}
            lanes[name] = {"cwd": folder, "uv": uv}
    return lanes


def _read(folder: Path) -> _PyProject:
    if not (path := folder / "pyproject.toml").is_file():
        return _PyProject()
    try:
        return convert(Document(path).table, _PyProject)
    except ValidationError as error:
        raise InputError(f"{path}: {error}. Correct that value.") from error


def _source_of_pytest(member: _PyProject, top: _PyProject) -> dict[str, list[str]]:
    """uv also takes a group from the workspace's root, if the member has none of that name."""
    if _has_pytest(member.project.dependencies):
        return {}
    places = (
        ("groups", member.dependency_groups),
        ("extras", member.project.optional_dependencies),
        ("groups", top.dependency_groups | member.dependency_groups),
    )
    found = ({key: [name]} for key, lists in places for name in lists if _has_pytest(lists[name]))
    return next(found, {"with": ["pytest"]})


def _has_pytest(requirements: Sequence[object]) -> bool:
    return any(_PYTEST.match(str(one)) for one in requirements)
