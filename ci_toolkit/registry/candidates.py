"""Lists the files that may hold a registration."""

import os
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from ci_toolkit.model.config import Registry
from ci_toolkit.model.errors import InputError
from ci_toolkit.repo.generated import is_environment
from ci_toolkit.repo.git import listed_files
from ci_toolkit.repo.globs import file_matcher, is_glob, matcher

_NEVER_TESTS = ("/conftest.py", "/__init__.py")
#: How `git ls-files --stage` begins the entry of a submodule.
_SUBMODULE = "160000 "
_FOREIGN_FOLDERS = {"__pycache__", "node_modules", "site-packages"}


def candidate_files(
    root: Path,
    registry: Registry,
    on_submodule: Callable[[str], None] = lambda folder: None,
    key: str = "[registry] paths",
) -> list[str]:
    """Paths relative to the root, in an order that no locale changes. Errors name `key`."""
    files = {
        file
        for path in registry.paths or (".",)
        for file in _files_at(root, path, on_submodule, key)
    }
    excluded = file_matcher(registry.exclude)

    @cache
    def in_environment(folder: str) -> bool:
        if not folder:
            return False
        return in_environment(os.path.dirname(folder)) or is_environment(f"{root}/{folder}")

    return sorted(
        file
        for file in files
        if not f"/{file}".endswith(_NEVER_TESTS)
        and not excluded(file)
        and not in_environment(file.rpartition("/")[0])
    )


def python_files(root: Path) -> list[str]:
    """All that git does not ignore, also those that cannot hold a registration."""
    return _files_at(root, ".", lambda folder: None, "")


def _files_at(root: Path, path: str, on_submodule: Callable[[str], None], key: str) -> list[str]:
    if is_glob(path) and not (root / path).exists():
        everything = _files_at(root, ".", on_submodule, key)
        if matching := list(filter(matcher([path, f"{path}/**"]), everything)):
            return matching
        raise InputError(f"{key} has {path!r}, which matches no Python file. Correct it.")
    relative = os.path.relpath(root / path, root)
    if (root / path).is_file():
        return [relative]
    if not (root / path).is_dir():
        raise InputError(f"{key} names {path!r}, which is not in {root}. Correct it.")
    prefix = "" if relative == "." else f"{relative}/"
    entries = listed_files(root / path, "-co", "--stage", "--exclude-standard")
    # A tracked file's name follows a tab.
    names = [e.partition("\t")[2] or e for e in entries if e.endswith(".py")]
    files = [prefix + name for name in names]
    for entry in entries:
        folder = prefix + entry.partition("\t")[2]
        if entry.startswith(_SUBMODULE) and (root / folder / ".git").exists():
            on_submodule(f"{folder}/")
            files += _files_at(root, folder, on_submodule, key)
    return files or [prefix + name for name in _walk(root / path)]


def _walk(top: Path) -> Iterator[str]:
    for folder, subfolders, names in os.walk(top):
        subfolders[:] = [s for s in subfolders if s[0] != "." and s not in _FOREIGN_FOLDERS]
        relative = os.path.relpath(folder, top)
        prefix = "" if relative == "." else f"{relative}/"
        yield from (prefix + name for name in names if name.endswith(".py"))
