"""The lasting entries of the compile cache, and the report of their use.

An entry is one file, which is written whole and checks itself. So runs need no lock, a kill leaves
nothing that counts, and to remove an entry at any moment only costs a compile.

The report has one JSON list a line, of a kind, a text and a number:

hit, CACHE                   something did not have to be compiled
miss, CACHE, SECONDS         something was compiled
read, ENTRY                  an entry was used. It is `own/NAME` or `main/NAME`
added, ENTRY, BYTES          on the disk
keyed, NAME                  this product in the run's folder has a safe key
unknown, CACHE VERSION       the framework's private names are not as we expect
unwritable, WHY
"""

from __future__ import annotations

import hashlib
import json
import os
import pickle
import platform
import sys
import zlib
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from ci_toolkit.inside import caching

#: Inductor and Triton fail when they cannot write, so a disk with less than this counts as full.
LEAST_FREE = 512 * 2**20


class Settings(NamedTuple):
    #: The folder to which entries are written, and that of `main`, which is read too.
    own: str
    main: str
    report: str
    #: The folder in which the frameworks work during this run.
    work: str
    #: It keeps apart what has no safe key, in any folder.
    salt: str
    #: The devices' models, and whether they are shared. Autotuning depends on both.
    devices: str
    checkout: str
    #: The frameworks' variables that the user has set.
    theirs: dict[str, str]


class _Real:
    """Tests patch these, and pyfakefs also replaces them in every module's globals."""

    open: Any = staticmethod(open)
    replace, unlink = os.replace, os.unlink
    makedirs, statvfs, stat, urandom = staticmethod(os.makedirs), os.statvfs, os.stat, os.urandom


def settings() -> Settings:
    return _decoded(caching.encoded)


def is_ours(path: object) -> bool:
    """Whether it lies in the run's folder. A folder of the user's or of a test's does not."""
    return str(path).startswith(f"{settings().work}/")


def load(cache: str, *key: object) -> dict[str, bytes]:
    """The files of an entry. It has none if it is missing or damaged."""
    name, given = _name_of(cache, key), settings()
    for side, folder in {"own": given.own, "main": given.main}.items():
        with suppress(OSError, zlib.error), _Real.open(f"{folder}/{name}", "rb") as file:
            files: dict[str, bytes] = pickle.loads(zlib.decompress(file.read()))
            note("read", f"{side}/{name}")
            return files
    return {}


def save(cache: str, *key: object, files: dict[str, bytes], compress: bool = True) -> None:
    name, folder = _name_of(cache, key), settings().own
    draft = draft_of(f"{folder}/{name}")
    try:
        # Its entries are programs, so the folder of the format is private.
        _Real.makedirs(folder.rpartition("/")[0], 0o700, exist_ok=True)
        _Real.makedirs(folder, exist_ok=True)
        if (disk := _Real.statvfs(folder)).f_bavail * disk.f_frsize < LEAST_FREE:
            raise OSError(0, "its disk is full")
        with _Real.open(draft, "wb") as file:
            file.write(zlib.compress(pickle.dumps(files, 4), int(compress)))
        size = _Real.stat(draft).st_blocks * 512
        _Real.replace(draft, f"{folder}/{name}")
        note("added", name, size)
    except OSError as error:
        note("unwritable", error.strerror or str(error))
        with suppress(OSError):
            _Real.unlink(draft)


def note(kind: str, text: str, number: float = 0) -> None:
    with suppress(OSError), _Real.open(settings().report, "ab", buffering=0) as report:
        report.write(f"{json.dumps([kind, text, number])}\n".encode())


def read(path: object) -> bytes:
    with _Real.open(str(path), "rb") as file:
        return file.read()  # type: ignore[no-any-return]


def write_whole(path: str, data: bytes) -> None:
    with _Real.open(draft := draft_of(path), "wb") as file:
        file.write(data)
    _Real.replace(draft, path)


def draft_of(path: str) -> str:
    return f"{path}.{_Real.urandom(6).hex()}.tmp"


def expect(function: Any, *names: str) -> Any:
    """A private function of a framework. Raises TypeError unless its parameters begin so."""
    import inspect

    if tuple(inspect.signature(function).parameters)[: len(names)] != names:
        raise TypeError(f"{function} does not take {names}")
    return function


@lru_cache(None)
def processor() -> str:
    """Code for the CPU may use any instruction that the compiling host had."""
    with suppress(OSError), _Real.open("/proc/cpuinfo") as lines:
        flags = (line for line in lines if line.startswith(("flags", "Features")))
        return f"{platform.machine()} {next(flags, platform.node())}"
    return platform.node()


def interpreter() -> str:
    """What an extension module is built against."""
    return (
        f"{sys.implementation.cache_tag}{sys.abiflags} {platform.machine()} {platform.libc_ver()}"
    )


@lru_cache(None)
def _decoded(text: str) -> Settings:
    return Settings(**json.loads(text))


def _name_of(cache: str, key: object) -> str:
    return f"{cache}-{hashlib.sha256(ascii(key).encode()).hexdigest()[:40]}"
