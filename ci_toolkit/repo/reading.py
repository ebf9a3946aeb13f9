"""Reads files as editors and CI systems save them."""

import codecs
import os
from pathlib import Path

from ci_toolkit.model.errors import InputError


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from error


def read_text(path: Path) -> str:
    return decode(read_bytes(path))


def decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def tail(path: Path, lines: int, most_bytes: int = 64 * 1024) -> str:
    """The last lines of a log of any size, or nothing if it cannot be read."""
    try:
        with path.open("rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - most_bytes, 0))
            text = log.read(most_bytes).decode(errors="replace")
    except OSError:
        return ""
    # Of a line that a progress bar redrew, keep the last state.
    last = text.rstrip("\r\n").split("\n")[-lines:]
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in last)
