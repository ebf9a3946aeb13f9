"""Unpacks a zip that came from elsewhere: nothing leaves the folder, and nothing is overwritten."""

import os
import stat
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from ci_toolkit.model.errors import HostError
from ci_toolkit.repo.paths import NOT_IN_ARTIFACTS

MOST_FILES = 10_000
MOST_BYTES = 4 * 2**30
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, NotImplementedError, ValueError)


def read_members(archive: Path) -> Iterator[tuple[str, Iterator[bytes]]]:
    """The name and content of each plain file in an archive of logs."""

    def blocks(read: Callable[[], bytes]) -> Iterator[bytes]:
        try:
            yield from iter(read, b"")
        except _DAMAGE as error:
            raise HostError(f"the archive is damaged ({error})") from error

    try:
        with zipfile.ZipFile(archive) as zip:
            members = [
                m
                for m in zip.infolist()
                if not m.is_dir() and not stat.S_ISLNK(m.external_attr >> 16)
            ]
            # zipfile gives no more of a member than its stated size.
            if (
                len(members) > MOST_FILES
                or sum(member.file_size for member in members) > MOST_BYTES
            ):
                raise HostError(
                    f"the archive holds over {MOST_FILES} files or {MOST_BYTES >> 30} GiB"
                )
            for member in members:
                with zip.open(member) as stream:
                    yield member.filename, blocks(partial(stream.read, 1 << 20))
    except _DAMAGE as error:
        raise HostError(f"the archive is damaged ({error})") from error


def save_new(folder: Path, name: str, blocks: Iterable[bytes]) -> Path:
    """Under the last part of `name`, numbered if that is taken."""
    last = name.replace("\\", "/").rpartition("/")[2].strip(". ") or "log"
    plain = "".join(c if c.isprintable() and c not in NOT_IN_ARTIFACTS else "_" for c in last)
    path = folder / plain.encode()[-200:].decode(errors="ignore")
    stem, number = path.stem, 1
    while path.exists():
        number += 1
        path = path.with_name(f"{stem}-{number}{path.suffix}")
    with path.open("xb") as file:
        file.writelines(blocks)
    return path


def unpack_bundle(archive: Path, folder: Path) -> None:
    """A bundle that we wrote, with its modes and links."""
    with zipfile.ZipFile(archive) as zip:
        links = {}
        for member in zip.infolist():
            path, mode = Path(zip.extract(member, folder)), member.external_attr >> 16
            if stat.S_ISLNK(mode):
                links[path] = os.fsdecode(path.read_bytes())
            else:
                path.chmod(stat.S_IMODE(mode))
    for path, target in links.items():
        path.unlink()
        path.symlink_to(target)
