"""Gives ccache a folder in the compile cache. It finds its own damaged entries."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ci_toolkit.caches.home import Home
from ci_toolkit.inside.caching.store import processor
from ci_toolkit.model.caches import IN_CONTAINERS, Default
from ci_toolkit.model.job import Step
from ci_toolkit.reuse.checkout import digest_of

NAME, VARIABLE = "ccache", "CCACHE_DIR"
#: In direct mode, it misses a new header that hides the one that was used.
WITHOUT_DIRECT_MODE = Default("CCACHE_NODIRECT", "1")
_LAUNCHERS = [f"CMAKE_{name}_COMPILER_LAUNCHER" for name in ("C", "CXX", "CUDA", "HIP")]


class Ccache:
    def __init__(self, home: Home, in_container: bool) -> None:
        """It may raise OSError."""
        # Some releases hash `-march=native` as that word. A container may write as root.
        name = f"{NAME}-{digest_of(processor().encode())[:12]}{'-container' * in_container}"
        self._folder, self._mains = home.own / name, home.main / name
        home.make(self._folder)
        if in_container:
            self._folder.chmod(0o777)
        # ccache reads one folder, and replaces a file by renaming. So links cost main nothing.
        for entry in _entries(self._mains) if home.own != home.main else ():
            with suppress(OSError):
                (self._folder / entry).parent.mkdir(parents=True, exist_ok=True)
                os.link(self._mains / entry, self._folder / entry)
        self._before = set(_entries(self._folder))

    def default(self, step: Step, root: Path) -> Default:
        # torch finds ccache by itself, and CMake must be told.
        is_installed = not step.workspace and shutil.which(NAME, path=step.env.get("PATH"))
        settings = {
            "CCACHE_COMPILERCHECK": "content",
            "CCACHE_NOHASHDIR": "1",
            "CCACHE_BASEDIR": step.workspace or str(root),
            **(dict.fromkeys(_LAUNCHERS, NAME) if is_installed else {}),
        }
        seen = f"{IN_CONTAINERS}/{self._folder.name}" if step.workspace else str(self._folder)
        return Default(VARIABLE, seen, settings)

    def close(self) -> int:
        """Takes the links to main's entries away. Returns the bytes that were added."""
        added = 0
        for entry in _entries(self._folder):
            with suppress(OSError):
                facts = (self._folder / entry).stat()
                added += 0 if entry in self._before else facts.st_blocks * 512
                if self._folder != self._mains and (self._mains / entry).samefile(
                    self._folder / entry
                ):
                    (self._folder / entry).unlink()
        return added


def _entries(folder: Path) -> Iterator[Path]:
    """Its counters and locks have short names."""
    paths = (path for path in folder.glob("?/**/*") if len(path.name) > 20)
    return (path.relative_to(folder) for path in paths)
