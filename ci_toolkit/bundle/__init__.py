"""Packs a build with its tests: a zip that is the same, byte for byte, for the same input."""

from ci_toolkit.bundle.archive import write_zip
from ci_toolkit.bundle.entries import Entry, list_entries

__all__ = ["Entry", "list_entries", "write_zip"]
