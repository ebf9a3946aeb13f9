"""Lists the files that may hold a registration."""

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from ci_toolkit.model.config import Registry
from ci_toolkit.model.errors import InputError
from ci_toolkit.repo.git import git
from ci_toolkit.repo.globs import file_matcher, is_glob, matcher

_NEVER_TESTS = ("/conftest.py", "/__init__.py")
_FOREIGN_FOLDERS = {"__pycache__", "node_modules", "site-packages"}


def candidate_files(root: Path, registry: Registry) -> list[str]:
    """Paths relative to the root, in an order that no locale changes."""
    files = {file for path in registry.paths or (".",) for file in _files_at(root, path)}
    excluded = file_matcher(registry.exclude)

    @cache
    def in_environment(folder: str) -> bool:
        if not folder:
            return False
        return in_environment(os.path.dirname(folder)) or (root / folder / "pyvenv.cfg").exists()

    return sorted(
        file
        for file in files
        if not f"/{file}".endswith(_NEVER_TESTS)
        and not excluded(file)
        and not in_environment(file.rpartition("/")[0])
    )


def _files_at(root: Path, path: str) -> list[str]:
    if is_glob(path) and not (root / path).exists():
        return list(filter(matcher([path, f"{path}/**"]), _files_at(root, ".")))
    relative = os.path.relpath(root / path, root)
    if (root / path).is_file():
        return [relative]
    if not (root / path).is_dir():
        raise InputError(f"[registry] paths names {path!r}, which is not in {root}. Correct it.")
    listing = git(root / path, "ls-files", "-z", "-co", "--exclude-standard", "--", "*.py")
    names = listing.split("\0")[:-1] if listing else _walk(root / path)
    prefix = "" if relative == "." else f"{relative}/"
    return [prefix + name for name in names]


def _walk(top: Path) -> Iterator[str]:
    for folder, subfolders, names in os.walk(top):
        subfolders[:] = [s for s in subfolders if s[0] != "." and s not in _FOREIGN_FOLDERS]
        relative = os.path.relpath(folder, top)
        prefix = "" if relative == "." else f"{relative}/"
        yield from (prefix + name for name in names if name.endswith(".py"))
