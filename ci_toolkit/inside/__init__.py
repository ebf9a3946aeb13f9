"""Code that runs in the user's interpreter: standard library only, Python 3.9 and later.

`start.py` is the entry. `keeping` may import `probing`, but not the other way round.
"""

import _signal  # type: ignore[import-not-found]
import os

START_SCRIPT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "start.py")
#: A keeper sends it to ask for every thread's stack. A process with no handler for it ignores it.
STACK_SIGNAL: int = _signal.SIGURG
#: Inside an attempt's artifact folder.
DUMP_FOLDER = "crash-dumps"
#: It names a folder for pytest's cache and reports, in a run that must leave the user's alone.
ASIDE_VARIABLE = "CI_TOOLKIT_ASIDE"
COVERAGE_ARTIFACT = "ci-toolkit-coverage.sqlite"
