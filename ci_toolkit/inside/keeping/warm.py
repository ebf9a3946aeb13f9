"""Warm start: import once, then make each fork look like a fresh interpreter."""

from __future__ import annotations

import atexit
import gc
import importlib
import io
import os
import sys
from contextlib import suppress

from ci_toolkit.inside import caching
from ci_toolkit.inside.keeping import libc
from ci_toolkit.inside.probing import probe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

_DEVICE_NODES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/davinci", "/dev/accel", "/dev/vfio")
#: Their files are complete only once closed.
_COMPRESSORS = ("gzip", "bz2", "lzma")
_preloaded_streams: list[Any] = []


def preload(modules: list[str]) -> str | None:
    """Import the modules. Returns why files cannot be forked from this process, if they cannot."""
    atexit.register(_flush_streams)  # First, so that it runs last.
    caching.install()
    for name in modules:
        try:
            importlib.import_module(name)
        except BaseException as error:
            return f"importing {name} failed ({type(error).__name__}: {error})"
        if obstacle := _unforkable():
            return f"importing {name} {obstacle}"
    _rehearse()  # Before the probe, or every fork would seem to have run a session.
    probe.install()
    sys.stdout.flush()
    sys.stderr.flush()
    # The collector would otherwise touch, and so copy, every page of ours in every fork.
    gc.collect()
    _preloaded_streams.extend(_open_streams())
    gc.freeze()
    return None


def _rehearse() -> None:
    """unittest.main() imports several modules on first use. Here that is paid once."""
    if unittest := sys.modules.get("unittest"):
        with suppress(Exception, SystemExit):
            runner = unittest.TextTestRunner(io.StringIO())
            unittest.main(type(sys)("rehearsal"), argv=[""], testRunner=runner, exit=False)


def _unforkable() -> str | None:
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


def become_step(command: dict[str, Any], descriptors: list[int], inherited: dict[str, str]) -> None:
    """In a new fork: take on the step's output, environment and randomness."""
    os.setpgid(0, 0)
    for target in (1, 2):
        os.dup2(descriptors[0], target)
    os.close(descriptors[0])
    # What the parent began with is left alone, since a preloaded module may have added to it.
    os.environ.update({k: v for k, v in command["env"].items() if inherited.get(k) != v})
    getattr(sys, "_ci_toolkit_follow_trace", bool)()
    loaded = sys.modules
    # A new main module, as the parent's is frozen and would never be finalised.
    main = type(sys)("__main__")
    vars(main).update({k: v for k, v in vars(loaded["__main__"]).items() if k.startswith("__")})
    loaded.update({name: main for name in ("__main__", "__mp_main__") if name in loaded})
    if hasattr(sys, "orig_argv"):
        sys.orig_argv = command["argv"]
    if "tempfile" in loaded:
        loaded["tempfile"].tempdir = None  # type: ignore[attr-defined]
    # `random` reseeds itself in a fork.
    if "numpy.random" in loaded:
        loaded["numpy.random"].seed()
    from ci_toolkit.inside.frameworks import torch

    torch.reseed()
    if "multiprocessing.process" in loaded:
        loaded["multiprocessing.process"].current_process().authkey = os.urandom(32)


def exit_without_teardown(status: int) -> NoReturn:
    """Do all that the interpreter does at exit, up to the teardown of modules."""
    if threading := sys.modules.get("threading"):
        threading._shutdown()
    atexit._run_exitfuncs()
    libc.flush_c_streams()
    os._exit(status & 0xFF)


def _flush_streams() -> None:
    """Teardown would not reach a stream that a frozen object holds."""
    streams = _open_streams() + _preloaded_streams
    streams.sort(key=_distance_from_disk, reverse=True)
    streams += [sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__]
    for stream in streams:
        with suppress(Exception):
            stream.flush()
            if type(stream).__module__ in _COMPRESSORS:
                stream.close()


def _distance_from_disk(stream: object) -> int:
    return 2 if isinstance(stream, io.TextIOBase) else type(stream).__module__ in _COMPRESSORS


def _open_streams() -> list[Any]:
    """The open streams among the objects that are not frozen."""
    stream = io.IOBase.__mro__[1]  # The concrete base, for which the check is much quicker.
    return [found for found in gc.get_objects() if issubclass(type(found), stream)]
