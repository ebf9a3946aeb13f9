"""Finds the Python that the config names."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path


def interpreter(name: str, root: Path, env: Mapping[str, str]) -> str:
    """Links are not followed, since a virtual environment is known by its path."""
    if "/" in name:
        return os.path.abspath(root / os.path.expanduser(name))
    found = shutil.which(name, path=env.get("PATH"))
    return os.path.abspath(found) if found else name
