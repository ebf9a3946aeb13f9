"""Runs in every Python process of a traced step. It appends a line for each fact when it first
sees it, so a process that is killed has lost nothing. Each line is a Python literal:

("load", PATH)               a module's source or bytecode was loaded, and its functions are traced
("module", PATH, NAME), ("done", PATH)       its top level has begun, and has come to its end
("enter", PATH, NAME)        a function was entered, or its code was looked at outside an import
("source", PATH, NAME)       the source of a function or a class was read outside an import
("peek", PATH, NAME, WHAT)   its "code" or its "source" was looked at during an import
("use", PATH, NAME)          a name of the module was looked up, as by `getattr`
("all", .MODULE, IMPORTING)  any name of it may have been, while the file IMPORTING was imported
("mention", NAMES)           code that is not the checkout's has these names, and may use ours
("read", PATH), ("write", PATH), ("list", PATH)
("seek", MODULE)             the import system looked for it, whether or not it was found
("run", WORDS, FOLDER, INHERITS, PATH)   a program was started; INHERITS: it got our variables
("coarse", VERSION)          this Python traces no functions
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
_getattr = getattr
_normpath, _frame, _decode = os.path.normpath, sys._getframe, os.fsdecode
_APPEND, _MODE_BITS = os.O_WRONLY | os.O_APPEND | os.O_CREAT, os.O_TRUNC | os.O_EXCL
_WRITE_ONLY = os.O_WRONLY
_access, _HOOKS = posix.access, ("sitecustomize.py", "sitecustomize")
_MOST_LINKS = 40
#: These open a file on behalf of their caller.
_OPENERS = ("pathlib", "tokenize", "codecs", "io", "os", "glob", "py._path", "_pytest._py")
#: These read a module's source only to run it, or to measure its coverage.
_LOADERS = ("runpy", "zipimport", "_pytest.assertion.rewrite", "ci_toolkit.inside", "coverage")
_IMPORT_SYSTEM = ("importlib._bootstrap_external", "_frozen_importlib_external")
#: These show lines of the code that is running, and nothing depends on those.
_QUOTERS = ("traceback", "warnings", "_py_warnings", "linecache", "_pytest._code")
#: These look at every module, or at those of the tests, and use none of their values.
_BROWSERS = ("importlib", "_frozen_importlib", "_pytest", "pluggy", "inspect", "ci_toolkit.inside")
#: The code that these make has only the names of a class's own fields.
_GENERATORS = ("dataclasses", "collections", "attr")
_LOOK_UPS = {id(one): one.__name__ for one in (getattr, hasattr, dir, vars)}
_MODULE, _LIBRARY = type(sys), f"{os.path.dirname(os.__file__)}/"
_names_of = vars(_MODULE)["__dict__"].__get__
_READERS_OF_METADATA = ("importlib.metadata", "importlib_metadata")
#: These list folders only to find modules, installed packages or conftests.
_SEEKERS = (*_IMPORT_SYSTEM, *_READERS_OF_METADATA, "pkg_resources", "site", "_pytest.config")

_trace = _root = ""
_seen: set[tuple[object, ...]] = set()
_real: dict[str, str] = {}
_inside: dict[str, tuple[str, ...]] = {}
_looking: set[int] = set()
_monitoring: Any = None
_tool = 0
#: The first steps of the names of the checkout's modules.
_tops: set[str] = set()
_name_sources: dict[tuple[CodeType, int], tuple[str, Any] | None] = {}


def _note(*record: object) -> None:
    if record not in _seen:
        _seen.add(record)
        try:
            descriptor = _open(_trace, _APPEND, 0o666)  # Its folder keeps others out.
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
    # `rmtree` and `fwalk` name a folder from the one above it. Their listing of it is recorded.
    if mode is None and (opener := _frame(1).f_back) and _is_in(opener, ("shutil", "os")):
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
    session = getattr(frame.f_back.f_locals.get("self"), "session", None)
    return all(str(path).endswith(".py") for path in getattr(session, "_initialpaths", ["."]))


def _paths_of(file: Any) -> tuple[str, ...]:
    return _in_checkout(file) if isinstance(file, str) and file[:1] not in "<" else ()


def _being_imported(frame: FrameType | None) -> str | None:
    """The file whose import has led here. It is empty if that is not the checkout's."""
    while frame:
        if frame.f_code.co_name == "<module>" and frame.f_code.co_filename[:1] != "<":
            is_main = frame.f_globals.get("__name__") in ("__main__", "__mp_main__")
            return None if is_main else min(_paths_of(frame.f_code.co_filename), default="")
        frame = frame.f_back
    return None


