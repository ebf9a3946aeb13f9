"""Code that runs in the user's interpreter: standard library only, Python 3.9 and later.

`start.py` is the entry. `keeping` may import `probing`, but not the other way round.
"""

import _signal  # type: ignore[import-not-found]
import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))
START_SCRIPT = os.path.join(_FOLDER, "start.py")
#: First on PYTHONPATH, it makes every Python process load our `sitecustomize`.
HOOK_FOLDER = os.path.join(_FOLDER, "hook")
#: In place of the modules, it makes a warm parent follow the imports of a lane's processes.
FOLLOW = "--follow"
#: A keeper sends it to ask for every thread's stack. A process with no handler for it ignores it.
STACK_SIGNAL: int = _signal.SIGURG
#: Inside an attempt's artifact folder.
DUMP_FOLDER = "crash-dumps"
#: It names a folder for pytest's cache and reports, in a run that must leave the user's alone.
ASIDE_VARIABLE = "CI_TOOLKIT_ASIDE"
#: The release of the interpreter that has loaded this module.
PYTHON = "{}.{}".format(*sys.version_info)
COVERAGE_ARTIFACT = "ci-toolkit-coverage.sqlite"


def with_hook(python_path: str, hook_folder: str = HOOK_FOLDER) -> str:
    others = [entry for entry in python_path.split(os.pathsep) if entry != hook_folder]
    return os.pathsep.join([hook_folder, *(others if python_path else ())])
