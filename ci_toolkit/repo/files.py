"""Reads text as editors save it, and writes files whole or not at all."""

import codecs
import hashlib
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from ci_toolkit.model.errors import HostError, InputError

STATE_FOLDER = ".ci-toolkit"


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


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into an error for the user."""
    try:
        yield
    except OSError as error:
        raise HostError(
            f"cannot write {path}: {error.strerror}. Check its folder's permissions and free space."
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, with its mode, once it is complete."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        with writing(path):
            target.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as stream:
                yield stream
            with suppress(FileNotFoundError):
                draft.chmod(stat.S_IMODE(target.stat().st_mode))
            draft.replace(target)
    finally:
        with suppress(OSError):
            draft.unlink()


def write_whole(path: Path, data: bytes) -> None:
    with replacing(path) as stream:
        stream.write(data)


def state_folder(root: Path) -> Path:
    """Our folder in the repository, made so that git ignores it."""
    folder = root / STATE_FOLDER
    if not (folder / ".gitignore").exists():
        write_whole(folder / ".gitignore", b"*\n")
    return folder


def shown(path: Path, root: Path) -> str:
    """A path as output gives it: relative to the root where it lies under it."""
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()


@lru_cache(maxsize=1024)
def slug(name: str) -> str:
    """A file name for any text. Different texts get different names, whatever their case."""
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:10]
    return f"{re.sub(r'[^A-Za-z0-9.-]+', '_', name)[-80:].lstrip('._-')}-{digest}"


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
