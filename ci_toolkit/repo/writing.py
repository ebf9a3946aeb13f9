"""Writes files whole or not at all, and turns a failure into an error for the user."""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ci_toolkit.model.errors import HostError, InputError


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
def drafting(path: Path) -> Iterator[Path]:
    """A hidden path, whose file takes the place of `path` if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Hosts that share the folder may have the same pid, so the draft's name is random.
    draft = path.with_name(f".{path.name.lstrip('.')}.{os.urandom(6).hex()}.tmp")
    try:
        yield draft
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, with its mode, once it is complete."""
    target = Path(os.path.realpath(path))
    with writing(path), drafting(target) as draft:
        with draft.open("wb") as stream:
            yield stream
        with suppress(FileNotFoundError):
            draft.chmod(stat.S_IMODE(target.stat().st_mode))


def write_whole(path: Path, data: bytes) -> None:
    with replacing(path) as stream:
        stream.write(data)


def lock_alone(descriptor: int, if_taken: str) -> None:
    """Locks a file or folder until it is closed. `if_taken` is the error if another process has."""
    with suppress(OSError):  # Some shared file systems have no locks.
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(if_taken) from None
