"""Gives each file of a traced run a process of its own, since a shared one would hide its uses.

Where nothing speaks against it, a worker forks for each file once its session has started.
Otherwise it runs one file itself and ends, and the toolkit starts the next worker.
"""

from __future__ import annotations

import atexit
import inspect
import mmap
import os
import random
import resource
import signal
import sys
import weakref
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial, wraps
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NoReturn

import pytest

from ci_toolkit.inside import STACK_SIGNAL, exiting, forking, tracing
from ci_toolkit.inside.preloading import hidden
from ci_toolkit.inside.preloading.recording import file_of
from ci_toolkit.inside.probing import record
from ci_toolkit.inside.probing.accelerator import open_nodes
from ci_toolkit.inside.tracing.tries import errors_of
from ci_toolkit.inside.workers import messages
from ci_toolkit.inside.workers.channel import Channel

#: Each fork would call these, though the session has started only once.
_ENDING_HOOKS = ("pytest_sessionfinish", "pytest_unconfigure")
_FOR_THE_FORK = (signal.SIGTERM, signal.SIGINT, signal.SIGCONT, STACK_SIGNAL)
_SHARED = ("/", "socket:", "pipe:")


class Isolation:
    def __init__(self, channel: Channel) -> None:
        self._channel, self._order = channel, messages.Collect()
        #: An earlier fork of this worker has collected.
        self.follows = False
        self._is_fork = self._has_clean_up = False
        #: A fork sets its byte once its session has ended, since a test may exit with any status.
        self._ended = mmap.mmap(-1, 1)
        self._open: set[str] = set()
        self._path: list[str] = []

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_load_initial_conftests(self, early_config: Any) -> Generator[None, Any, None]:
        self._open = set(open_nodes(_SHARED))
        atexit.register = self._watching(atexit.register)
        early_config.add_cleanup = self._watching(early_config.add_cleanup)
        yield

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection(self, session: Any) -> Generator[None, Any, None]:
        config = session.config
        obstacle = self._obstacle(config)
        while True:
            self._channel.send(messages.WantsFiles(obstacle))
            order = self._order = self._channel.receive()
            if obstacle or not (order.files or order.surveys) or self._fork():
                break
            self.follows = True
        tracing.start(f"{self._channel.prefix}.trace{order.number}\n{record.settings.traced_root}")
        self._path = list(sys.path)
        if order.files == []:
            session.perform_collect = lambda: None
        elif order.files and not any("[" in file for file in order.files):  # pytest refuses those.
            hidden.follows_other_files = True
            sys.meta_path.insert(0, _AsSurveyed(order.folders))
            for conftest in order.conftests:
                _load(Path(conftest), config)
            session.perform_collect = partial(session.perform_collect, order.files)
        yield
        hidden.end_collection()
        vars(session).pop("perform_collect", None)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_make_collect_report(self) -> Generator[None, Any, None]:
        """The survey has reported errors and skips. If one is new, its tests run elsewhere."""
        report = (yield).get_result()
        if self._order.files and not report.passed:
            report.outcome, report.longrepr, report.result = "passed", None, []

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> Generator[None, Any, None]:
        """The survey has selected. A plugin that sees only one file may choose other tests."""
        before = list(items)
        yield
        if self._order.files:
            kept = set(map(id, items))
            items += (item for item in before if id(item) not in kept)

    def after_collection(self, config: Any, items: list[Any]) -> None:
        if self._order.surveys:
            folders = _folders_of_modules(self._path, items)
            errors = errors_of(self._channel.receive().modules)
            owners = (one.plugin for name in tracing.WIDE_HOOKS for one in _hooks(config, name))
            files = {str(getattr(owner, "__file__", "")) for owner in owners}
            conftests = sorted(file for file in files if file.endswith("/conftest.py"))
            self._channel.send(messages.ModulesTried(errors, conftests, folders))

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        if self._is_fork:
            self._ended[0] = 1

    def _watching(self, register: Callable[..., Any]) -> Any:
        @wraps(register)
        def watched(*given: Any, **named: Any) -> Any:
            file = sys._getframe(1).f_code.co_filename
            is_own = file.startswith(record.settings.traced_root) and not hidden.is_library(file)
            self._has_clean_up |= is_own and "/ci_toolkit/inside/" not in file
            return register(*given, **named)

        return watched

    def _obstacle(self, config: Any) -> str:
        atexit.register = inspect.unwrap(atexit.register)
        vars(config).pop("add_cleanup", None)
        hooks = (one.function for name in _ENDING_HOOKS for one in _hooks(config, name))
        for hook in hooks:
            if not hook.__module__.startswith(("_pytest.", "ci_toolkit.")):
                return f"{hook.__module__} has a {hook.__name__}"
        opened = [one for one in set(open_nodes(_SHARED)) - self._open if one[:5] != "/dev/"]
        done = (
            (self._has_clean_up and "registered a clean-up")
            or (opened and f"opened {min(opened)}")
            or (_has_children() and "started a process")
            or forking.obstacle()
            or (forking.has_native_threads() and "started a native thread")
        )
        return f"a conftest, or what it imports, has {done}" if done else ""

    def _fork(self) -> bool:
        """Returns True in the fork, and False here once that has come to a clean end."""
        exiting.flush_streams()
        exiting.freeze()
        self._ended[0], state = 0, random.getstate()
        if not (pid := forking.fork()):
            self._is_fork, record.pid = True, os.getpid()
            exiting.skips_teardown = True
            random.setstate(state)  # A conftest may have seeded it.
            for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
                finalizer.atexit = False
            return True
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _FOR_THE_FORK)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if status or not self._ended[0] or signal.sigpending():
            _end_with(status)
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        record.write("exit-wait", 0)
        record.write("session", "pytest")
        return False


class _AsSurveyed:
    """pytest puts the folders of test files on the import path, and later files may rely on that.

    Alone, such a file would not find the project, or would test an installed copy of it.
    """

    def __init__(self, folders: dict[str, str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if folder := self._folders.get(name):
            found = PathFinder.find_spec(name)
            if not (found and found.origin) or hidden.is_library(found.origin):
                sys.path.insert(0, folder)


def _folders_of_modules(earlier_path: list[str], items: list[Any]) -> dict[str, str]:
    added = {os.path.abspath(entry) for entry in sys.path if entry not in earlier_path}
    tests, folders = {str(item.path) for item in items}, {}
    for name, module in list(sys.modules.items()):
        if "." not in name and name != "conftest" and (file := file_of(module)):
            folder = os.path.abspath(os.path.dirname(file.removesuffix("/__init__.py")))
            if folder in added and file not in tests and not hidden.is_library(file):
                folders[name] = folder
    return folders


def _hooks(config: Any, name: str) -> list[Any]:
    return list(getattr(config.hook, name).get_hookimpls())


def _has_children() -> bool:
    with suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return True
    return False


def _load(conftest: Path, config: Any) -> None:
    manager = config.pluginmanager
    load = getattr(manager, "_loadconftestmodules", None) or manager._getconftestmodules
    names = {"consider_namespace_packages"} & inspect.signature(load).parameters.keys()
    more = {name: config.getini(name) for name in names}
    load(conftest, config.getoption("importmode"), config.rootpath, **more)


def _end_with(status: int) -> NoReturn:
    """The toolkit judges the worker by how its fork has ended."""
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        with suppress(Exception):
            finalizer() if finalizer.atexit else None
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
    os._exit(status & 0xFF)
