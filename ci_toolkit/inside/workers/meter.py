"""Measures a test's device memory by the frameworks' own counters, and gives cached memory back.

It uses a framework only if the tests have imported it and have initialised a device with it.
It never resets a counter, since a test or a fixture may hold that to a budget.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Generator
from contextlib import suppress
from typing import Any

import pytest

from ci_toolkit.inside.frameworks import jax, torch
from ci_toolkit.inside.imports import when_loaded
from ci_toolkit.inside.probing import questions
from ci_toolkit.inside.workers import fixtures
from ci_toolkit.inside.workers.channel import Channel
from ci_toolkit.inside.workers.messages import FixtureUsage, Usage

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
        #: The most that torch had reserved when the test gave its cache back.
        self._before_release = 0
        self._errors = 0
        self._free_mb: float | None = None
        if shares:
            when_loaded("torch", self._watch_releases)

    def begin_test(self) -> None:
        self._torch = self._jax = (0, 0)
        self._before_release = self._errors = 0
        self._free_mb = None
        with suppress(Exception):  # After a device fault any call may fail.
            if cuda := torch.cuda():
                self._torch = cuda.most(cuda.memory_reserved), cuda.most(cuda.max_memory_reserved)
                self._errors = cuda.out_of_memory_errors() if self._shares else 0
            if stats := jax.memory_stats():
                self._jax = stats["bytes_in_use"], stats["peak_bytes_in_use"]

    def note_failure(self) -> None:
        """This is the moment to ask, since the test's tensors are still there."""
        with suppress(Exception):
            if self._shares and (cuda := torch.cuda()):
                free = (cuda.mem_get_info(*device)[0] for device in cuda.devices_in_use())
                self._free_mb = min(free) / _MB

    def ran_out(self) -> bool:
        """Whether torch has run out of memory during the test, which may have caught that."""
        with suppress(Exception):
            if self._shares and (cuda := torch.cuda()):
                return cuda.out_of_memory_errors() not in (0, self._errors)
        return False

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

    def _watch_releases(self, module: Any) -> None:
        for path in torch.RELEASING:
            questions.call_first("torch", path, self._note_release)

    def _note_release(self, frame: Any, arguments: Any) -> None:
        with suppress(Exception):
            if cuda := torch.cuda():
                self._before_release = max(self._before_release, cuda.most(cuda.memory_reserved))

    def _of_torch(self) -> tuple[int | None, int, int] | None:
        """What its allocator has reserved is the peak, until the cache is emptied."""
        if not (cuda := torch.cuda()):
            return None
        (before, high), held = self._torch, cuda.most(cuda.memory_reserved)
        new_high = top if (top := cuda.most(cuda.max_memory_reserved)) != high else 0
        peak = max(new_high, held, self._before_release) - before
        if self._shares and held - before > _WORTH_COLLECTING:
            # pytest keeps the last failure for a debugger, and with it the test's tensors.
            for name in ("last_type", "last_value", "last_traceback", "last_exc"):
                vars(sys).pop(name, None)
            gc.collect()
        if self._shares and held - cuda.most(cuda.memory_allocated) > _WORTH_FREEING:
            cuda.empty_cache()
            held = cuda.most(cuda.memory_reserved)
        return max(peak, 0) if self._shares or new_high else None, held, held

    def _of_jax(self) -> tuple[int | None, int, int] | None:
        """JAX cannot reset its peak, and keeps all that it has ever had."""
        if not (stats := jax.memory_stats()):
            return None
        (before, high), peak = self._jax, stats["peak_bytes_in_use"]
        held = stats["pool_bytes"] or jax.region_for(peak, stats)
        need = jax.region_for(peak - before, stats) if peak > high else None
        return need, stats["bytes_in_use"], held


class FixtureMeter:
    """A plugin that tells what each wide fixture holds, for as long as it lives."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        #: The bytes of the fixtures so far. One fixture may ask for another as it is set up.
        self._counted = 0

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Generator[None, Any, None]:
        if fixturedef.scope == "function":
            yield
            return
        before = _bytes_in_use() - self._counted
        if not (yield).excinfo:
            size = max(_bytes_in_use() - self._counted - before, 0)
            self._counted += size
            name = fixtures.name_of(fixturedef, request._pyfuncitem)
            self._channel.send(FixtureUsage(name, size / _MB))
            fixturedef.addfinalizer(lambda: self._channel.send(FixtureUsage(name, None)))


def _bytes_in_use() -> int:
    with suppress(Exception):
        cuda, stats = torch.cuda(), jax.memory_stats() or {}
        return (cuda.most(cuda.memory_allocated) if cuda else 0) + stats.get("bytes_in_use", 0)
    return 0
