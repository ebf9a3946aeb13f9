"""Writes entries as a zip: streamed from their sources, with a manifest, whole or not at all."""

import hashlib
import io
import stat
import zipfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import BinaryIO

import tomli_w

from ci_toolkit.bundle.deflate import BLOCK, ParallelDeflate, compresses
from ci_toolkit.bundle.entries import FILE, FOLDER, MANIFEST, Entry
from ci_toolkit.devices.host_limits import cpu_count
from ci_toolkit.model.errors import InputError
from ci_toolkit.repo.writing import replacing

MANIFEST_FORMAT = 1
_MOST_THREADS = 12
_SAMPLES = 16
_UNIX = 3


def write_zip(
    entries: Sequence[Entry], out: Path, progress: Callable[[int], None] = lambda size: None
) -> None:
    """`progress` is told the size of each block as it is read."""
    threads = min(cpu_count(), _MOST_THREADS)
    with (
        replacing(out) as file,
        ThreadPoolExecutor(threads) as pool,
        zipfile.ZipFile(file, "w") as zip,
    ):
        add = partial(_add, zip, partial(ParallelDeflate, pool, 2 * threads))
        digests = {entry.path: add(entry, progress) for entry in entries}
        listed = {
            e.path: {"sha256": digests[e.path], "size": e.size}
            for e in entries
            if stat.S_ISREG(e.mode)
        }
        manifest = tomli_w.dumps({"format": MANIFEST_FORMAT, "files": listed}).encode()
        add(Entry(MANIFEST, FILE, len(manifest), None, manifest), lambda size: None)


def _add(
    zip: zipfile.ZipFile,
    new_compressor: Callable[[], ParallelDeflate],
    entry: Entry,
    progress: Callable[[int], None],
) -> str:
    """Returns its SHA-256."""
    # ZipInfo's own date, 1980, keeps clocks out of the bytes.
    info = zipfile.ZipInfo(entry.path + "/" * (entry.mode == FOLDER))
    info.create_system, info.external_attr, info.file_size = _UNIX, entry.mode << 16, entry.size
    digest, size = hashlib.sha256(), 0
    with _opened(entry) as source:
        deflated = stat.S_ISREG(entry.mode) and _worth_deflating(source, entry.size)
        info.compress_type = zipfile.ZIP_DEFLATED if deflated else zipfile.ZIP_STORED
        with zip.open(info, "w") as target:
            if deflated and entry.size > BLOCK:
                # zipfile has no public way to take a compressor. Were it to stop reading
                # this attribute, it would use its own: slower, and still right.
                target._compressor = new_compressor()  # type: ignore[attr-defined]
            while size <= entry.size and (block := source.read(BLOCK)):
                target.write(block)
                digest.update(block)
                size += len(block)
                progress(len(block))
    if size != entry.size:
        raise InputError(f"{entry.source} changed while it was packed. Let the build end first.")
    return digest.hexdigest()


def _opened(entry: Entry) -> BinaryIO:
    if entry.content is not None or not entry.source:
        return io.BytesIO(entry.content or b"")
    try:
        return entry.source.open("rb")
    except OSError as error:
        raise InputError(
            f"cannot read {entry.source}: {error.strerror}. Let the build end first."
        ) from error


def _worth_deflating(source: BinaryIO, size: int) -> bool:
    sample = b""
    for offset in range(0, size, max(size // _SAMPLES, 4096)):
        source.seek(offset)
        sample += source.read(4096)
    source.seek(0)
    return compresses(sample)
