"""Says which files belong to one part of a lane, so that each belongs to exactly one.

A file goes to a part by a hash of its path, unless the plan puts it elsewhere. So the files that
the plan did not foresee have a part too, and only the exceptions need to be passed on.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Sequence


class PartFiles:
    def __init__(self, setting: str) -> None:
        place, _, exceptions = setting.partition(":")
        self._index, self._count = map(int, place.split("/"))
        self._exceptions = {int(key, 16) for key in exceptions.split(",") if key}

    def owns(self, path: str, folder: str) -> bool:
        key = _key_of(path, folder)
        return (key % self._count == self._index) != (key in self._exceptions)


def part_setting(parts: Sequence[Sequence[str]], index: int, folder: str) -> str:
    """What `PartFiles` needs for `parts[index]`. Their files are named from `folder`."""
    owners = {_key_of(file, folder): n for n, files in enumerate(parts) for file in files}
    count = len(parts)
    exceptions = (key for key, n in owners.items() if (n == index) != (key % count == index))
    return f"{index}/{count}:" + ",".join(f"{key:x}" for key in sorted(exceptions))


def lies_in(argument: str, tests: Sequence[str], folder: str) -> bool:
    """Whether a path or a test id names one of `tests`, or something inside one."""

    def steps(word: str) -> str:
        return absolute(word, folder).replace("::", "/").replace("[", "/") + "/"

    return steps(argument).startswith(tuple(map(steps, tests)))


def absolute(path: str, folder: str) -> str:
    return os.path.normpath(os.path.join(folder, path))


def _key_of(path: str, folder: str) -> int:
    whole = absolute(path, folder)
    # Where a package is installed differs from host to host.
    _, installed, inside = whole.rpartition("-packages/")
    return zlib.crc32(os.fsencode(inside if installed else os.path.relpath(whole, folder)))
