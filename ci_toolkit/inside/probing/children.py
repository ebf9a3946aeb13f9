"""Notes the processes that a script starts outside its test sessions, and how it leaves.

An audit hook would see the same, but it could never be removed and would slow every test down.
"""

from __future__ import annotations

import os

from ci_toolkit.inside.probing import calls, sessions

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

count = 0
#: Whether one of them can run this file's tests: a copy of this process, or a command that names
#: the file. What it ran cannot be seen from here.
has_the_file = False


def watch_os(os: Any) -> None:
    os.register_at_fork(after_in_parent=_forked, after_in_child=calls.stop)
    for name in ("system", "posix_spawn", "posix_spawnp"):
        setattr(os, name, _noting(getattr(os, name)))


def watch_subprocess(subprocess: Any) -> None:
    subprocess.Popen.__init__ = _noting(subprocess.Popen.__init__)


def watch_multiprocessing(process: Any) -> None:
    process.BaseProcess.start = _noting(process.BaseProcess.start, copy=True)


def before_os_exit(action: Callable[[int], None]) -> None:
    """`os._exit` skips the exit handlers, so `action` is called first."""
    leave = os._exit

    def _exit(status: int) -> Any:
        try:
            action(status)
        finally:
            leave(status)

    os._exit = _exit


def _noting(start: Callable[..., Any], copy: bool = False) -> Callable[..., Any]:
    def noted(*arguments: Any, **keywords: Any) -> Any:
        if copy:
            _forked()
        else:
            words = [word for word in arguments[:2] if not hasattr(word, "communicate")]
            name = os.path.basename(calls.file).rpartition(".")[0]
            _note(name in repr([words, keywords.get("args")]))
        return start(*arguments, **keywords)

    for name in ("__name__", "__qualname__", "__doc__"):
        setattr(noted, name, getattr(start, name))
    noted.__wrapped__ = start  # type: ignore[attr-defined]
    return noted


def _forked() -> None:
    _note(True)


def _note(with_the_file: bool) -> None:
    global count, has_the_file
    if calls.file and not sessions.nested():
        count += 1
        has_the_file = has_the_file or with_the_file
