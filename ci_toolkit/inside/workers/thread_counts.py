"""Sets the variables that make a worker a good neighbour, unless the user has set them.

Only inside the worker is that known, be it by an image or by a set-up command.
"""

from __future__ import annotations

import os
from collections.abc import Iterable

_BLAS_THREADS = ("MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def apply_defaults(given: Iterable[tuple[str, str]]) -> None:
    defaults = dict(given)
    if "OMP_NUM_THREADS" in os.environ:  # The BLAS variables would override the user's.
        defaults = {k: v for k, v in defaults.items() if k not in _BLAS_THREADS}
    if "OMP_WAIT_POLICY" in os.environ:  # KMP_BLOCKTIME would override the user's.
        defaults.pop("KMP_BLOCKTIME", None)
    os.environ.update({k: v for k, v in defaults.items() if k not in os.environ})
