"""Ends a process whose modules are not torn down, without losing what it has written."""

from __future__ import annotations

import atexit
import gc
import io
import os
import sys
from contextlib import suppress

from ci_toolkit.inside.keeping import libc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

#: Their files are complete only once closed.
_COMPRESSORS = ("gzip", "bz2", "lzma")
frozen_streams: list[Any] = []
#: The process is a fork for one file, and the one that it was forked from ends in the usual way.
skips_teardown = False


def freeze() -> None:
    """Takes all objects so far out of the collector's sight."""
    frozen_streams.extend(open_streams())
    gc.freeze()


def exit_without_teardown(status: int) -> NoReturn:
    """Do all that the interpreter does at exit, up to the teardown of modules."""
    if threading := sys.modules.get("threading"):
        threading._shutdown()
    atexit._run_exitfuncs()
    flush_streams()
    libc.flush_c_streams()
    os._exit(status & 0xFF)


def flush_streams() -> None:
    """Teardown would not reach a stream that a frozen object holds."""
    streams = open_streams() + frozen_streams
    streams.sort(key=_distance_from_disk, reverse=True)
    streams += [sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__]
    for stream in streams:
        with suppress(Exception):
            stream.flush()
            if type(stream).__module__ in _COMPRESSORS:
                stream.close()


def _distance_from_disk(stream: object) -> int:
    return 2 if isinstance(stream, io.TextIOBase) else type(stream).__module__ in _COMPRESSORS


def open_streams() -> list[Any]:
    """The open streams among the objects that are not frozen."""
    stream = io.IOBase.__mro__[1]  # The concrete base, for which the check is much quicker.
    return [found for found in gc.get_objects() if issubclass(type(found), stream)]
