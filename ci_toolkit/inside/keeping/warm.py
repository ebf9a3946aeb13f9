"""Warm start: import once, then make each fork look like a fresh interpreter."""

from __future__ import annotations

import atexit
import gc
import importlib
import io
import os
import sys
from contextlib import suppress

from ci_toolkit.inside import caching, exiting, forking
from ci_toolkit.inside.probing import probe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

#: The generators that were made during an import and given no seed, by their ids.
_unseeded: dict[int, Any] = {}
_is_the_parent = True


def preload(modules: list[str]) -> str | None:
    """Import the modules. Returns why files cannot be forked from this process, if they cannot."""
    begin_preloading()
    for name in modules:
        try:
            importlib.import_module(name)
        except BaseException as error:
            return f"importing {name} failed ({type(error).__name__}: {error})"
        if obstacle := forking.obstacle():
            return f"importing {name} {obstacle}"
    _rehearse()  # Before the probe, or every fork would seem to have run a session.
    probe.install()
    gc.collect()
    end_preloading()
    return None


def begin_preloading() -> None:
    atexit.register(exiting.flush_streams)  # Early, so that it runs after the libraries' handlers.
    caching.install()
    import random

    usual = random.Random.seed

    def seed(self: Any, a: Any = None, *more: Any, **named: Any) -> None:
        _unseeded.pop(id(self), None)
        _unseeded.update({id(self): self} if a is None and _is_the_parent else {})
        usual(self, a, *more, **named)

    random.Random.seed = seed  # type: ignore[method-assign]


def end_preloading() -> None:
    """More may be loaded later, and it is then called again."""
    sys.stdout.flush()
    sys.stderr.flush()
    if numpy := sys.modules.get("numpy.random"):
        # Without a seed, such a generator takes 128 bits from the system.
        for one in (one for one in gc.get_objects() if issubclass(type(one), numpy.BitGenerator)):
            entropy = getattr(one._seed_seq, "entropy", 0)
            _unseeded.update({id(one): one} if type(entropy) is int and entropy >> 96 else {})
    import weakref

    # A temporary folder, say, must outlast the first fork that exits.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
    # The collector would otherwise touch, and so copy, every page of ours in every fork.
    exiting.freeze()


def _rehearse() -> None:
    """unittest.main() imports several modules on first use. Here that is paid once."""
    if unittest := sys.modules.get("unittest"):
        with suppress(Exception, SystemExit):
            runner = unittest.TextTestRunner(io.StringIO())
            unittest.main(type(sys)("rehearsal"), argv=[""], testRunner=runner, exit=False)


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
    global _is_the_parent
    _is_the_parent = False
    for one in list(_unseeded.values()):
        one.seed() if hasattr(one, "seed") else setattr(one, "state", type(one)().state)
    # `random` reseeds itself in a fork.
    if "numpy.random" in loaded:
        loaded["numpy.random"].seed()
    from ci_toolkit.inside.frameworks import torch

    torch.reseed()
    if "multiprocessing.process" in loaded:
        loaded["multiprocessing.process"].current_process().authkey = os.urandom(32)
