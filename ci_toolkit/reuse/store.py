"""The folder of passes. Every file is written whole and never changed, so folders merge by copying.

1/jobs/JOB/TIME.pass, 1/jobs/JOB/TIME.failed     JOB is a digest of its name
1/trees/DIGEST, 1/outlines/DIGEST.2              what passes refer to

1 is the store's format, and 2 that of an outline. Files are gzipped, and one that fails its
checksum counts as missing.
"""

import gzip
import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TypeVar

import msgspec

from ci_toolkit.repo.paths import STATE_FOLDER
from ci_toolkit.repo.writing import drafting
from ci_toolkit.reuse.checkout import Tree, digest_of
from ci_toolkit.reuse.outline import Outline
from ci_toolkit.reuse.trace import Trace

T = TypeVar("T")

VARIABLE = "CI_TOOLKIT_PASSES"
FORMAT = 1
KEPT_PER_JOB = 6
MOST_BYTES = 2**28
_GZIP = 31


class Pass(msgspec.Struct, frozen=True, kw_only=True):
    job: str
    run_id: str
    commit: str
    tree: str
    environment: dict[str, str]
    variables: list[str]
    #: The digests of the paths that it used and that are not in its tree.
    others: dict[str, str] = {}
    trace: Trace | None = None
    #: Why it has no trace.
    untraced: str = ""
    #: The tree of the ignored files that were there, as `Checkout.ignored` chooses them.
    ignored: str = ""
    #: How long the job took.
    seconds: float = 0


def folder_for(root: Path) -> Path:
    return Path(os.environ.get(VARIABLE) or root / STATE_FOLDER / "passes").absolute()


def stamp(age: float = 0) -> str:
    return f"{datetime.now(UTC) - timedelta(seconds=age):%Y%m%dT%H%M%S.%f}"


class Store:
    def __init__(self, folder: Path, max_age: float) -> None:
        self._folder = f"{folder}/{FORMAT}"
        self._oldest = stamp(max_age)
        self._max_age = max_age

    def passes(self, job: str) -> Iterator[Pass | str]:
        """Newest first. A text ends the list, and says why no older pass counts."""
        folder = self._job_folder(job)
        for name in self._names(folder):
            if name.endswith(".failed"):
                yield "it did not pass last time"
                return
            if name < self._oldest:
                yield "its last pass is older than max_age"
                return
            if (found := self._decoded(f"{folder}/{name}", Pass)) and found.job == job:
                yield found

    def add(self, found: Pass, ended: str) -> None:
        path = f"{self._job_folder(found.job)}/{ended}-{os.urandom(4).hex()}.pass"
        self._write(path, msgspec.json.encode(found))

    def add_failure(self, job: str) -> None:
        self._write(f"{self._job_folder(job)}/{stamp()}-{os.urandom(4).hex()}.failed", b"")

    def is_read_only(self, job: str) -> bool:
        folder = self._job_folder(job)
        return os.path.isdir(folder) and not os.access(folder, os.W_OK)

    def remove_passes(self, job: str) -> None:
        """A full disk has no room for a failure, but lets its job's passes go."""
        for name in reversed(self._names(folder := self._job_folder(job))):
            os.unlink(f"{folder}/{name}")

    def tree(self, digest: str) -> Tree | None:
        data = self._read(f"{self._folder}/trees/{digest}")
        return Tree.decoded(data) if data and digest_of(data) == digest else None

    def add_tree(self, tree: Tree) -> None:
        self._write(f"{self._folder}/trees/{tree.digest}", tree.encoded)

    def outline(self, digest: str) -> Outline | None:
        return self._decoded(f"{self._folder}/outlines/{digest}.2", Outline)

    def keep_outline(self, digest: str, new: Outline | None) -> None:
        """A pass refers to it, so it must not look old."""
        path = f"{self._folder}/outlines/{digest}.2"
        if new:
            self._write(path, msgspec.json.encode(new))
        else:
            with suppress(OSError):
                os.utime(path)

    def prune(self) -> None:
        """A failure is removed only with all that came before it, or an old pass would count."""
        doomed, sized = [], []
        for job in self._names(f"{self._folder}/jobs"):
            names = self._names(folder := f"{self._folder}/jobs/{job}")
            failed = next((n for n, name in enumerate(names) if name.endswith(".failed")), None)
            for place, name in reversed(list(enumerate(names))):
                is_void = failed is not None and place > failed
                if name < self._oldest or is_void or (place >= KEPT_PER_JOB and place != failed):
                    doomed.append(f"{folder}/{name}")
                elif place != failed:
                    sized.append(f"{folder}/{name}")
            doomed += [folder] if not names or names[0] < self._oldest else []
        for kind in ("trees", "outlines"):
            sized += (f"{self._folder}/{kind}/{n}" for n in self._names(f"{self._folder}/{kind}"))
        total, oldest = 0, datetime.now(UTC).timestamp() - self._max_age
        for modified, size, path in sorted(filter(None, map(_facts, sized)), reverse=True):
            if (total := total + size) > MOST_BYTES or modified < oldest:
                doomed.append(path)
        for path in doomed:
            with suppress(OSError):
                (os.rmdir if os.path.isdir(path) else os.unlink)(path)

    def _job_folder(self, job: str) -> str:
        return f"{self._folder}/jobs/{digest_of(os.fsencode(job))}"

    def _names(self, folder: str) -> list[str]:
        try:
            return sorted((n for n in os.listdir(folder) if n[0] != "."), reverse=True)
        except OSError:
            return []

    def _read(self, path: str) -> bytes | None:
        with suppress(OSError, zlib.error), open(path, "rb", buffering=0) as file:
            return zlib.decompress(file.read(), _GZIP)
        return None

    def _decoded(self, path: str, kind: type[T]) -> T | None:
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(self._read(path) or b"", type=kind)
        return None

    def _write(self, path: str, data: bytes) -> None:
        with drafting(Path(path)) as draft:
            draft.write_bytes(gzip.compress(data, 6, mtime=0))


def _facts(path: str) -> tuple[float, int, str] | None:
    with suppress(OSError):
        facts = os.stat(path)
        return facts.st_mtime, max(facts.st_size, 4096), path
    return None
