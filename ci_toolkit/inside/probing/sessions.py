"""Knows which test sessions are under way, and what they have covered.

A session that a test starts for its own purposes is nested, and is not counted. Sessions that a
script starts in several threads are not nested.
"""

from __future__ import annotations

import sys
from _thread import get_ident

from ci_toolkit.inside.probing import calls, exit_wait, record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_NESTED = "_ci_toolkit_in_session"

#: The framework of each open session, by its thread.
_open: dict[int, str] = {}
began = False
#: The tests that unittest has run, and the classes and files whose set-up failed or skipped.
covered: set[str] = set()
#: Whether pytest has collected the main file, or the user has named the tests to run.
selected = False
#: The line of the script's top level from which unittest.main() was last called.
unittest_main_line = 0
_has_concluded = False


def nested() -> bool:
    if not _open:
        return False
    if get_ident() in _open or "pytest" in list(_open.values()):
        return True
    threading = sys.modules.get("threading")
    return bool(threading and getattr(threading.current_thread(), _NESTED, False))


def enter(framework: str) -> None:
    global began
    began = True
    exit_wait.cancel()
    calls.pause()
    _open[get_ident()] = framework
    record.write("session", framework)
    record.write_new_secrets()


def leave() -> None:
    _open.pop(get_ident(), None)
    if calls.awaited:
        calls.forget({test.partition("::")[2] for test in covered if test.startswith(calls.file)})
    calls.resume()
    if calls.exiting and not _open:
        exit_wait.start()


def main_returned() -> None:
    """pytest.main() has given control back to the file, which may have more to do."""
    if not calls.exiting:
        exit_wait.cancel()


def code_ended() -> None:
    """The file's own code has come to its end. Only sessions in other threads may still run."""
    calls.exiting = True
    if not _open and (began or calls.started):
        exit_wait.start()


def conclude() -> None:
    """Records what is known only once the tests have ended. A fork says nothing."""
    global _has_concluded
    is_ours = record.path and record.Os.getpid() == record.pid
    if is_ours and not (_has_concluded or _open_elsewhere()):
        _has_concluded = True
        record.write_new_secrets()
        if record.settings.accelerator or "torch" in sys.modules:
            from ci_toolkit.inside.probing import accelerator

            accelerator.conclude()


def _open_elsewhere() -> bool:
    return any(thread != get_ident() for thread in list(_open))


def watch_threads(threading: Any) -> None:
    """A thread that a test starts belongs to that test's session."""
    start = threading.Thread.start

    def start_in_session(thread: Any) -> Any:
        if nested():
            setattr(thread, _NESTED, True)
        return start(thread)

    threading.Thread.start = start_in_session
    calls.follow_threads()
