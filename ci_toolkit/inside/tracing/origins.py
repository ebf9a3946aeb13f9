"""Runs in every Python process of a triage's run at another commit, which has a folder of its own.

It leads imports that would come from the user's checkout to that folder, as those of an editable
install would. It then notes, one to a line, each path that is still taken from the checkout, and
each module's file, so that triage can tell whose code really ran.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

VARIABLE = "CI_TOOLKIT_ORIGINS"
#: Tests patch the functions of `os`, so ours are taken before any test runs.
_open, _write, _close, _realpath = os.open, os.write, os.close, os.path.realpath
_APPEND = os.O_WRONLY | os.O_APPEND | os.O_CREAT
_record, _checkout, _copy = os.environ.get(VARIABLE, "\n\n").split("\n")
_seen: set[object] = set()


def _note(path: str) -> None:
    descriptor = _open(_record, _APPEND, 0o600)
    try:
        _write(descriptor, os.fsencode(f"{path}\n"))
    finally:
        _close(descriptor)


def _used(path: Any, is_code: bool) -> None:
    if isinstance(path, (str, bytes, os.PathLike)) and (name := os.fsdecode(path))[:1] == "/":
        is_installed = "-packages/" in name
        if (is_code or not is_installed) and name not in _seen:
            _seen.add(name)
            real = name if is_installed else _realpath(name)
            if is_code or real.startswith(f"{_checkout}/"):
                _note(f"{'code' if is_code else 'data'} {real}")


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    try:
        if event == "exec":
            _used(getattr(arguments[0], "co_filename", None), True)
        elif event in ("import", "ctypes.dlopen"):  # An extension's import names its file.
            _used(arguments[event == "import"], True)
        elif event == "open" and not arguments[2] & os.O_WRONLY:
            _used(arguments[0], False)
        elif event == "subprocess.Popen":
            for word in (arguments[0], *arguments[1]):
                _used(word, False)
    except (OSError, TypeError, ValueError):  # The run is over, or the call will fail anyway.
        pass


def _moved(path: str) -> str:
    """The same place in the other commit's folder. A virtual environment stays where it is."""
    real = _realpath(path)
    is_ours = f"{real}/".startswith(f"{_checkout}/") and os.path.isabs(path)
    moved = _copy + real[len(_checkout) :]
    return moved if is_ours and "-packages" not in real and os.path.exists(moved) else path


class _Finder:
    """An editable install may find its packages by a finder of its own, and not by `sys.path`."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        if path or PathFinder.find_spec(name):
            return None
        editable = (one for one in sys.meta_path if "editable" in str(one).lower())
        spec = next(filter(None, (one.find_spec(name, None) for one in editable)), None)
        if not (spec and spec.origin and (moved := _moved(spec.origin)) != spec.origin):
            return None
        from importlib.util import spec_from_file_location

        return spec_from_file_location(name, moved)


if _record:
    sys.path[:] = [
        entry if entry == globals()["HOOK_FOLDER"] else _moved(entry) for entry in sys.path
    ]
    first = next((n for n, one in enumerate(sys.meta_path) if "editable" in str(one).lower()), None)
    if first is not None:
        sys.meta_path.insert(first, _Finder)
    _note("began")
    sys.addaudithook(_audit)