def _looked_at(file: str, name: str, what: str) -> None:
    for path in _paths_of(file):
        own = name.partition(".<locals>")[0]
        if "<" in own:  # A lambda is part of its statement.
            _note("read", path) if what == "source" else None
        elif _being_imported(_frame(1)) is not None:
            _note("peek", path, own, what)
        else:
            _note("source" if what == "source" else "enter", path, own)


def _attribute_read(owner: Any, name: str) -> None:
    """Numba and torch.compile take a function's code and never enter it."""
    if name == "__code__" and (thread := _thread.get_ident()) not in _looking:
        _looking.add(thread)
        try:
            _looked_at(owner.__code__.co_filename, owner.__code__.co_qualname, "code")
        finally:
            _looking.discard(thread)


def _lines_read(frame: FrameType) -> None:
    """Lines come from a cache, so no file need be opened when `inspect` reads a source."""
    caller, file = _caller(frame, ("linecache",)), frame.f_locals["filename"]
    if not caller or _is_in(caller, _QUOTERS) or not _paths_of(file):
        return
    asker = caller.f_back if _is_in(caller, ("inspect",)) else None
    if asker and (asker.f_code.co_name == "getframeinfo" or _is_in(asker, _QUOTERS)):
        return
    subject = caller.f_locals.get("object") if asker and _is_in(asker, ("inspect",)) else None
    subject = getattr(subject, "__func__", subject)
    code = getattr(subject, "__code__", subject)
    name = subject.__qualname__ if isinstance(subject, type) else getattr(code, "co_qualname", "<")
    _looked_at(file, name, "source")


def _mentioned_by(code: CodeType) -> set[str]:
    inner = (_mentioned_by(one) for one in code.co_consts if isinstance(one, type(code)))
    return set(code.co_names).union(*inner)


def _imports_ours(code: CodeType) -> bool:
    if _tops.isdisjoint(name.partition(".")[0] for name in code.co_names):
        return False
    imports = __import__("dis")._find_imports(code)
    return any(not level and name.partition(".")[0] in _tops for name, level, _ in imports)


def _started_elsewhere(code: CodeType, frame: FrameType) -> None:
    """No outline has this code, which may be a doctest, a `python -c`, or a library's."""
    file, is_module = code.co_filename, code.co_name == "<module>"
    if "-packages/" in file:
        if is_module:  # By its end, it has loaded what it imports.
            _monitoring.set_local_events(_tool, code, _monitoring.events.PY_RETURN)
        elif _imports_ours(code):
            _note("mention", " ".join(_mentioned_by(code)))
    elif is_module and not file.startswith((_LIBRARY, "<frozen ")):
        is_generated = frame.f_back and _is_in(frame.f_back, _GENERATORS)
        if not (is_generated or _is_in(frame, ("ci_toolkit",))):
            _note("mention", " ".join(_mentioned_by(code)))


def _started(code: CodeType, offset: int) -> object:
    try:
        if code.co_name == "getlines" and code.co_filename.endswith(("linecache.py", "linecache>")):
            _lines_read(_frame(1))
            return None
        if not (paths := _paths_of(code.co_filename)):
            _started_elsewhere(code, _frame(1))
        for path in paths:
            if code.co_name == "<module>":
                _note("module", path, name := str(_frame(1).f_globals.get("__name__", "__main__")))
                _tops.add(name.partition(".")[0])
                _monitoring.set_local_events(_tool, code, _monitoring.events.PY_RETURN)
            else:
                _note("enter", path, code.co_qualname.partition(".<locals>")[0])
    except Exception as error:
        _note("blind", f"a call that could not be followed ({type(error).__name__})")
    return _monitoring.DISABLE


def _returned(code: CodeType, offset: int, value: object) -> None:
    for path in (paths := _paths_of(code.co_filename)):
        _note("done", path)
    if not paths and _imports_ours(code):
        _note("mention", " ".join(_mentioned_by(code)))


