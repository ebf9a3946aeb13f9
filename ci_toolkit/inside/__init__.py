"""Code that runs in the user's interpreter: standard library only, Python 3.9 and later.

`start.py` is the entry. `keeping` may import `probing`, but not the other way round.
"""

import _signal  # type: ignore[import-not-found]

#: A keeper sends it to ask for every thread's stack. A process with no handler for it ignores it.
STACK_SIGNAL: int = _signal.SIGURG
