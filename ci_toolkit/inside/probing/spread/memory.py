"""Measures a test's device memory by the frameworks' own counters, and gives cached memory back.

It uses a framework only if the tests have imported it and have initialised a device with it.
"""

from __future__ import annotations

import gc
import sys
from typing import Any

from ci_toolkit.inside.probing.spread.messages import Usage

_MB = 2**20
#: A smaller cache than this stays, since getting it again would cost more than it frees.
_WORTH_FREEING = 256 * _MB
#: Only after a test this large is the garbage collected, which takes long beside a small test.
_WORTH_COLLECTING = 1024 * _MB


class Meter:
    def __init__(self, shares: bool) -> None:
        """Unless the worker `shares`, it changes nothing, and so can measure only a new high."""
        self._shares = shares
        #: When the test began: the bytes that were in use, and the peak so far.
        self._torch = self._jax = (0, 0)
        self._free_mb: float | None = None

    def begin_test(self) -> None:
        self._torch = self._jax = (0, 0)
        self._free_mb = None
        try:
            if cuda := _torch_cuda():
                for device in _devices_of(cuda) if self._shares else ():
                    cuda.reset_peak_memory_stats(*device)
                peak = 0 if self._shares else _most(cuda, cuda.max_memory_allocated)
                self._torch = _most(cuda, cuda.memory_reserved), peak
            if stats := _jax_stats():
                self._jax = stats["bytes_in_use"], stats["peak_bytes_in_use"]
        except Exception:  # After a device fault any call may fail, and tests also mock these.
            pass

    def note_failure(self) -> None:
        """This is the moment to ask, since the test's tensors are still there."""
        try:
            if self._shares and (cuda := _torch_cuda()):
                free = (cuda.mem_get_info(*device)[0] for device in _devices_of(cuda))
                self._free_mb = min(free) / _MB
        except Exception:
            pass

    def end_test(self) -> Usage | None:
        try:
            found = [usage for usage in (self._of_torch(), self._of_jax()) if usage]
        except Exception:
            return None
        if not found:
            return None
        peaks, live, held = zip(*found)
        known = [peak for peak in peaks if peak is not None]
        peak = sum(known) / _MB if known else None
        return Usage(peak, sum(live) / _MB, sum(held) / _MB, self._free_mb)

    def _of_torch(self) -> tuple[int | None, int, int] | None:
        if not (cuda := _torch_cuda()):
            return None
        (before, high), held = self._torch, _most(cuda, cuda.memory_reserved)
        is_new_high = self._shares or _most(cuda, cuda.max_memory_allocated) > high
        peak = max(_most(cuda, cuda.max_memory_reserved), held) - before
        if self._shares and held - before > _WORTH_COLLECTING:
            # pytest keeps the last failure for a debugger, and with it the test's tensors.
            for name in ("last_type", "last_value", "last_traceback", "last_exc"):
                vars(sys).pop(name, None)
            gc.collect()
        if self._shares and held - _most(cuda, cuda.memory_allocated) > _WORTH_FREEING:
            cuda.empty_cache()
            held = _most(cuda, cuda.memory_reserved)
        return max(peak, 0) if is_new_high else None, held, held

    def _of_jax(self) -> tuple[int | None, int, int] | None:
        """JAX cannot reset its peak, and keeps all that it has ever had."""
        if not (stats := _jax_stats()):
            return None
        (before, high), peak = self._jax, stats["peak_bytes_in_use"]
        held = max(peak, stats["pool_bytes"])
        return peak - before if peak > high else None, stats["bytes_in_use"], held


def _torch_cuda() -> Any:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda and cuda.is_initialized() is True else None


def _devices_of(cuda: Any) -> list[tuple[int, ...]]:
    """The arguments for each device that it has used. Asking about another would initialise it."""
    count = cuda.device_count()
    return [(n,) for n in range(count) if count > 1 and cuda.max_memory_reserved(n)] or [()]


def _most(cuda: Any, counter: Any) -> int:
    return max(int(counter(*device)) for device in _devices_of(cuda))


def _jax_stats() -> dict[str, int] | None:
    """Of the fullest device. The CPU has none."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    if not (bridge and bridge.backends_are_initialized()):
        return None
    found = [stats for d in sys.modules["jax"].devices() if (stats := d.memory_stats())]
    names = ("bytes_in_use", "peak_bytes_in_use", "pool_bytes")
    return {name: max(int(s.get(name, 0)) for s in found) for name in names} if found else None
