"""Reads what a repository's pytest config calls a test, without importing pytest."""

import os
import shlex
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from ci_toolkit.model.errors import InputError
from ci_toolkit.repo.reading import read_config_text

#: The files in the order in which pytest tries them, each with the tables that may hold its keys.
_FILES: dict[str, list[tuple[str, ...]]] = {
    "pytest.toml": [("pytest",), ()],
    ".pytest.toml": [("pytest",), ()],
    "pytest.ini": [("pytest",), ()],
    ".pytest.ini": [("pytest",), ()],
    "pyproject.toml": [("tool", "pytest", "ini_options"), ("tool", "pytest")],
    "tox.ini": [("pytest",)],
    "setup.cfg": [("tool:pytest",)],
}


class PytestNames(NamedTuple):
    """pytest's `python_files`, `python_classes`, `python_functions` and two keys more."""

    files: tuple[str, ...] = ("test_*.py", "*_test.py")
    classes: tuple[str, ...] | None = None
    functions: tuple[str, ...] | None = None
    addopts: tuple[str, ...] = ()
    testpaths: tuple[str, ...] = ()

    def is_test_file(self, path: str) -> bool:
        name = path.rpartition("/")[2]
        return any(
            fnmatchcase(f"/{path}", f"*/{p}") if "/" in p else fnmatchcase(name, p)
            for p in self.files
        )


class PytestConfigs:
    """A monorepo may have a config for each package. The nearest one above a file counts."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._by_folder: dict[str, PytestNames] = {}

    def names_for(self, file: str) -> PytestNames:
        return self.names_in(file.rpartition("/")[0])

    def names_in(self, folder: str) -> PytestNames:
        """`folder` is relative to the root, which is the empty string."""
        if folder not in self._by_folder:
            above = self.names_for(folder) if folder else PytestNames()
            self._by_folder[folder] = _names_in(self._root / folder) or above
        return self._by_folder[folder]


def _names_in(folder: Path) -> PytestNames | None:
    for name, places in _FILES.items():
        if os.access(f"{folder}/{name}", os.R_OK):
            content = _content(folder / name)
            for table in (_table_at(content, place) for place in places):
                if table is not None:
                    given = {key: table.get(f"python_{key}") for key in PytestNames._fields}
                    given |= {key: table.get(key) for key in ("addopts", "testpaths")}
                    return PytestNames(**{key: _words(v) for key, v in given.items() if v})
    return None


def _content(path: Path) -> Mapping[str, Any]:
    """A config that cannot be read counts as empty. pytest itself will say what is wrong."""
    import configparser
    import tomllib

    try:
        if path.suffix == ".toml":
            return tomllib.loads(read_config_text(path))
        parser = configparser.RawConfigParser(strict=False)
        parser.read_string(read_config_text(path))
    except (InputError, tomllib.TOMLDecodeError, configparser.Error):
        return {}
    return {name: dict(parser[name]) for name in parser.sections()}


def _table_at(table: Any, place: tuple[str, ...]) -> Any:
    for key in place:
        table = table[key] if isinstance(table, Mapping) and key in table else None
    return table if isinstance(table, Mapping) else None


def _words(value: object) -> tuple[str, ...]:
    if isinstance(value, list):
        return tuple(map(str, value))
    try:
        return tuple(shlex.split(str(value)))
    except ValueError:
        return tuple(str(value).split())
