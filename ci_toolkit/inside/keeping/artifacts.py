"""Saves what a step has left behind, before its temporary folder is removed.

It runs in the keeper, so that copying a large file holds up no other step.
"""

from __future__ import annotations

import fnmatch
import glob
import mmap
import os
import shutil
from contextlib import suppress

from ci_toolkit.inside import DUMP_FOLDER

#: The names that Linux, CUDA, ROCm, Breakpad and the JVM give their dumps.
DUMPS = (
    "core",
    "core.[0-9]*",
    "core.*.[0-9]*",
    "core_[0-9]*",
    "*.core",
    "*coredump*",
    "*.nvcudmp",
    "gpucore.*",
    "*.dmp",
    "hs_err_pid*.log",
)
MOST_DUMP_BYTES = 2**30


def copy_matches(patterns: list[str], since: float, folder: str) -> None:
    """Copies the files in the current folder that match and that changed during the step."""
    out = os.path.dirname(os.path.dirname(folder))
    for match in {path for pattern in patterns for path in glob.glob(pattern, recursive=True)}:
        for path in _files_at(match):
            with suppress(OSError):
                if os.stat(path).st_ctime >= since and not os.path.abspath(path).startswith(
                    out + "/"
                ):
                    steps = [step for step in path.split("/") if step not in ("", ".", "..")]
                    shutil.copyfile(path, _new_file(folder, *steps))


def move_dumps(scratch: str, folder: str, secrets: list[str]) -> None:
    """Moves crash dumps, smallest first. A note names those for which there was no room."""
    room, sizes = MOST_DUMP_BYTES, {}
    for path in _files_at(scratch):
        if any(fnmatch.fnmatchcase(os.path.basename(path), name) for name in DUMPS):
            with suppress(OSError):
                sizes[path] = os.path.getsize(path)
    for path in sorted(sizes, key=sizes.__getitem__):
        with suppress(OSError):
            target = _new_file(folder, DUMP_FOLDER, os.path.relpath(path, scratch))
            if sizes[path] <= room:
                room -= sizes[path]
                _blank_out(path, secrets if sizes[path] else [])
                shutil.move(path, target)
            else:
                with open(f"{target}.not-kept.txt", "w") as note:
                    note.write(
                        f"It had {sizes[path]} bytes. Only 1 GiB is kept for each attempt.\n"
                    )


def _blank_out(path: str, secrets: list[str]) -> None:
    """A dump holds the environment. Its length must stay, or a debugger cannot read it."""
    for secret in map(os.fsencode, secrets):
        with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as content:
            at = content.find(secret)
            while at >= 0:
                content[at : at + len(secret)] = b"*" * len(secret)
                at = content.find(secret, at + len(secret))


def _files_at(top: str) -> list[str]:
    below = (os.path.join(folder, name) for folder, _, names in os.walk(top) for name in names)
    return [path for path in (top, *below) if os.path.isfile(path) and not os.path.islink(path)]


def _new_file(*steps: str) -> str:
    path = os.path.join(*steps)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return path
