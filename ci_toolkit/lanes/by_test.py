"""Says whether a lane's tests are to be given out one by one, and whether they can be."""

import os
import re
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

from ci_toolkit.lanes.commands import xdist_workers
from ci_toolkit.model.config import Lane
from ci_toolkit.repo.reading import read_bytes

#: Any of these makes a lane without `spread` run as one worker.
BY_TEST = ("test_timeout", "enable_retry", "reuse", "failed", "failed_from", "reuse_audit")
#: These need several workers.
ONLY_SPREAD = ("jobs", "locks", "exclusive", "split_files", "devices_per_worker")
_LAUNCHER = re.compile(rb"(?m)^[^#\n]*?\b(torchrun|torch\.distributed\.run|mpirun|mpiexec)\s")
_ONE_RANK = re.compile(rb"(?:--nproc[-_]per[-_]node[= ]| -np? )1\s")


def asked_for(lane: Lane, names: Sequence[str], typed: Collection[str] = ()) -> list[str]:
    """Those of `names` that a flag or the lane's own keys give."""
    usual = Lane()
    return [n for n in names if n in typed or getattr(lane, n, None) != getattr(usual, n, None)]


def why_refused(name: str, lane: Lane, root: Path) -> str:
    """Why the lane cannot run as its keys say. It is empty if it can."""
    if not lane.spread and (keys := asked_for(lane, ONLY_SPREAD)):
        return needs_spread(name, keys[0])
    keys = ["spread"] if lane.spread else asked_for(lane, BY_TEST)
    return why_not_by_test(name, lane, root, keys[0], ()) if keys else ""


def needs_spread(name: str, key: str) -> str:
    fix = "Add --spread, or set spread = true."
    return f"lane {name} is one pytest process, so {key} would do nothing. {fix}"


def why_not_by_test(name: str, lane: Lane, root: Path, key: str, words: Sequence[str]) -> str:
    """`key` is what asks for it, and `words` are the user's arguments for pytest."""
    if launcher := _launcher_of(lane, root):
        why = f"its `python` starts {launcher}, whose ranks must all run every test"
        return f"lane {name} cannot have {key}, since {why}. Leave {key} out."
    if not lane.spread and xdist_workers(lane, root, words):
        why = "its -n gives the tests to pytest-xdist"
        return f"lane {name} cannot have {key}, since {why}. Set spread = true, or pass -n 0."
    return ""


def _launcher_of(lane: Lane, root: Path) -> str:
    """This only gives the error sooner. Ranks that it misses refuse to share a worker's pipes."""
    name = lane.python or ""
    path = root / name if "/" in name else Path(shutil.which(name) or os.devnull)
    is_script = path.is_file() and path.stat().st_size < 1 << 16
    found = _LAUNCHER.search(text := read_bytes(path) if is_script else b"")
    return found[1].decode() if found and not _ONE_RANK.search(text) else ""
