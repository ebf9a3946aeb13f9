"""The folder that holds all the compile caches, and its limit.

1/main/jax-DIGEST        1 is the format. DIGEST stands for what keeps entries apart.
1/pr-12/jax-DIGEST       A pull request has its own folders, and copies from those of `main`.
"""

import math
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ci_toolkit.caches.folder import Files, files_in, remove, unused
from ci_toolkit.model.errors import InputError
from ci_toolkit.repo.paths import CACHE_VARIABLE, compile_cache_folder
from ci_toolkit.repo.revision import pull_request_in

FORMAT = "1"
LIMIT_VARIABLE = f"{CACHE_VARIABLE}_MB"
MB = 2**20
_DEFAULT_LIMIT_MB = 5120
#: Inductor and Triton fail when they cannot write, so a disk with less than this counts as full.
_LEAST_FREE = 512 * MB
_MAIN = "main"


class Home:
    def __init__(self, env: Mapping[str, str]) -> None:
        self.path = compile_cache_folder(env)
        self.main = self.path / FORMAT / _MAIN
        #: Where this run writes.
        number = pull_request_in(env)
        self.own = self.main if number is None else self.path / FORMAT / f"pr-{number}"
        self.limit = _limit_mb(env.get(LIMIT_VARIABLE) or str(_DEFAULT_LIMIT_MB)) * MB

    def make(self) -> None:
        """Its entries are programs, so it is private. It may raise OSError."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        self.own.mkdir(parents=True, exist_ok=True)
        if not (ignore := self.path / FORMAT / ".gitignore").exists():
            ignore.write_text("*\n")

    def is_full(self) -> bool:
        return shutil.disk_usage(self.path).free < _LEAST_FREE

    def contents(self) -> dict[Path, Files]:
        return {folder: files_in(folder) for folder in (self.path / FORMAT).glob("*/*/")}

    def trim(self) -> int:
        """Removes the least recently used files that are over the limit. Returns the size left."""
        contents, doomed = self.contents(), dict[Path, list[str]]()
        size = sum(map(size_of, contents.values()))
        excess = size - min(self.limit, size + shutil.disk_usage(self.path).free - 2 * _LEAST_FREE)
        by_use = sorted(
            (max(facts.st_atime_ns, facts.st_mtime_ns), name, folder)
            for folder, files in (contents.items() if excess > 0 else ())
            if self._may_trim(folder)
            for name, facts in files.items()
        )
        for _, name, folder in by_use:
            if excess > 0:
                doomed.setdefault(folder, []).append(name)
                excess -= contents[folder][name].st_size
        for folder, names in doomed.items():
            with unused(folder) as is_unused:
                gone = (name for name in names if is_unused and remove(folder, name))
                size -= sum(contents[folder][name].st_size for name in gone)
            with suppress(OSError):
                os.rmdir(folder.parent)
        return size

    def _may_trim(self, folder: Path) -> bool:
        if folder.parent == self.main != self.own:
            return False
        with unused(folder) as is_unused:
            return is_unused


def size_of(files: Files) -> int:
    return sum(facts.st_size for facts in files.values())


def _limit_mb(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise InputError(f"{LIMIT_VARIABLE} must be a number of megabytes, such as 5120, not {text!r}.")
