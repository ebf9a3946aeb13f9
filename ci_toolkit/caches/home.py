"""The folder that holds the compile cache, and its limit.

2/main/CACHE-DIGEST      2 is the format. `inside/caching/store.py` reads and writes the entries.
2/pr-12/CACHE-DIGEST     A pull request writes only here, and reads those of `main` too.
1/main/CACHE-DIGEST/…    The keys of format 1 could hide an edit. Its files count until they go.
"""

import math
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ci_toolkit.inside.caching.store import LEAST_FREE
from ci_toolkit.model.errors import InputError
from ci_toolkit.repo.paths import CACHE_FORMAT, CACHE_VARIABLE, MAIN_ENTRIES, compile_cache_folder
from ci_toolkit.repo.revision import pull_request_in

LIMIT_VARIABLE = f"{CACHE_VARIABLE}_MB"
MB = 2**20
_DEFAULT_LIMIT_MB = 5120


class File(NamedTuple):
    used_ns: int
    path: str
    #: The bytes of its blocks. The names of a file that has several share them.
    size: int
    cache: str


class Home:
    def __init__(self, env: Mapping[str, str]) -> None:
        self.path = compile_cache_folder(env)
        self.main = self.path / CACHE_FORMAT / MAIN_ENTRIES
        #: Where this run writes.
        number = pull_request_in(env)
        self.own = self.main if number is None else self.main.with_name(f"pr-{number}")
        self.limit = _limit_mb(env.get(LIMIT_VARIABLE) or str(_DEFAULT_LIMIT_MB)) * MB
        self._made: list[Path] = []

    def make(self, folder: Path) -> None:
        """Makes a folder in it. Entries are programs, so it is private. It may raise OSError."""
        needed = {folder, *folder.parents, self.own.parent}
        self._made += sorted(one for one in needed if not one.exists())
        self.own.parent.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(parents=True, exist_ok=True)

    def tidy(self) -> None:
        """Removes the folders that were made in vain, and hides the others from git."""
        for folder in reversed(self._made):
            with suppress(OSError):
                folder.rmdir()
        if not os.path.exists(ignore := self.own.parent / ".gitignore"):
            with suppress(OSError):
                ignore.write_text("*\n")

    def files(self) -> Iterator[File]:
        for side in self.path.glob("[12]/*/"):
            for parent, _, names in os.walk(side):
                top = parent[len(str(side)) + 1 :]
                for name in names:
                    with suppress(OSError):
                        facts = os.lstat(path := f"{parent}/{name}")
                        size, cache = facts.st_blocks * 512, (top or name).partition("-")[0]
                        yield File(facts.st_mtime_ns, path, size // max(facts.st_nlink, 1), cache)

    def trim(self) -> int:
        """Removes the least recently used files that are over the limit. Returns the size left."""
        files = sorted(self.files(), reverse=True)
        size = sum(file.size for file in files)
        free = shutil.disk_usage(self.path).free if files else 0
        room = min(self.limit, size + free - 2 * LEAST_FREE)
        while files and size > room:
            with suppress(OSError):
                os.unlink((file := files.pop()).path)
                size -= file.size
                # A container may have the folder of `main` or of a pull request mounted.
                for folder in Path(file.path).relative_to(self.path).parents[:-3]:
                    os.rmdir(self.path / folder)
        return size


def _limit_mb(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise InputError(f"{LIMIT_VARIABLE} must be a number of megabytes, such as 5120, not {text!r}.")
