"""Records what a test file's processes use of the checkout. `tracer.py` has the records' form."""

from __future__ import annotations

from ci_toolkit.inside import with_hook

#: Holds the file for the records, a line break, and the checkout.
VARIABLE = "CI_TOOLKIT_TRACE"
#: For `origins.py`: the file for its notes, the checkout, and the other commit's folder.
ORIGINS_VARIABLE = "CI_TOOLKIT_ORIGINS"


def variables(trace: str, python_path: str) -> dict[str, str]:
    """The variables that make a step write `trace`, given the PYTHONPATH that it would have."""
    return {**({VARIABLE: trace} if trace else {}), "PYTHONPATH": with_hook(python_path)}
