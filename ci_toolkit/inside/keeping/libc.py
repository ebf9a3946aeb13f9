"""The calls into the C library that Python does not offer. Linux only."""

import os
import signal
import sys

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36

if sys.platform == "linux":
    import ctypes

    _libc = ctypes.CDLL(None)
    _prctl, _fflush = _libc.prctl, _libc.fflush


def adopt_orphans() -> bool:
    """Become the parent of every orphan below this process, where the system allows it."""
    if sys.platform == "linux":
        return bool(_prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0)
    return False


def end_with_parent(parent: int) -> None:
    """Called in a new child: it is killed when `parent` dies, even if that is by SIGKILL."""
    if sys.platform == "linux":
        _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
        if os.getppid() != parent:
            os._exit(1)


def flush_c_streams() -> None:
    if sys.platform == "linux":
        _fflush(None)
