"""Asks the Python processes of a step to unwind, since TERM alone would skip their `finally`."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Iterable
from contextlib import suppress

from ci_toolkit.inside.probing.unwinding import signals_of

#: A probe that is not held up in C code needs far less than this to set its handler.
_TO_PREPARE = 0.2


def ask_to_unwind(pids: Iterable[int]) -> set[int]:
    """Returns the Pythons that TERM would end at once. They should have some time before it.

    One that has our probe answers CONT by catching TERM. Any other unwinds on INT.
    """
    probed, others = set(), set()
    for pid in filter(_is_python, pids):
        caught = signals_of(pid)
        if signal.SIGTERM not in caught | signals_of(pid, b"SigIgn"):
            if signal.SIGCONT in caught:
                probed.add(pid)
            elif signal.SIGINT in caught:
                others.add(pid)
        with suppress(OSError):
            os.kill(pid, signal.SIGCONT)
    deadline = time.monotonic() + _TO_PREPARE
    while unprepared(probed) and time.monotonic() < deadline:
        time.sleep(0.005)
    for pid in others:
        with suppress(OSError):
            os.kill(pid, signal.SIGINT)
    return probed | others


def unprepared(pids: Iterable[int]) -> set[int]:
    return {pid for pid in pids if _is_python(pid) and signal.SIGTERM not in signals_of(pid)}


def _is_python(pid: int) -> bool:
    try:
        return os.path.basename(os.readlink(f"/proc/{pid}/exe")).startswith(("python", "pypy"))
    except OSError:
        return False
