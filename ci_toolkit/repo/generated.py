"""Tells the folders that tools make for themselves: environments and caches."""

import os

#: Not CACHEDIR.TAG, which Cargo also puts on its build outputs.
CACHES = frozenset(
    (
        "__pycache__",
        ".pytest_cache",
        ".mypy_cache",
        ".ruff_cache",
        ".hypothesis",
        ".tox",
        ".nox",
        ".cache",
    )
)
_ENVIRONMENT_SIGNS = ("pyvenv.cfg", "conda-meta")


def is_environment(folder: str) -> bool:
    return any(os.path.exists(f"{folder}/{sign}") for sign in _ENVIRONMENT_SIGNS)


def is_generated(folder: str) -> bool:
    return is_environment(folder) or os.path.basename(folder) in CACHES
