"""Finds the config above a folder, and applies what its tables inherit."""

from pathlib import Path
from typing import Any

from ci_toolkit.config.document import Document
from ci_toolkit.model.config import Config, Settings
from ci_toolkit.repo.files import read_text


def load_config(start: Path | None = None) -> Config:
    """The config of the repository that holds `start` (default: the current folder)."""
    start = (start or Path.cwd()).resolve()
    for folder in (start, *start.parents):
        if document := _document_in(folder):
            return Config(folder, _settings(document), document.path)
        if (folder / ".git").exists():
            return Config(folder)
    return Config(start)


def _document_in(folder: Path) -> Document | None:
    if (own := folder / "ci.toml").is_file():
        return Document(own)
    shared = folder / "pyproject.toml"
    if shared.is_file() and "ci_toolkit" in read_text(shared):
        document = Document(shared, under=("tool", "ci_toolkit"))
        return document if document.present else None
    return None


def _settings(document: Document) -> Settings:
    # Checked as written first, so that a fault is reported where it stands.
    document.convert(document.table, Settings)
    table = dict(document.table)
    defaults = table.get("defaults", {})
    table["suites"] = {name: _over(defaults, own) for name, own in table.get("suites", {}).items()}
    return document.convert(table, Settings)


def _over(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """`own` on top of `base`. Tables merge key by key; lists and values replace."""
    merged = dict(base)
    for key, value in own.items():
        inherited = merged.get(key)
        both_tables = isinstance(value, dict) and isinstance(inherited, dict)
        merged[key] = _over(merged[key], value) if both_tables else value
    return merged
