"""Hides secrets in text files that are already written."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from ci_toolkit.inside.masking.mask import Mask

_BLOCK = 1 << 20
#: As for git, a file is text unless it has a NUL byte this near its start.
_SNIFFED = 8000


def mask_text_files(top: str, mask: Mask) -> None:
    for folder, _, names in os.walk(top):
        for path in filter(os.path.isfile, (f"{folder}/{name}" for name in names)):
            with suppress(OSError), open(path, "rb") as file:
                if b"\0" not in file.read(_SNIFFED):
                    mask_file(path, mask)


def mask_file(path: str, mask: Mask) -> None:
    """The file is replaced, so a link's target stays as it is. If that fails, it is removed."""
    if _checksum(mask.stream(_blocks(path))) == _checksum(_blocks(path)):
        return
    draft = f"{path}.masked"
    try:
        with open(draft, "wb") as file:
            file.writelines(mask.stream(_blocks(path)))
        os.chmod(draft, os.stat(path).st_mode)
        os.replace(draft, path)
    except OSError:
        os.unlink(path)


def _blocks(path: str) -> Iterator[bytes]:
    with open(path, "rb") as file:
        yield from iter(partial(file.read, _BLOCK), b"")


def _checksum(blocks: Iterator[bytes]) -> int:
    import zlib

    checksum = 0
    for block in blocks:
        checksum = zlib.crc32(block, checksum)
    return checksum
