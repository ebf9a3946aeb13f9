"""How a framework's compile cache is described, and how an entry of ours is written whole.

JAX and Inductor write in place, so a worker could read half of what its neighbour is writing, or of
what a killed one wrote. A release that lacks the private names that we patch is left as it is.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

from ci_toolkit.inside.frameworks import CACHE_VARIABLE

_folder = os.environ.get(CACHE_VARIABLE)


class Cache(NamedTuple):
    name: str
    #: The variable that names its folder, and the others that go with our folder.
    variable: str
    settings: Mapping[str, str] = {}
    #: The packages whose versions keep its entries apart. With none, it is not Python's.
    packages: tuple[str, ...] = ()
    #: The cache's key leaves some code out, so the checkout's digest goes into this variable. If it
    #: is `variable`, each checkout has its own folder.
    salted_by: str = ""
    #: The variables that switch off the layers that skip the user's code.
    unsafe_layers_off: Mapping[str, str] = {}
    #: Globs for the files that hold autotuning results.
    autotuning: tuple[str, ...] = ()
    #: Globs for the files that hold the folder's own path.
    unmovable: tuple[str, ...] = ()
    #: The cache finds its own damaged entries.
    heals: bool = False


def is_ours(path: object) -> bool:
    return str(path).startswith(f"{_folder}/")


def draft_of(path: object) -> str:
    return f"{path}.{os.urandom(6).hex()}.tmp"
