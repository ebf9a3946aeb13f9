"""Runs in every Python process of a triage's run at another commit, which has a folder of its own.

It leads imports that would come from the user's checkout to that folder, as those of an editable
install would. It then notes, one to a line, each path that is still taken from the checkout, and
each module's file, so that triage can tell whose code really ran. It also notes the programs that
are started, and the files that are sought in that folder in vain.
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
_getcwd, _access, _environ = os.getcwd, os.access, os.environ
_APPEND = os.O_WRONLY | os.O_APPEND | os.O_CREAT
_record, _checkout, _copy = os.environ.get(VARIABLE, "\n\n").split("\n")
_HOOK: str = globals().get("HOOK_FOLDER", "")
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


def _opened(path: Any) -> None:
    _used(path, False)
    if not isinstance(path, int):
        name = os.path.join(_getcwd(), os.fsdecode(path))
        if name.startswith(f"{_copy}/") and not (name.endswith(".pyc") or _access(name, 0)):
            _note(f"absent {name}")


def _runs(program: Any, words: Any, folder: Any = None, env: Any = None) -> None:
    words = [words] if isinstance(words, (str, bytes, os.PathLike)) else words
    words = [os.fsdecode(word) for word in (program, *list(words)[1:])]
    for word in words:
        _used(word, False)
    given = {os.fsdecode(k): os.fsdecode(v) for k, v in (_environ if env is None else env).items()}
    inherits = VARIABLE in given and _HOOK in given.get("PYTHONPATH", "").split(":")
    place = os.path.join(_getcwd(), os.fsdecode(folder or "."))
    _note(f"run {(words, place, inherits, given.get('PATH', os.defpath))!a}")


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    try:
        if event == "exec":
            _used(getattr(arguments[0], "co_filename", None), True)
        elif event in ("import", "ctypes.dlopen"):  # An extension's import names its file.
            _used(arguments[event == "import"], True)
        elif event == "open" and not arguments[2] & os.O_WRONLY:
            _opened(arguments[0])
        elif event == "subprocess.Popen":
            _runs(*arguments)
        elif event in ("os.exec", "os.posix_spawn"):
            _runs(arguments[0], arguments[1], None, arguments[2])
        elif event == "os.system":
            _runs("/bin/sh", ["sh", "-c", arguments[0]])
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
    sys.path[:] = [entry if entry == _HOOK else _moved(entry) for entry in sys.path]
    first = next((n for n, one in enumerate(sys.meta_path) if "editable" in str(one).lower()), None)
    if first is not None:
        sys.meta_path.insert(first, _Finder)
    _note("began")
    sys.addaudithook(_audit)
