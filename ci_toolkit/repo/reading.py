"""Reads files as editors and CI systems save them."""

import codecs
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import webencodings

from ci_toolkit.model.errors import InputError

#: Older Windows editors save an accent as one byte, which is not valid UTF-8.
_AS_WINDOWS_1252 = "ci-toolkit-windows-1252"
codecs.register_error(
    _AS_WINDOWS_1252,
    lambda e: (e.object[e.start : e.end].decode("cp1252", "replace"), e.end),  # type: ignore[union-attr]
)


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from error


def read_text(path: Path) -> str:
    return decode(read_bytes(path))


def read_config_text(path: Path) -> str:
    """With every line ending as a newline, which TOML and INI readers need."""
    return read_text(path).replace("\r\n", "\n").replace("\r", "\n")


def decode(data: bytes) -> str:
    """UTF-8, or what a byte order mark says."""
    return str(webencodings.decode(data, "utf-8", _AS_WINDOWS_1252)[0])


def as_utf8(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """The same for a stream of any length."""
    return map(str.encode, webencodings.iter_decode(blocks, "utf-8")[0])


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
