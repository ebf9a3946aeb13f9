"""Ends a process whose tests have ended and that does not exit, after logging its stacks.

It uses a timer with the default action of SIGALRM, so it also works in a container, while the GIL
is held, and in a C library's exit handlers, after the interpreter has gone.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import faulthandler
import os

from ci_toolkit.inside import STACK_SIGNAL
from ci_toolkit.inside.probing import record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_log = 2
#: The test file's own handler and timer, while ours is running.
_replaced: tuple[Any, tuple[float, float]] | None = None


def log_stacks_on_request() -> None:
    """Logs every thread's stack on a crash, and on the keeper's signal at the time limit."""
    global _log
    _log = os.dup(2)  # pytest points descriptor 2 at its own capture.
    faulthandler.register(STACK_SIGNAL, _log)
    if not faulthandler.is_enabled():
        faulthandler.enable()


def start() -> None:
    global _replaced
    seconds = record.settings.exit_wait
    if seconds and not _replaced:
        handler = _set_handler(_signal.SIG_DFL)
        faulthandler.register(_signal.SIGALRM, _log, chain=True)
        record.write("exit-wait", seconds)
        _replaced = (handler, _signal.setitimer(_signal.ITIMER_REAL, seconds))


def start_for(config: Any) -> None:
    """A session that still writes its summary is not hung, so each write restarts the wait."""
    start()
    if _replaced and (reporter := config.pluginmanager.get_plugin("terminalreporter")):
        write = reporter._tw.write

        def write_in_time(*text: Any, **style: Any) -> None:
            if _replaced:
                _signal.setitimer(_signal.ITIMER_REAL, record.settings.exit_wait)
            write(*text, **style)

        reporter._tw.write = write_in_time


def cancel() -> None:
    global _replaced
    if _replaced:
        (handler, timer), _replaced = _replaced, None
        _signal.setitimer(_signal.ITIMER_REAL, *timer)
        faulthandler.unregister(_signal.SIGALRM)
        _set_handler(handler)
        record.write("exit-wait", 0)


def _set_handler(handler: Any) -> Any:
    try:
        return None if handler is None else _signal.signal(_signal.SIGALRM, handler)
    except ValueError:  # Only the main thread may set a handler.
        return None
