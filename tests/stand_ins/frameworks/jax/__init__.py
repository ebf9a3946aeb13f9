"""As much of JAX as we use. It preallocates 75%, never gives back, and cannot reset its peak.

With STAND_IN_CPU_BUILDS=jax, it has no plugin for the GPU.
"""

import contextlib
import os
from types import SimpleNamespace

import gpus

from jax._src import xla_bridge

__version__ = "0.10.2"
_MB = 2**20


class JaxRuntimeError(RuntimeError):
    pass


class Device:
    platform, id = "gpu", 0

    def __init__(self):
        self._entries, self._pool, self.in_use, self._peak = [gpus.allocate(600)], 0, 0, 0
        self._allocations = 0
        self._limit = gpus.size_of_my_device() * 3 // 4
        if os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") not in ("false", "False", "0"):
            self._grow(self._limit)

    def _grow(self, size):
        try:
            if size > self._limit:
                raise RuntimeError
            self._entries.append(gpus.allocate(size - self._pool))
        except RuntimeError:
            text = f"RESOURCE_EXHAUSTED: Out of memory while trying to allocate {size * _MB} bytes."
            raise JaxRuntimeError(text) from None
        self._pool = size

    def take(self, megabytes):
        if self.in_use + megabytes > self._pool:
            # XLA takes regions in powers of two, and asks for less if that fails.
            region = 1 << (self.in_use + megabytes - 1).bit_length()
            with contextlib.suppress(JaxRuntimeError):
                self._grow(min(region, self._limit))
        if self.in_use + megabytes > self._pool:
            self._grow(self.in_use + megabytes)
        self.in_use += megabytes
        self._allocations += 1
        self._peak = max(self._peak, self.in_use)

    def memory_stats(self):
        sizes = {
            "bytes_in_use": self.in_use,
            "peak_bytes_in_use": self._peak,
            "pool_bytes": self._pool,
            "bytes_limit": self._limit,
        }
        return {name: size * _MB for name, size in sizes.items()} | {
            "num_allocs": self._allocations
        }


def devices():
    if not xla_bridge.backends:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        has_no_plugin = "jax" in os.environ.get("STAND_IN_CPU_BUILDS", "")
        if has_no_plugin or visible == "" or os.environ.get("JAX_PLATFORMS") == "cpu":
            xla_bridge.backends.append(SimpleNamespace(platform="cpu", memory_stats=lambda: None))
        else:  # Only the first has any memory.
            xla_bridge.backends += [Device()] * (
                len(visible.split(",")) if visible else gpus.count()
            )
    return xla_bridge.backends


def device_count():
    return len(devices())


class Array:
    _device = None

    def __init__(self, megabytes):
        devices()[0].take(megabytes)
        self._device, self._megabytes = devices()[0], megabytes

    def __add__(self, other):
        return self

    def block_until_ready(self):
        return self

    def __del__(self):
        if self._device:
            self._device.in_use -= self._megabytes


empty = Array


def device_put(value, device):
    return Array(1)
