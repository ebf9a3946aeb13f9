"""Runs in every Python process of a traced step. It appends a line for each fact when it first
sees it, so a process that is killed has lost nothing. Each line is a Python literal:

("load", PATH)               a module's source or bytecode was loaded, and its functions are traced
("enter", PATH, NAME)        a function was entered, or its code was looked at
("read", PATH), ("write", PATH), ("list", PATH)
("seek", MODULE)             the import system looked for it, whether or not it was found
("run", WORDS, FOLDER, INHERITS, PATH)   a program was started; INHERITS: it got our variables
("blind", WHY)               something happened that could not be followed

Paths are relative to the checkout, and nothing outside it is recorded.
"""

from __future__ import annotations

import _posixsubprocess
import _thread
import os
import posix
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType, FrameType
    from typing import Any

    HOOK_FOLDER = ""

VARIABLE = "CI_TOOLKIT_TRACE"
#: Tests patch the functions of `os`, so ours are taken before any test runs.
_open, _write, _close, _getcwd = posix.open, posix.write, posix.close, posix.getcwd
_readlink, _fspath, _environ = posix.readlink, posix.fspath, os.environ
_normpath, _frame, _decode = os.path.normpath, sys._getframe, os.fsdecode
_APPEND, _MODE_BITS = os.O_WRONLY | os.O_APPEND | os.O_CREAT, os.O_TRUNC | os.O_EXCL
_WRITE_ONLY = os.O_WRONLY
_access, _HOOKS = posix.access, ("sitecustomize.py", "sitecustomize")
_MOST_LINKS = 40
#: These open a file on behalf of their caller.
_OPENERS = ("pathlib", "tokenize", "codecs", "io", "os", "py._path", "_pytest._py")
#: These read a module's source only to run it, or to measure its coverage.
_LOADERS = ("runpy", "zipimport", "_pytest.assertion.rewrite", "ci_toolkit.inside", "coverage")
_IMPORT_SYSTEM = ("importlib._bootstrap_external", "_frozen_importlib_external")
#: These show lines of the code that is running, and nothing depends on those.
_QUOTERS = ("traceback", "warnings", "_py_warnings", "linecache")
#: These list folders only to find modules or installed packages.
_SEEKERS = (*_IMPORT_SYSTEM, "importlib.metadata", "importlib_metadata", "pkg_resources", "site")

_trace = _root = ""
_seen: set[tuple[object, ...]] = set()
_real: dict[str, str] = {}
_inside: dict[str, tuple[str, ...]] = {}
_looking: set[int] = set()
_monitoring = False


def _note(*record: object) -> None:
    if record not in _seen:
        _seen.add(record)
        try:
            descriptor = _open(_trace, _APPEND, 0o600)
        except FileNotFoundError:  # The run is over, and this process has outlived it.
            return
        try:
            _write(descriptor, f"{record!a}\n".encode())
        finally:
            _close(descriptor)


def _resolved(path: str, links: int = 0) -> str:
    if (real := _real.get(path)) is None:
        folder, _, name = path.rpartition("/")
        folder = _resolved(folder, links) if folder else ""
        real = _normpath(f"{folder}/{name}")
        try:
            target = _readlink(real)
            if links < _MOST_LINKS:
                real = _resolved(target if target[0] == "/" else f"{folder}/{target}", links + 1)
        except (OSError, ValueError):
            pass
        real = _real[path] = real.rstrip("/")
    return real


def _in_checkout(given: Any) -> tuple[str, ...]:
    """A path's names in the checkout, both as it was given and with links followed."""
    path = _decode(_fspath(given))
    path = path if path[:1] == "/" else f"{_getcwd()}/{path}"
    if (names := _inside.get(path)) is None:
        spellings = {f"{_normpath(path)}/", f"{_resolved(path)}/"}
        names = _inside[path] = tuple(
            one[len(_root) : -1]
            for one in spellings
            if one.startswith(_root) and "/site-packages/" not in one[len(_root) - 1 :]
        )
    return names


def _caller(frame: FrameType | None, past: tuple[str, ...]) -> FrameType | None:
    while frame and _is_in(frame, past):
        frame = frame.f_back
    return frame


