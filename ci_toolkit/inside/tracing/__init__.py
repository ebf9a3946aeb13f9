"""Records what a test file's processes use of the checkout. `tracer.py` has the records' form."""

from __future__ import annotations

import os

#: Holds the file for the records, a line break, and the checkout.
VARIABLE = "CI_TOOLKIT_TRACE"
#: For `origins.py`: the file for its notes, the checkout, and the other commit's folder.
ORIGINS_VARIABLE = "CI_TOOLKIT_ORIGINS"
#: First on PYTHONPATH, so that every Python process loads our `sitecustomize`.
HOOK_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "hook")


def variables(trace: str, python_path: str) -> dict[str, str]:
    """The variables that make a step write `trace`, given the PYTHONPATH that it would have."""
    others = [entry for entry in python_path.split(os.pathsep) if entry != HOOK_FOLDER]
    path = os.pathsep.join([HOOK_FOLDER, *(others if python_path else ())])
    return {**({VARIABLE: trace} if trace else {}), "PYTHONPATH": path}
