"""Starts the tracer, and then gives way to the `sitecustomize` that Python would have loaded.

Any Python that a test starts reads this file, so it must stay plain enough for all versions.
"""

import os
import sys


def _start():  # type: ignore[no-untyped-def]
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    try:
        from importlib.machinery import SourceFileLoader

        # It is kept out of sys.modules, where pyfakefs and its like would patch it.
        loader = SourceFileLoader("ci_toolkit_tracer", os.path.join(here, "..", "tracer.py"))
        code = loader.get_code(loader.name)
        exec(code, {"__name__": loader.name, "HOOK_FOLDER": here})  # type: ignore[arg-type]
    except Exception:
        if "CI_TOOLKIT_TRACE" in os.environ:
            with open(os.environ["CI_TOOLKIT_TRACE"].split("\n")[0], "a") as trace:
                trace.write("('blind', 'a Python that could not be traced')\n")
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        sys.modules["sitecustomize"] = ours
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise


_start()  # type: ignore[no-untyped-call]
