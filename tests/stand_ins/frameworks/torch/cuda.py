"""A caching allocator with a context of 600 MB. The calls that initialise CUDA in torch do so here."""

import os
from types import SimpleNamespace

import gpus

from torch import version

_MB = 2**20
_context = None
#: Each block is its entry in the ledger and its size.
_cached, _in_use = [], []
_peaks = {"reserved": 0, "allocated": 0}
_counts = {"num_ooms": 0, "allocation.all.allocated": 0}
#: The message of a kernel's fault. It shows at the next call that waits, and at every later one.
_fault = None


class OutOfMemoryError(RuntimeError):
    pass


class Tensor:
    _block = None

    def __init__(self, megabytes):
        synchronize()
        fitting = [block for block in _cached if block[1] >= megabytes]
        if fitting:
            _cached.remove(block := min(fitting, key=lambda block: block[1]))
        else:
            block = _new_block(megabytes)
        self._block = (*block, megabytes)
        _in_use.append(self._block)
        _counts["allocation.all.allocated"] += 1
        _peaks["reserved"] = max(_peaks["reserved"], memory_reserved())
        _peaks["allocated"] = max(_peaks["allocated"], memory_allocated())

    def __del__(self):
        if self._block and _in_use:
            _in_use.remove(self._block)
            _cached.append(self._block[:2])


def _new_block(megabytes):
    for is_last in (False, True):
        try:
            return gpus.allocate(megabytes), megabytes
        except RuntimeError as error:
            if is_last:
                _counts["num_ooms"] += 1
                raise OutOfMemoryError(str(error)) from None
            empty_cache()
    return None


def init():
    global _context
    assert version.cuda, "Torch not compiled with CUDA enabled"
    try:
        _context = _context or gpus.allocate(600)
    except RuntimeError:
        raise RuntimeError("CUDA error: out of memory") from None


def is_initialized():
    return _context is not None


def device_count():
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = gpus.count() if visible is None else len(list(filter(None, visible.split(","))))
    return count if version.cuda else 0


def get_device_properties(device):
    return SimpleNamespace(uuid=gpus.uuid_of_my_device().removeprefix("GPU-"))


def is_available():
    return device_count() > 0


def launch_faulty_kernel(message="CUDA error: device-side assert triggered"):
    """Not in torch. It stands for indexing out of range on the device."""
    global _fault
    init()
    _fault = message


def synchronize(device=0):
    init()
    if _fault:
        raise RuntimeError(_fault)


def memory_stats(device=0):
    return dict(_counts)


def memory_allocated(device=0):
    return 0 if device else sum(block[2] for block in _in_use) * _MB


def memory_reserved(device=0):
    return 0 if device else sum(block[1] for block in (*_in_use, *_cached)) * _MB


def max_memory_allocated(device=0):
    return 0 if device else _peaks["allocated"]


def max_memory_reserved(device=0):
    return 0 if device else _peaks["reserved"]


def reset_peak_memory_stats(device=0):
    init()
    _peaks.update(reserved=memory_reserved(), allocated=memory_allocated())


def mem_get_info(device=0):
    init()
    return gpus.free_on_my_device() * _MB, gpus.size_of_my_device() * _MB


def empty_cache():
    while _cached:
        _cached.pop()[0].close()
