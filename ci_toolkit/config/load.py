"""Finds the config above a folder, and applies what its tables inherit."""

import re
from fnmatch import fnmatchcase
from functools import reduce
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from ci_toolkit.config.document import Document
from ci_toolkit.config.presets import PRESETS
from ci_toolkit.model.config import Config, Settings, SuiteGlob, is_suite_glob, layered
from ci_toolkit.model.errors import nearest
from ci_toolkit.repo.reading import read_text

#: The program is spelled with a hyphen and the package with an underscore, so people write both.
_OUR_NAME = re.compile(r"ci[-_]?toolkit", re.I)
_RUNNABLE = ("suites", "lanes", "pipelines")
_NO_CONFIG = msgspec.convert({"containers": PRESETS}, Settings)


def load_config(start: Path | None = None) -> Config:
    """The config of the repository that holds `start` (default: the current folder)."""
    start = (start or Path.cwd()).resolve()
    for folder in (start, *start.parents):
        if document := _document_in(folder):
            return _config(folder, document)
        if (folder / ".git").exists():
            return Config(folder, _NO_CONFIG)
    return Config(start, _NO_CONFIG)


def settings_of(table: dict[str, Any]) -> Settings:
    """For a config that has only suites, and is known to be valid."""
    return _with_globs(msgspec.convert(with_defaults(table), Settings), table)


def with_defaults(table: dict[str, Any]) -> dict[str, Any]:
    """A config's tables, with each suite on top of [defaults] and of the globs that match it."""
    suites = table.get("suites", {})

    def below(name: str) -> dict[str, Any]:
        globs = (
            own for glob, own in suites.items() if is_suite_glob(glob) and fnmatchcase(name, glob)
        )
        return reduce(layered, () if is_suite_glob(name) else globs, table.get("defaults", {}))

    return table | {"suites": {name: layered(below(name), own) for name, own in suites.items()}}


def _with_globs(settings: Settings, table: dict[str, Any]) -> Settings:
    suites = {
        name: SuiteGlob(**asdict(suite), own=table["suites"][name])
        if is_suite_glob(name)
        else suite
        for name, suite in settings.suites.items()
    }
    return replace(settings, suites=suites)


def _document_in(folder: Path) -> Document | None:
    if (own := folder / "ci.toml").is_file():
        return Document(own)
    shared = folder / "pyproject.toml"
    if not shared.is_file() or not _OUR_NAME.search(read_text(shared)):
        return None
    whole = Document(shared)
    tools = whole.table.get("tool")
    names = [name for name in tools if _OUR_NAME.fullmatch(name)] if isinstance(tools, dict) else []
    if len(names) > 1:
        whole.fail(("tool", names[1]), f"[tool.{names[0]}] is here too. Move all keys into one.")
    return Document(shared, under=("tool", names[0])) if names else None


def _config(root: Path, document: Document) -> Config:
    # Checked as written first, so that a fault is reported where it stands.
    document.convert(document.table, Settings)
    lanes = {name: _extended(document, [name]) for name in document.table.get("lanes", {})}
    written = {
        f"{kind}.{name}": tuple(keys)
        for kind in _RUNNABLE
        for name, keys in (document.table | {"lanes": lanes}).get(kind, {}).items()
    }
    # Its default is 1 too, so only here can packing tell whether jobs_per_device was set.
    for own in (document.table.get("defaults", {}), *document.table.get("suites", {}).values()):
        if "jobs_per_device" in own:
            own.setdefault("max_sharers", own["jobs_per_device"])
    table = with_defaults(document.table) | {"lanes": lanes}
    containers: dict[str, Any] = {name: {} for name in PRESETS} | table.get("containers", {})
    presets = PRESETS | {
        name: preset | {"backend": name}
        for name, own in table.get("backends", {}).items()
        for preset in PRESETS.values()
        if own.get("like", "").replace("amd", "rocm") == preset["backend"]
    }
    table["containers"] = {
        name: layered(presets.get(own.get("preset", name), {}), own)
        for name, own in containers.items()
    }
    settings = document.convert(table, Settings)
    for kind in _RUNNABLE:
        for name, own in table.get(kind, {}).items():
            if own.get("container") and own["container"] not in containers:
                advice = nearest(own["container"], containers)
                document.fail((kind, name, "container"), f"there is no such container. {advice}")
    return Config(root, _with_globs(settings, document.table), document.path, written=written)


def _extended(document: Document, chain: list[str]) -> dict[str, Any]:
    """The last lane of `chain`, on top of the lanes that it extends."""
    lanes = document.table["lanes"]
    own: dict[str, Any] = lanes[chain[-1]]
    if (parent := own.get("extends")) is None:
        return own
    place = ("lanes", chain[-1], "extends")
    if parent not in lanes:
        document.fail(place, f"there is no lane {parent!r}. {nearest(parent, lanes)}")
    if parent in chain:
        document.fail(place, f"{' extends '.join([*chain, parent])}. Break the cycle.")
    return layered(_extended(document, [*chain, parent]) | {"template": False}, own)
