"""Says where things are: our state folder, the user's Python, and the name for a file."""

import hashlib
import os
import re
import shutil
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

from ci_toolkit.repo.writing import write_whole

STATE_FOLDER = ".ci-toolkit"
CACHE_VARIABLE = "CI_TOOLKIT_CACHE"
#: The entries of `main` lie in this folder, in that of the format.
CACHE_FORMAT, MAIN_ENTRIES = "2", "main"
#: GitHub's upload-artifact refuses a file whose path has one of these.
NOT_IN_ARTIFACTS = '":<>|*?\r\n'


def state_folder(root: Path) -> Path:
    """Our folder in the repository, made so that git ignores it."""
    folder = root / STATE_FOLDER
    if not (folder / ".gitignore").exists():
        write_whole(folder / ".gitignore", b"*\n")
    return folder


def compile_cache_folder(env: Mapping[str, str]) -> Path:
    usual = os.path.join(env.get("XDG_CACHE_HOME") or "~/.cache", "ci-toolkit", "compile")
    return Path(os.path.abspath(os.path.expanduser(env.get(CACHE_VARIABLE) or usual)))


def shown(path: Path, root: Path) -> str:
    """A path as output gives it: relative to the root where it lies under it."""
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()


@lru_cache(maxsize=1024)
def slug(name: str) -> str:
    """A file name for any text. Different texts get different names, whatever their case."""
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:10]
    return f"{re.sub(r'[^A-Za-z0-9.-]+', '_', name)[-80:].lstrip('._-')}-{digest}"


def interpreter(name: str, root: Path, env: Mapping[str, str], after_setup: bool = False) -> str:
    """The path of the user's Python. Links are kept, since a virtual environment needs its own
    path.

    Set-up may change PATH, so `after_setup` leaves a bare name to be looked up later.
    """
    if "/" in name:
        return os.path.abspath(root / os.path.expanduser(name))
    found = None if after_setup else shutil.which(name, path=env.get("PATH"))
    return os.path.abspath(found) if found else name
