"""The folder in which the frameworks compile during one run, and its salt.

A process that we have not patched finds its entries there by a key that leaves some code out. So
the folder is kept only if there was such a process, as one archive, and only for the same code.
"""

import fcntl
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ci_toolkit.caches.table import CACHES
from ci_toolkit.model.caches import SALT_PREFIX
from ci_toolkit.repo.writing import drafting

#: Gives the digest of the code, if it is known and has not changed since the time that is given.
CodeDigest = Callable[[int | None], str | None]
_REPORT = "report"


class WorkFolder:
    def __init__(self, parent: Path, archives: Sequence[Path], code: CodeDigest) -> None:
        """It starts from the first of the `archives` that was made for this code."""
        self._code, self._began_ns = code, time.time_ns()
        _remove_those_of_killed_runs(parent)
        restored = (self._restored(parent, one) for one in archives if os.path.exists(one))
        self.path = next(filter(None, restored), None) or Path(
            tempfile.mkdtemp("", SALT_PREFIX, parent)
        )
        self.report = self.path / _REPORT
        self._products = set(self._all_products())
        self._lock = os.open(self.path, os.O_RDONLY)
        with suppress(OSError):
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        self.report.touch()

    def unpatched(self, keyed: Collection[str]) -> dict[str, bool]:
        """The caches with products under their own key, and whether any of those is new."""
        found: dict[str, bool] = {}
        for name, path in self._all_products():
            if path.parent.name not in keyed:
                found[name] = found.get(name, False) or (name, path) not in self._products
        return found

    def keep(self, archive: Path) -> int:
        """Returns the archive's bytes, or 0 if the code is not known. It may raise OSError."""
        import zipfile

        if not (digest := self._code(self._began_ns)):
            return 0
        with (
            drafting(archive) as draft,
            zipfile.ZipFile(draft, "w", strict_timestamps=False) as zipped,
        ):
            zipped.comment = json.dumps([digest, str(self.path)]).encode()
            for path in self.path.glob("*/**/*"):
                if path.is_file() and _is_finished(path):
                    zipped.write(path, path.relative_to(self.path), zipfile.ZIP_DEFLATED, 1)
        return archive.stat().st_blocks * 512

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._lock)

    def _restored(self, parent: Path, archive: Path) -> Path | None:
        """Triton's entries hold their own path. If another run has that folder, this is cold."""
        import zipfile
        import zlib

        damage = (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error)
        with suppress(*damage), zipfile.ZipFile(archive) as zipped:
            digest, place = json.loads(zipped.comment)
            if (path := Path(place)).parent == parent and digest == self._code(None):
                path.mkdir(0o700)
                try:
                    zipped.extractall(path)
                except damage:
                    shutil.rmtree(path)
                    raise
                return path
        return None

    def _all_products(self) -> Iterator[tuple[str, Path]]:
        for cache in CACHES:
            yield from (
                (cache.name, one) for one in self.path.glob(f"*/{cache.name}/{cache.products}")
            )


def _remove_those_of_killed_runs(parent: Path) -> None:
    """A run makes its report only once it holds the lock."""
    for folder in parent.glob(f"{SALT_PREFIX}*"):
        with suppress(OSError):
            (folder / _REPORT).stat()
            lock = os.open(folder, os.O_RDONLY)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
            finally:
                os.close(lock)


def _is_finished(path: Path) -> bool:
    """A test may have been killed while it compiled. A linker writes the head last."""
    if path.suffix not in (".so", ".o"):
        return path.suffix not in (".tmp", ".lock") and not path.parent.name.startswith("tmp.pid_")
    with path.open("rb") as file:
        return any(file.read(4))