def _is_in(frame: FrameType, packages: tuple[str, ...]) -> bool:
    name = f"{frame.f_globals.get('__name__')}."
    return any(name.startswith(f"{package}.") for package in packages)


def _only_loads(frame: FrameType | None) -> bool:
    if frame is None:  # Python itself opens the script that it runs.
        return True
    if _is_in(frame, _IMPORT_SYSTEM):
        return bool(frame.f_back and frame.f_back.f_code.co_name == "get_code")
    return _is_in(frame, _LOADERS)


def _source_of(path: str) -> str:
    """The module that a cached file stands for, or the empty string. Its name may have dots."""
    folder, _, file = path.rpartition("/")
    name, is_bytecode, _ = file.rpartition(f".{sys.implementation.cache_tag}")
    if folder.rpartition("/")[2] == "__pycache__":  # Numba keeps its entries there too.
        return f"{folder[: -len('__pycache__')]}{name or file.partition('.')[0]}.py"
    prefix = (sys.pycache_prefix or "").rstrip("/")
    is_in_prefix = is_bytecode and prefix and folder.startswith(f"{prefix}/")
    return f"{folder[len(prefix) :]}/{name}.py" if is_in_prefix else ""


def _executed(code: Any) -> None:
    """Without sys.monitoring, only this shows a module whose loader has a cache of its own."""
    if not _monitoring and (file := getattr(code, "co_filename", "<"))[:1] != "<":
        for name in _in_checkout(file):
            _note("read", name)


def _opened(path: Any, mode: Any, flags: int) -> None:
    if isinstance(path, int) or path == _trace:
        return
    is_write = flags & _MODE_BITS or flags & _WRITE_ONLY
    if source := _source_of(_decode(_fspath(path))):
        for name in () if is_write else _in_checkout(source):
            _note("load" if _monitoring else "read", name)
        return
    if not (names := _in_checkout(path)):
        return
    frame = _caller(_frame(1).f_back, _OPENERS)
    for name in names:
        if is_write:
            if flags & _MODE_BITS:
                _note("write", name)
        elif _monitoring and name.endswith(".py") and _only_loads(frame):
            _note("load", name)
        elif not (_monitoring and frame and _is_in(frame, ("linecache",))):
            _note("read", name)


def _listed(path: Any) -> None:
    path = _readlink(f"/proc/self/fd/{path}") if isinstance(path, int) else path or "."
    if names := _in_checkout(path):
        frame = _caller(_frame(1).f_back, _OPENERS)
        if not (frame and (_is_in(frame, _SEEKERS) or _collects_named_files(frame))):
            for name in names:
                _note("list", name)


def _collects_named_files(frame: FrameType) -> bool:
    """pytest lists every folder above a file that it was given, and takes nothing else there."""
    if not (_is_in(frame, ("_pytest.pathlib",)) and frame.f_back):
        return False
    config = getattr(frame.f_back.f_locals.get("self"), "config", None)
    return all(word.partition("::")[0].endswith(".py") for word in getattr(config, "args", ["."]))


def _entered(code: CodeType) -> None:
    if code.co_filename[:1] != "<":
        for name in _in_checkout(code.co_filename):
            _note("enter", name, code.co_qualname.partition(".<locals>")[0])


def _attribute_read(owner: Any, name: str) -> None:
    """Numba and torch.compile take a function's code and never enter it."""
    if name == "__code__" and (thread := _thread.get_ident()) not in _looking:
        _looking.add(thread)
        try:
            _entered(owner.__code__)
        finally:
            _looking.discard(thread)


def _started(code: CodeType, offset: int) -> object:
    try:
        if code.co_name == "getlines" and code.co_filename.endswith(("linecache.py", "linecache>")):
            # Lines come from a cache, so no file need be opened when `inspect` reads a source.
            frame = _frame(1)
            if (caller := _caller(frame, ("linecache",))) and not _is_in(caller, _QUOTERS):
                for name in _in_checkout(frame.f_locals["filename"]):
                    _note("read", name)
            return None
        _entered(code)
    except Exception as error:
        _note("blind", f"a call that could not be followed ({type(error).__name__})")
    return sys.monitoring.DISABLE  # type: ignore[attr-defined]


