"""The command lines of a lane."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from ci_toolkit.config.document import Document
from ci_toolkit.model.config import Lane, Locked, Uv
from ci_toolkit.model.errors import InputError


def pytest_command(lane: Lane, python: str, more: Sequence[str]) -> list[str]:
    """With `python` set, uv only installs: `uv run` would undo a locked variant."""
    if lane.uv and not lane.python:
        uv = lane.uv
        chosen = [
            *_each("--group", uv.groups),
            *_each("--extra", uv.extras),
            *_each("--with", uv.pins),
        ]
        start = ["uv", "run", *_project(uv), *chosen, "pytest"]
    else:
        start = [python, "-m", "pytest"]
    markers = ["-m", lane.markers] if lane.markers else []
    ignored = [f"--ignore={path}" for path in lane.ignore]
    return [*start, *lane.tests, *markers, *lane.args, *ignored, *more]


def setup_commands(lane: Lane, python: str, root: Path) -> list[str]:
    """Shell commands, in order."""
    commands = []
    if sync := lane.sync:
        chosen = [*_each("--group", sync.groups), *_each("--extra", sync.extras)]
        left_out = _each("--no-install-package", sync.no_install)
        commands.append(shlex.join(["uv", "sync", *_project(lane.uv or Uv()), *chosen, *left_out]))
    if locked := lane.locked:
        target = ["--python", python] if lane.python else []
        pin = f"{locked.package}=={_locked_version(locked, root)}"
        words = [
            *("uv", "pip", "install", *target, pin),
            *_each("--default-index", [locked.index]),
            *_each("--index", locked.extra_indexes),
            *_each("--index-strategy", [locked.index_strategy]),
        ]
        commands.append(" ".join(map(_quoted_but_variables, words)))
    return [*commands, *lane.setup]


def _project(uv: Uv) -> list[str]:
    return [*_each("--package", [uv.package]), *(["--frozen"] if uv.frozen else [])]


def _each(flag: str, values: Sequence[str | None]) -> list[str]:
    return [word for value in values if value for word in (flag, value)]


def _quoted_but_variables(word: str) -> str:
    """${NAME} is left to the shell, so an index's credentials stay out of every plan and log."""
    pieces = re.split(r"\$\{(\w+)\}", word)
    return "".join(f'"${{{p}:?}}"' if n % 2 else p and shlex.quote(p) for n, p in enumerate(pieces))


def _locked_version(locked: Locked, root: Path) -> str:
    def normal(name: object) -> str:
        return re.sub(r"[-_.]+", "-", str(name)).lower()

    entries = Document(root / locked.lock_file).table.get("package", [])
    ours = (
        e
        for e in entries
        if isinstance(e, dict) and normal(e.get("name")) == normal(locked.package)
    )
    versions = sorted({str(entry.get("version")) for entry in ours})
    wanted = [version for version in versions if version.endswith(locked.variant)]
    if len(wanted) != 1:
        raise InputError(
            f"{root / locked.lock_file} must lock exactly one {locked.package} that ends in "
            f"{locked.variant}, but it has: {', '.join(versions) or 'none at all'}. Lock it again."
        )
    return wanted[0]
