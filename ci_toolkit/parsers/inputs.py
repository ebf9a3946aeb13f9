"""Opens files, folders, .gz and .zip as streams of blocks, within limits. Nothing is unpacked."""

import gzip
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from ci_toolkit.model.errors import InputError

BLOCK = 1 << 20
#: What one archive may unpack to.
MOST_UNPACKED = 16 * 2**30
MOST_FILES = 100_000
_DEEPEST = 3
_DAMAGE = (OSError, EOFError, zlib.error, zipfile.BadZipFile, RuntimeError, NotImplementedError)
_OUR_RESULTS = re.compile(rb'\{\s*"format":')
_BESIDE_RESULTS = ("junit.xml", "events.jsonl", "report.html", "logs/", "artifacts/")


class Input(NamedTuple):
    name: str
    blocks: Iterator[bytes]
    modified: float
    #: Found in a folder or archive, rather than named by the user.
    found: bool


def inputs(path: Path) -> Iterator[Input]:
    """Each input must be read before the next is asked for."""
    found = path.is_dir()
    for file in _files_in(path) if found else [path]:
        try:
            with file.open("rb") as stream:
                whole = Input(str(file), iter(()), os.fstat(stream.fileno()).st_mtime, found)
                yield from _unpacked(whole, stream, _Allowance(str(file)), 0)
        except _DAMAGE as error:
            raise _unreadable(str(file), error) from error


class _Allowance:
    def __init__(self, name: str) -> None:
        self._name = name
        self._left = MOST_UNPACKED

    def check(self, size: int) -> None:
        if size > self._left:
            raise InputError(
                f"{self._name} unpacks to over {MOST_UNPACKED // 2**30} GiB. Unpack it yourself, "
                "and name the files that matter."
            )

    def spend(self, size: int) -> None:
        self.check(size)
        self._left -= size


def _unpacked(
    whole: Input, stream: IO[bytes], allowance: _Allowance, depth: int
) -> Iterator[Input]:
    magic = stream.peek(4)[:4]  # type: ignore[attr-defined]
    packed = magic.startswith((b"\x1f\x8b", b"PK\x03\x04", b"PK\x05\x06"))
    if not packed:
        yield whole._replace(blocks=_blocks(whole.name, stream, allowance if depth else None))
    elif depth == _DEEPEST:
        raise InputError(f"{whole.name} is packed over {_DEEPEST} times. Unpack it yourself.")
    elif magic.startswith(b"PK"):
        with zipfile.ZipFile(stream) as archive:
            members = {info.filename: info for info in archive.infolist() if not info.is_dir()}
            _check_count(whole.name, len(members))
            allowance.check(sum(info.file_size for info in members.values()))
            for name in _without_copies(sorted(members), archive.open):
                with archive.open(members[name]) as member:
                    inner = whole._replace(name=f"{whole.name}:{name}", found=True)
                    yield from _unpacked(inner, member, allowance, depth + 1)
    else:
        with gzip.GzipFile(fileobj=stream, mode="rb") as content:
            yield from _unpacked(whole, content, allowance, depth + 1)  # type: ignore[arg-type]


def _blocks(name: str, stream: IO[bytes], allowance: _Allowance | None) -> Iterator[bytes]:
    try:
        while block := stream.read(BLOCK):
            if allowance:
                allowance.spend(len(block))
            yield block
    except _DAMAGE as error:
        raise _unreadable(name, error) from error


def _files_in(top: Path) -> list[Path]:
    names: list[str] = []
    for folder, subfolders, files in os.walk(top):
        subfolders[:] = [name for name in subfolders if name != ".git"]
        names += filter(os.path.isfile, (os.path.join(folder, name) for name in files))
        _check_count(str(top), len(names))
    return [Path(name) for name in _without_copies(sorted(names), lambda name: open(name, "rb"))]


def _without_copies(names: list[str], opener: Callable[[str], IO[bytes]]) -> list[str]:
    """Leaves out the JUnit file and the logs beside a results.json, since they repeat it."""
    copies = []
    for name in names:
        if os.path.basename(name) == "results.json":
            with opener(name) as stream:
                if _OUR_RESULTS.match(stream.read(64)):
                    folder = name.removesuffix("results.json")
                    copies += [folder + own for own in _BESIDE_RESULTS]
    skipped = tuple(copies)
    return [name for name in names if not name.startswith(skipped)]


def _check_count(name: str, count: int) -> None:
    if count > MOST_FILES:
        raise InputError(f"{name} holds over {MOST_FILES} files. Name the ones that matter.")


def _unreadable(name: str, error: BaseException) -> InputError:
    why = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
    return InputError(f"cannot read {name}: {why}. Check the path, or fetch the file again.")