def _runs(program: Any, words: Any, folder: Any = None, env: Any = None) -> None:
    words = [words] if isinstance(words, (str, bytes, os.PathLike)) else list(words)
    given = {_decode(k): _decode(v) for k, v in (_environ if env is None else env).items()}
    place = os.path.join(_getcwd(), _decode(folder or "."))
    entries = (os.path.join(place, entry) for entry in given.get("PYTHONPATH", "").split(":"))
    first = next((e for e in entries if any(_access(f"{e}/{name}", 0) for name in _HOOKS)), None)
    inherits = first == HOOK_FOLDER and given.get(VARIABLE) == f"{_trace}\n{_root}"
    program, search_path = _decode(program), given.get("PATH", os.defpath)
    for entry in [""] if "/" in program else search_path.split(":"):
        # The places where it was sought in vain count too.
        for name in _in_checkout(path := os.path.join(place, entry, program)):
            _note("read", name)
        if _access(path, os.X_OK):
            _note("run", (path, *map(_decode, words[1:])), place, inherits, search_path)
            break


def _used_by_name(path: Any) -> None:
    """C code opens the file, and an audit event gives its name."""
    if isinstance(path, (str, bytes, os.PathLike)) and path:
        for name in _in_checkout(_decode(_fspath(path)).removeprefix("file:").partition("?")[0]):
            _note("read", name)


_HANDLERS: dict[str, Callable[..., None]] = {
    "open": _opened,
    "exec": _executed,
    "os.listdir": _listed,
    "os.scandir": _listed,
    "subprocess.Popen": _runs,
    "os.exec": lambda program, words, env: _runs(program, words, None, env),
    "os.posix_spawn": lambda program, words, env: _runs(program, words, None, env),
    "os.system": lambda line: _runs("/bin/sh", ["sh", "-c", line]),
    "ctypes.dlopen": _used_by_name,
    "sqlite3.connect": _used_by_name,
    # The test may then use the file by its new name.
    "os.link": lambda source, *_: _opened(source, None, 0),
    "os.rename": lambda source, *_: _opened(source, None, 0),
}


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _HANDLERS:
        try:
            _HANDLERS[event](*arguments)
        except Exception as error:
            _note("blind", f"an event that could not be followed ({event}, {type(error).__name__})")


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        _note("seek", name)


def _watch_multiprocessing() -> None:
    """Wraps multiprocessing, which starts its processes by a call that has no audit event."""
    start: Any = _posixsubprocess.fork_exec

    def fork_exec(*arguments: Any) -> Any:
        if not _is_in(_frame(1), ("subprocess",)):
            pairs = arguments[5] and (entry.partition(b"=")[::2] for entry in arguments[5])
            env = None if pairs is None else dict(pairs)
            _runs(arguments[0][0], arguments[0], arguments[4], env)
        return start(*arguments)

    _posixsubprocess.fork_exec = fork_exec


def _watch_functions() -> bool:
    """Without sys.monitoring, or a free place in it, whole files count as read."""
    monitoring = getattr(sys, "monitoring", None)
    free = [tool for tool in (4, 3) if monitoring and monitoring.get_tool(tool) is None]
    if monitoring and free:
        monitoring.use_tool_id(free[0], "ci-toolkit")
        monitoring.register_callback(free[0], monitoring.events.PY_START, _started)
        monitoring.set_events(free[0], monitoring.events.PY_START)
        _HANDLERS["object.__getattr__"] = _attribute_read
    return bool(free)


def _follow_variable() -> None:
    """A fork of the warm parent calls this too, as it has a trace of its own."""
    global _trace, _root
    _trace, _root = _environ[VARIABLE].split("\n", 1)


if VARIABLE in _environ and not hasattr(sys, "_ci_toolkit_follow_trace"):
    _follow_variable()
    sys._ci_toolkit_follow_trace = _follow_variable  # type: ignore[attr-defined]
    for _name, _module in list(sys.modules.items()):
        _note("seek", _name)
        for _path in _in_checkout(getattr(_module, "__file__", None) or "/"):
            _note("read", _path)  # A .pth file has imported it already.
    sys.meta_path.insert(0, _Finder)
    _watch_multiprocessing()
    sys.addaudithook(_audit)
    _monitoring = _watch_functions()
