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
#: It names a folder that takes the place of `.pytest_cache`.
PYTEST_CACHE_VARIABLE = "CI_TOOLKIT_PYTEST_CACHE"
COVERAGE_ARTIFACT = "ci-toolkit-coverage.sqlite"
