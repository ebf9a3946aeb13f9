"""Sees which tests a script calls by itself, and whether its __main__ block does anything.

A profile function slows every call down. So it is on only while the script's top-level code runs
outside any test session, and only until there is nothing more to learn.
"""

from __future__ import annotations

import os
import sys
from _thread import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_STANDARD = (os.path.dirname(os.__file__), "<frozen", os.path.dirname(__file__))
_MAIN_THREAD = get_ident()

file = ""
#: The tests that have yet to be called. A key is a code object, or a function's name in `file`.
awaited: dict[object, list[str]] = {}
started: set[str] = set()
#: Whether a function of the file has been called, and whether one of another project has.
called_own = called_other = False
#: Set where another profiler took our place, so that calls may have been missed.
blind = False
#: The script's code has ended. What the main thread calls now are libraries' exit handlers.
exiting = False
_wanted = False
_in_main_block = False
_pauses = 0
_on = False


def watch(main_block: bool = False) -> None:
    global _wanted, _in_main_block, called_own, called_other
    if main_block and not _in_main_block:
        called_own = called_other = False
    _wanted, _in_main_block = True, _in_main_block or main_block
    _update()


def stop() -> None:
    global _wanted
    _wanted = False
    _update()


def pause() -> None:
    global _pauses
    _pauses += 1
    _update()


def resume() -> None:
    global _pauses
    _pauses -= 1
    _update()


def forget(tests: set[str]) -> None:
    """A session has run these, so there is no need to watch for them."""
    global called_own
    called_own = called_own or bool(tests)
    for key in [key for key, names in awaited.items() if tests.issuperset(names)]:
        del awaited[key]


def follow_threads() -> None:
    if _on and (threading := sys.modules.get("threading")):
        threading.setprofile(_on_call)


def _update() -> None:
    global _on, blind
    undecided = _in_main_block and not (called_own or called_other or started)
    on = _wanted and not _pauses and bool(awaited or undecided)
    present = sys.getprofile()
    foreign = present not in (None, _on_call)
    if (foreign and on) or (_on and present is not _on_call and get_ident() == _MAIN_THREAD):
        blind = True
    if not foreign and on != _on:
        _on = on
        sys.setprofile(_on_call if on else None)
        if threading := sys.modules.get("threading"):
            threading.setprofile(_on_call if on else None)


def _on_call(frame: FrameType, event: str, function: Any) -> None:
    global called_own, called_other
    if event == "call":
        code = frame.f_code
        own = code.co_filename == file
        started.update(awaited.pop(code, ()), awaited.pop(code.co_name, ()) if own else ())
        if own:
            # The module and its comprehensions are not functions that the file defines.
            called_own = called_own or code.co_name[0] != "<" or code.co_name == "<lambda>"
        elif not code.co_filename.startswith(_STANDARD) or "-packages" in code.co_filename:
            called_other = called_other or not (exiting and get_ident() == _MAIN_THREAD)
    elif event == "c_call" and frame.f_code.co_filename == file:
        module = getattr(function, "__module__", None) or "builtins"
        called_other = called_other or module not in sys.builtin_module_names
    else:
        return
    if not _on:
        sys.setprofile(None)  # This is a thread that began while we were watching.
    elif not awaited:
        _update()
