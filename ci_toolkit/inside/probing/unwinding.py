"""Lets the `finally` blocks of a test run when the toolkit stops it, so that no lock file stays.

Tests must see SIGTERM as it is under plain Python, so it has no handler of ours until SIGCONT
comes, which a keeper sends first.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import atexit
import os
import sys

from ci_toolkit.inside.probing import record
from ci_toolkit.inside.probing.record import Os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

#: The methods that wait for a lock file, each with the attribute that names the file.
_WAITERS = {("filelock._api", "acquire"): "lock_file"}
#: From then on nothing is reported, so whatever the test does cannot change its verdict.
begun = False


def install() -> None:
    _signal.signal(_signal.SIGCONT, _prepare)
    atexit.register(_end_by_the_signal)


def _prepare(number: int, frame: FrameType | None) -> None:
    for innermost in sys._current_frames().values():
        _note_lock(innermost)
    # Python does not know of a handler that a C library has set.
    is_caught = _signal.SIGTERM in signals_of(Os.getpid())
    if _signal.getsignal(_signal.SIGTERM) == _signal.SIG_DFL and not is_caught:
        _signal.signal(_signal.SIGTERM, _unwind)


def signals_of(pid: int, kind: bytes = b"SigCgt") -> set[int]:
    """The signals that a process catches, or with `SigIgn` ignores. Only Linux tells them."""
    try:
        descriptor = Os.open(f"/proc/{pid}/status", os.O_RDONLY)
        try:
            mask = int(Os.read(descriptor, 1 << 16).partition(kind)[2].split()[1], 16)
        finally:
            Os.close(descriptor)
    except (OSError, IndexError, ValueError):
        return set()
    return {number for number in range(1, 65) if mask >> (number - 1) & 1}


def _note_lock(frame: FrameType | None) -> None:
    while frame:
        module, waiters = str(frame.f_globals.get("__name__")), _WAITERS
        if module.startswith("torch."):
            from ci_toolkit.inside.frameworks.torch import LOCK_WAITERS as waiters
        if name := waiters.get((module, frame.f_code.co_name)):
            record.write("lock", str(getattr(frame.f_locals.get("self"), name, "")))
        frame = frame.f_back


def _unwind(number: int, frame: FrameType | None) -> None:
    global begun
    if not begun:  # A wrapper such as uv passes the signal on, so it may come twice.
        begun, record.path = True, None
        raise KeyboardInterrupt("ci-toolkit has stopped this process")


def _end_by_the_signal() -> None:
    if begun:
        _signal.signal(_signal.SIGTERM, _signal.SIG_DFL)
        os.kill(os.getpid(), _signal.SIGTERM)
