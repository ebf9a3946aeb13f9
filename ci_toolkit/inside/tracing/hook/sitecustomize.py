"""Starts the tracer, and then gives way to the `sitecustomize` that Python would have loaded.

Any Python that a test starts reads this file, so it must stay plain enough for all versions.
"""

import os
import sys


def _start():  # type: ignore[no-untyped-def]
    here = os.path.dirname(os.path.abspath(__file__))
    try:
        from importlib.machinery import SourceFileLoader

        # It is kept out of sys.modules, where pyfakefs and its like would patch it.
        name = "origins.py" if "CI_TOOLKIT_ORIGINS" in os.environ else "tracer.py"
        loader = SourceFileLoader("ci_toolkit_tracer", os.path.join(here, "..", name))
        code = loader.get_code(loader.name)
        exec(code, {"__name__": loader.name, "HOOK_FOLDER": here})  # type: ignore[arg-type]
    except Exception:
        if "CI_TOOLKIT_TRACE" in os.environ:
            with open(os.environ["CI_TOOLKIT_TRACE"].split("\n")[0], "a") as trace:
                trace.write("('blind', 'a Python that could not be traced')\n")
    # Our folder goes back afterwards, since torch makes its children's PYTHONPATH of sys.path.
    ours, place = sys.modules.pop("sitecustomize"), sys.path.index(here)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    try:
        __import__("sitecustomize")
    except ImportError as error:
        sys.modules["sitecustomize"] = ours
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.path.insert(place, here)


_start()  # type: ignore[no-untyped-call]
