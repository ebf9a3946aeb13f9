"""Finds out whether the job's accelerator ran the tests, and whether a test has spoilt it."""

from __future__ import annotations

import os
import time
import warnings
from contextlib import suppress

from ci_toolkit.inside.frameworks import SEES, USED, jax, torch
from ci_toolkit.inside.probing import failures, record

#: What people and Slurm put in a visibility variable to say that there is no device.
NO_DEVICE = ("", "-1", "NoDevFiles", "none", "void")
#: These devices give no readings, but only a process that uses one has its node open.
_NODES = ("/dev/davinci", "/dev/accel", "/dev/vfio/")
_ADVICE = "The fault came from a kernel that the test launched and did not wait for."

#: The device fault that this process has met. Its context stays spoilt.
fault: RuntimeError | None = None
_has_told_of_use = False


def new_fault() -> RuntimeError | None:
    """Called after a test. It returns a fault only once, so that later tests are not blamed."""
    global fault
    _tell_of_use()
    if fault:
        return None
    fault = torch.lasting_fault()
    if fault and hasattr(fault, "add_note"):
        fault.add_note(_ADVICE)
    return fault


def conclude() -> None:
    """Called when all the tests of this process have ended."""
    if late := new_fault():
        record.write("uncaught", failures.described([late]))
    if record.settings.shares_device:
        with suppress(Exception):
            if (cuda := torch.cuda()) and cuda.out_of_memory_errors():
                record.write("needs-free-memory")
    if not _has_told_of_use:
        for view in views():
            record.write("framework", *view)


def views() -> list[tuple[str, str, float]]:
    """Each framework's view of the devices, with its build and the time at which it was asked."""
    backend, *variables = record.settings.accelerator or ("",)
    is_hidden = any(os.environ.get(name) in NO_DEVICE for name in variables)
    if not backend or is_hidden or record.settings.proven:
        return []
    if _is_in_use(backend) or any(node[-1].isdigit() for node in open_nodes(_NODES)):
        return [(USED, "", 0)]
    found: list[tuple[str, str, float]] = []
    for framework in (torch, jax):
        # Starting JAX takes seconds, and could tell nothing more.
        if framework is jax and found and found[0][0] == SEES and not jax.is_initialised():
            break
        with warnings.catch_warnings(), suppress(Exception):
            warnings.simplefilter("ignore")
            asked_at = time.time()
            if view := framework.view_of(backend):
                found.append((view, framework.build(), asked_at))
    return found


def activity() -> object:
    """It stays the same over a test that leaves the device alone. None if that cannot be told."""
    with suppress(Exception):  # After a device fault any call may fail.
        counts = [torch.allocations(record.settings.accelerator[0]), jax.allocations()]
        if -1 in counts or counts == [None, None]:
            return None
        if any(counts) or not _has_children():
            return [count or 0 for count in counts], os.times().children_user
    return None


def _has_children() -> bool:
    """A server that a test has started may use the device in its place."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _tell_of_use() -> None:
    """At once, since the process may yet crash."""
    global _has_told_of_use
    held = record.settings.accelerator
    if held and not _has_told_of_use and _is_in_use(held[0]):
        _has_told_of_use = True
        record.write("framework", USED, "", 0)


def _is_in_use(backend: str) -> bool:
    return torch.has_used(backend) or jax.has_used(backend)


def open_nodes(prefixes: tuple[str, ...]) -> list[str]:
    """The device nodes that this process has open. Only Linux tells them."""
    found = []
    with suppress(OSError):
        for descriptor in os.listdir("/proc/self/fd"):
            with suppress(OSError):
                found.append(os.readlink(f"/proc/self/fd/{descriptor}"))
    return [node for node in found if node.startswith(prefixes)]
