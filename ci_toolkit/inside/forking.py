"""Tells whether a fork of this process would be as good as the process itself."""

from __future__ import annotations

import os
import sys
import time
import warnings
from contextlib import suppress

_DEVICE_NODES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/davinci", "/dev/accel", "/dev/vfio")


def obstacle() -> str | None:
    from ci_toolkit.inside.frameworks import jax, torch
    from ci_toolkit.inside.probing.accelerator import open_nodes

    torch.note_import()
    for name, _ in torch.initialised():
        return f"initialised the {name} runtime"
    if jax.is_initialised():
        return "initialised a JAX runtime"
    for node in open_nodes(_DEVICE_NODES):
        return f"initialised an accelerator runtime (it opened {node})"
    threading = sys.modules.get("threading")
    if threading and threading.active_count() > 1:
        return "started a thread, which a fork would lose"
    return None


def fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return os.fork()


def has_native_threads() -> bool:
    """OpenBLAS ends its threads before a fork, and starts them again when it needs them."""
    with suppress(OSError):
        if len(os.listdir("/proc/self/task")) > 1:
            os.waitpid(fork() or os._exit(0), 0)
            time.sleep(0.002 * (len(os.listdir("/proc/self/task")) > 1))
        return len(os.listdir("/proc/self/task")) > 1
    return False
