"""Records what a test file's processes use of the checkout. `tracer.py` has the records' form."""

from __future__ import annotations

import os
import sys

from ci_toolkit.inside import HOOK_FOLDER, with_hook

#: Holds the file for the records, a line break, and the checkout.
VARIABLE = "CI_TOOLKIT_TRACE"
#: For `origins.py`: the file for its notes, the checkout, and the other commit's folder.
ORIGINS_VARIABLE = "CI_TOOLKIT_ORIGINS"
#: Wherever a conftest lies, these hooks of it act on all tests.
WIDE_HOOKS = ("pytest_collection_modifyitems", "pytest_configure", "pytest_addoption")


def variables(trace: str, python_path: str) -> dict[str, str]:
    """The variables that make a step write `trace`, given the PYTHONPATH that it would have."""
    return {**({VARIABLE: trace} if trace else {}), "PYTHONPATH": with_hook(python_path)}


def pass_on(trace: str) -> None:
    """From now on, the Python processes that this one starts write `trace`."""
    os.environ.update(variables(trace, os.environ.get("PYTHONPATH", "")))
    if HOOK_FOLDER not in sys.path:  # torch makes its children's PYTHONPATH of sys.path.
        sys.path.insert(0, HOOK_FOLDER)


def start(trace: str) -> None:
    """Traces this process too. If it is traced already, it goes on in the new file."""
    pass_on(trace)
    if follow := getattr(sys, "_ci_toolkit_follow_trace", None):
        return follow()  # type: ignore[no-any-return]
    from importlib.machinery import SourceFileLoader

    # As in `sitecustomize.py`, it is kept out of sys.modules.
    loader = SourceFileLoader("ci_toolkit_hook", f"{os.path.dirname(__file__)}/tracer.py")
    return exec(loader.get_code(loader.name), {"__name__": loader.name, "HOOK_FOLDER": HOOK_FOLDER})  # type: ignore[arg-type]


def note_imports(names: list[str]) -> None:
    """For the modules that a fork gets from its parent, without looking for them."""
    if note := getattr(sys, "_ci_toolkit_note", None):
        for name in (name for name in names if "." not in name):
            note("seek", name)