def _called(code: CodeType, offset: int, function: Any, first: Any) -> object:
    """Only the calls that may look a name up in a module stay watched."""
    if id(function) in _LOOK_UPS:
        if issubclass(type(first), _MODULE):
            return _looked_up(_frame(1), offset, _LOOK_UPS[id(function)], _names_of(first))
        return None
    if first is _getattr:  # As in reduce(getattr, steps, module).
        _note("mention", _steps_taken(_frame(1)))
    elif type(function) is type(_note) and function.__name__ == "import_module":
        if _is_in(_frame(1), _BROWSERS):
            return _monitoring.DISABLE
        if isinstance(first, str):
            _note("all", f".{first.lstrip('.')}", _being_imported(_frame(1)) or "")
        return None
    return _monitoring.DISABLE


def _steps_taken(frame: FrameType) -> str:
    """They are known for an entry point, and pytest loads one for each of its plugins."""
    if frame.f_code.co_name == "load" and _is_in(frame, _READERS_OF_METADATA):
        return str(frame.f_locals["self"].value).translate(str.maketrans(".:[", "   "))
    return "__dict__"


def _looked_up(frame: FrameType, offset: int, how: str, names: dict[str, Any]) -> object:
    try:
        if not (paths := _paths_of(names.get("__file__"))):
            return None
        caller = frame.f_code.co_name
        # A compiler such as Triton takes the attributes that stand in a source which it has read.
        if caller == "visit_Attribute" or (_is_in(frame, _BROWSERS) and "getmembers" not in caller):
            return _monitoring.DISABLE
        if name := _name_given(frame, offset) if how.endswith("attr") else "":
            for path in paths:
                _note("use", path, name)
        else:
            _note("all", f".{names.get('__name__')}", _being_imported(frame) or "")
    except Exception as error:
        _note("blind", f"a look-up that could not be followed ({type(error).__name__})")
    return None


def _name_given(frame: FrameType, offset: int) -> str:
    """The event has only a call's first argument. The second is known if it is a plain name."""
    if (key := (frame.f_code, offset)) not in _name_sources:
        *before, call = (
            i for i in __import__("dis").get_instructions(key[0]) if i.offset <= offset
        )
        loads = before[1 - call.arg :] if call.opname == "CALL" and call.arg in (2, 3) else []
        is_plain = all(
            one.opname.removesuffix("_BORROW") in ("LOAD_CONST", "LOAD_FAST", "LOAD_DEREF")
            for one in loads
        )
        is_straight = not any(one.is_jump_target for one in (*loads[1:], call))
        is_known = loads and is_plain and is_straight
        _name_sources[key] = (loads[0].opname, loads[0].argval) if is_known else None
    if not (source := _name_sources[key]):
        return ""
    name = source[1] if source[0] == "LOAD_CONST" else frame.f_locals.get(source[1])
    return name if type(name) is str and name.isidentifier() else ""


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
    "pickle.find_class": lambda module, name: _note("mention", name.replace(".", " ")),
    # The test may then use the file by its new name.
    "os.link": lambda source, *_: _opened(source, "r", 0),
    "os.rename": lambda source, *_: _opened(source, "r", 0),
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


def _watch_functions() -> None:
    """Without sys.monitoring, or a free place in it, whole files count as read."""
    global _monitoring, _tool
    monitoring = getattr(sys, "monitoring", None)
    free = [tool for tool in (4, 3) if monitoring and monitoring.get_tool(tool) is None]
    if not (monitoring and free):
        return _note("coarse", sys.version.split()[0])
    _monitoring, _tool, events = monitoring, free[0], monitoring.events
    monitoring.use_tool_id(_tool, "ci-toolkit")
    watchers = {events.PY_START: _started, events.PY_RETURN: _returned, events.CALL: _called}
    for event, watcher in watchers.items():
        monitoring.register_callback(_tool, event, watcher)
    monitoring.set_events(_tool, events.PY_START | events.CALL)
    _HANDLERS["object.__getattr__"] = _attribute_read
    return None


def _follow_variable() -> None:
    """A fork calls this too, as it has a trace of its own."""
    global _trace, _root
    _trace, _root = _environ[VARIABLE].split("\n", 1)


if VARIABLE in _environ and not hasattr(sys, "_ci_toolkit_follow_trace"):
    _follow_variable()
    vars(sys).update(_ci_toolkit_follow_trace=_follow_variable, _ci_toolkit_note=_note)
    for _name, _module in list(sys.modules.items()):
        _note("seek", _name)
        for _path in _paths_of(getattr(_module, "__dict__", {}).get("__file__")):
            _note("load", _path)  # A .pth file has imported it already.
            _note("read", _path)
    sys.meta_path.insert(0, _Finder)
    _watch_multiprocessing()
    sys.addaudithook(_audit)
    _watch_functions()
