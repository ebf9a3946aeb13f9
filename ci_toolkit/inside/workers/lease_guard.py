"""Keeps conftests and imports from pointing a process at devices that it does not hold.

An assignment is corrected as it is made, so no device can be used in between. Whatever a test or a
fixture sets is left alone.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from ci_toolkit.inside.frameworks import jax, torch
from ci_toolkit.inside.probing import record
from ci_toolkit.inside.probing.accelerator import NO_DEVICE

#: pytest's functions below which a test or a fixture runs.
_IN_A_TEST = {"pytest_runtest_call", "pytest_fixture_setup", "finish", "teardown_exact"}


class LeaseGuard:
    def __init__(self, names: Sequence[str], say: Callable[[str], None]) -> None:
        self._leased = {name: os.environ[name] for name in names if name in os.environ}
        self._say = say
        if self._leased:
            self._install()

    def misuse(self) -> str:
        """Corrects what was set past `os.environ`. Returns why that is too late, if it is."""
        import ctypes

        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_char_p
        for name in self._leased:
            found = getenv(name.encode())
            if self._leaves_lease(name, value := None if found is None else os.fsdecode(found)):
                if any(torch.initialised()) or jax.is_initialised():
                    return f"{self._change(name, value)}, and a device has already been used"
                self._put_back(name, value)
        return ""

    def _install(self) -> None:
        environ: Any = type(os.environ)
        assign, delete = environ.__setitem__, environ.__delitem__
        self._assign = assign

        def guarded_assign(own: Any, name: Any, value: Any) -> None:
            if not self._refuses(name, value):
                assign(own, name, value)

        def guarded_delete(own: Any, name: Any) -> None:
            if not self._refuses(name, None):
                delete(own, name)

        environ.__setitem__, environ.__delitem__ = guarded_assign, guarded_delete

    def _refuses(self, name: Any, value: Any) -> bool:
        if name not in self._leased or not isinstance(value, (str, type(None))):
            return False
        if not self._leaves_lease(name, value) or os.getpid() != record.pid or _is_in_a_test():
            return False
        self._put_back(name, value)
        return True

    def _leaves_lease(self, name: str, value: str | None) -> bool:
        allowed = {*self._leased[name].split(","), *NO_DEVICE}
        return value is None or not {id.strip() for id in value.split(",")} <= allowed

    def _put_back(self, name: str, value: str | None) -> None:
        self._assign(os.environ, name, self._leased[name])
        self._say(f"{self._change(name, value)}, so it was put back to {self._leased[name]!r}.")

    def _change(self, name: str, value: str | None) -> str:
        change = "unset" if value is None else f"set to {value!r}"
        return f"{name} was {change} by a conftest or an import, outside this worker's lease"


def _is_in_a_test() -> bool:
    frame: Any = sys._getframe()
    while frame:
        is_pytests = frame.f_globals.get("__name__", "").startswith("_pytest.")
        if is_pytests and frame.f_code.co_name in _IN_A_TEST:
            return True
        frame = frame.f_back
    return threading.current_thread() is not threading.main_thread()
