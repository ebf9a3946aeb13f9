"""Starts the tracer and the compile cache, and then gives way to the usual `sitecustomize`.

Any Python that a test starts reads this file, so it must stay plain enough for all versions.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_INSIDE = os.path.dirname(_HERE)


def _run(path):  # type: ignore[no-untyped-def]
    """The file is kept out of sys.modules, where pyfakefs and its like would patch it."""
    from importlib.machinery import SourceFileLoader

    loader = SourceFileLoader("ci_toolkit_hook", os.path.join(_INSIDE, path))
    names = {"__name__": loader.name, "HOOK_FOLDER": _HERE}
    exec(loader.get_code(loader.name), names)  # type: ignore[arg-type]
    return names


def _cache(framework):  # type: ignore[no-untyped-def]
    """Our package is imported only now, and its neighbours must not become importable."""
    sys.path.insert(0, os.path.dirname(os.path.dirname(_INSIDE)))
    try:
        try:
            __import__("ci_toolkit")
        finally:
            del sys.path[0]
        __import__("ci_toolkit.inside.caching", fromlist=["install"]).install()
    except Exception:  # The variables alone keep this process's caches safe.
        pass


def _start():  # type: ignore[no-untyped-def]
    is_triage = "CI_TOOLKIT_ORIGINS" in os.environ
    is_watched = is_triage or "CI_TOOLKIT_TRACE" in os.environ
    try:
        if is_watched:
            _run("tracing/origins.py" if is_triage else "tracing/tracer.py")  # type: ignore[no-untyped-call]
        if "CI_TOOLKIT_CACHE_IN_USE" in os.environ:
            when_loaded = _run("imports.py")["when_loaded"]  # type: ignore[no-untyped-call]
            for framework in ("jax", "triton", "torch"):
                when_loaded(framework, _cache)
    except Exception:
        if "CI_TOOLKIT_TRACE" in os.environ:
            with open(os.environ["CI_TOOLKIT_TRACE"].split("\n")[0], "a") as trace:
                trace.write("('blind', 'a Python that could not be traced')\n")
    ours, place = sys.modules.pop("sitecustomize"), sys.path.index(_HERE)
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    try:
        __import__("sitecustomize")
    except ImportError as error:
        sys.modules["sitecustomize"] = ours
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        if is_watched:  # torch makes its children's PYTHONPATH of sys.path.
            sys.path.insert(place, _HERE)


_start()  # type: ignore[no-untyped-call]
