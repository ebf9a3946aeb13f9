"""Gives the frameworks of this process keys that miss no edit, and entries that outlast the run.

Without it, their variables lead them to a folder that lasts only as long as the checkout's content.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import PathFinder

from ci_toolkit.inside import with_hook
from ci_toolkit.inside.imports import when_loaded

#: Holds `store.Settings` as JSON.
VARIABLE = "CI_TOOLKIT_CACHE_IN_USE"
#: The modules that are patched once they have loaded, each with our module that does it.
_PATCHERS = {"jax": "jax", "triton": "triton", "torch._inductor.codecache": "inductor"}
#: The variable's value at the start, since tests clear the environment.
encoded = ""


def install() -> None:
    """A fork of the warm parent calls this again, as it may have other settings."""
    global encoded
    is_first, encoded = not encoded, os.environ.get(VARIABLE, encoded)
    if not encoded:
        return
    packages = [name.partition(".")[0] for name in _PATCHERS]
    if any(package in sys.modules or PathFinder.find_spec(package) for package in packages):
        os.environ["PYTHONPATH"] = with_hook(os.environ.get("PYTHONPATH", ""))
    for name in _PATCHERS if is_first else ():
        when_loaded(name, _patch)


def _patch(module: object) -> None:
    from ci_toolkit.inside.caching import store

    name = _PATCHERS.get(getattr(module, "__name__", ""))
    if not name:  # A conftest has put a mock in its place.
        return
    framework = __import__(f"ci_toolkit.inside.frameworks.{name}", fromlist=["patch_cache"])
    try:
        framework.patch_cache()
    except (AttributeError, KeyError, TypeError):
        package = sys.modules.get(module.__name__.partition(".")[0])  # type: ignore[attr-defined]
        if version := getattr(package, "__version__", None):
            store.note("unknown", f"{name} {version}")
