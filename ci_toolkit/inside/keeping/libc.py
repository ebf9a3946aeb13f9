"""The two calls into the C library that Python does not offer. Linux only."""

import sys

_PR_SET_CHILD_SUBREAPER = 36

if sys.platform == "linux":
    import ctypes

    _libc = ctypes.CDLL(None)
    _prctl, _fflush = _libc.prctl, _libc.fflush


def adopt_orphans() -> bool:
    """Become the parent of every orphan below this process, where the system allows it."""
    if sys.platform == "linux":
        return bool(_prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0)
    return False


def flush_c_streams() -> None:
    if sys.platform == "linux":
        _fflush(None)
