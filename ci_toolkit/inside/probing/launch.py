"""Starts a test file, or a lane's pytest, under the probe."""

from __future__ import annotations

import atexit
import os
import sys

from ci_toolkit.inside import PYTHON, caching
from ci_toolkit.inside.frameworks import FREE_MEMORY
from ci_toolkit.inside.probing import (
    calls,
    children,
    exit_wait,
    failures,
    probe,
    record,
    sessions,
    unwinding,
)
from ci_toolkit.inside.probing.script import Script
from ci_toolkit.inside.probing.settings import ProbeSettings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import CodeType, FrameType, TracebackType
    from typing import NoReturn

_FOLDER = os.path.dirname(__file__)


def main(arguments: list[str]) -> None:
    status = run(*arguments)
    exiting = sys.modules.get("ci_toolkit.inside.exiting")
    # A controller has run no test, so its teardown shows nothing.
    if exiting and (record.settings.role == "controller" or exiting.skips_teardown):
        exiting.exit_without_teardown(status)
    raise SystemExit(status)


def run(mode: str, *arguments: str) -> int:
    """`script` and `pytest` take a file and its arguments. `lane` takes a pytest command."""
    record.begin()
    record.write("began")
    record.write("field", "python", PYTHON)
    exit_wait.log_stacks_on_request()
    unwinding.install()
    probe.install(pytest_only=mode == "lane")
    caching.install()
    if root := record.settings.traced_root:
        from ci_toolkit.inside import tracing

        tracing.start(f"{record.settings.pipes}.trace\n{root}")
    if record.settings.shares_device:
        _listen_for_free_memory()
    try:
        if mode == "script":
            return _ScriptRun(*arguments).run()
        from ci_toolkit.inside.probing import run_pytest

        return (
            run_pytest.for_lane(*arguments) if mode == "lane" else run_pytest.for_file(*arguments)
        )
    except SystemExit as stop:
        return _status_of(stop)
    finally:
        sessions.code_ended()
        sessions.conclude()


def _listen_for_free_memory() -> None:
    from ci_toolkit.inside.probing import questions

    def on_question(kind: str, frame: FrameType) -> None:
        importing = questions.importing_frame(frame)
        file = importing.f_code.co_filename if importing else ""
        if file in ("", sys.argv[0]) or file.endswith("/conftest.py"):
            record.write("needs-free-memory")

    questions.listen([FREE_MEMORY], on_question)


class _ScriptRun:
    def __init__(self, file: str, *arguments: str) -> None:
        self._argv = [file, *arguments]
        self._script = Script(file)
        self._pid = os.getpid()
        self._status: int | None = None
        # The script may change these, and pytest must start with them as they were.
        self._folder = os.getcwd()
        self._env = os.environb._data.copy()  # type: ignore[attr-defined]

    def run(self) -> int:
        sys.argv[:] = self._argv
        if not getattr(sys.flags, "safe_path", False):
            sys.path.insert(0, os.path.dirname(os.path.realpath(self._argv[0])))
        # Registered first, so it runs after the file's threads and its own exit handlers.
        atexit.register(self._at_exit)
        children.before_os_exit(self._at_os_exit)
        try:
            self._script.run()
            self._status = 0
        except SystemExit as stop:
            self._script.note_exit(list(_places_in(stop.__traceback__)))
            self._status = _status_of(stop)
        except BaseException as error:
            if os.getpid() != self._pid and not unwinding.begun:
                raise  # This is a forked child, and the file itself checks how that ended.
            return self._uncaught(error)
        return self._status

    def _at_exit(self) -> None:
        if self._status == 0 and os.getpid() == self._pid and not unwinding.begun:
            self._status = 1  # So that a second call does nothing.
            if self._script.conclude():
                self._hand_to_pytest()

    def _at_os_exit(self, status: int) -> None:
        if status == 0 and self._status in (None, 0) and os.getpid() == self._pid:
            self._status = 0
            self._script.note_exit(list(_places_above(sys._getframe(2)))[::-1])
            sessions.conclude()
            self._at_exit()

    def _uncaught(self, error: BaseException) -> int:
        calls.stop()
        if unwinding.begun:
            return 1
        kinds = failures.kinds_of(error)
        if "SkipTest" in kinds or ("Skipped" in kinds and "OutcomeException" in kinds):
            record.write("module-skipped", failures.message_of(error))
            if calls.started:  # It is one test that has skipped, and the others were not reached.
                self._script.note_exit(list(_places_in(error.__traceback__)))
                self._status = 0
            return 0
        # Its imports may need what pytest sets up. With no block, pytest runs the very same code.
        if isinstance(error, ImportError) and self._script.is_for_pytest():
            self._hand_to_pytest()
        record.write("uncaught", failures.described(failures.chain_of(error)))
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename.startswith(_FOLDER):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 130 if isinstance(error, KeyboardInterrupt) else 1

    def _hand_to_pytest(self) -> NoReturn:
        """Becomes pytest, so that conftest.py is loaded before the file's imports."""
        from ci_toolkit.inside.probing.run_pytest import own_command, own_variables

        exit_wait.cancel()
        variables = own_variables(ProbeSettings(started=tuple(sorted(calls.started))))
        for stream in (sys.stdout, sys.stderr):
            if not getattr(stream, "closed", True):
                stream.flush()
        os.write(2, b"ci-toolkit: the file did not start all of its tests, so pytest runs them.\n")
        os.chdir(self._folder)
        env = {**self._env, **{os.fsencode(k): os.fsencode(v) for k, v in variables.items()}}
        os.execve(sys.executable, own_command("pytest", *self._argv), env)


def _status_of(stop: SystemExit) -> int:
    if stop.code is None or isinstance(stop.code, int):
        return stop.code or 0
    print(stop.code, file=sys.stderr)
    return 1


def _places_in(entry: TracebackType | None) -> Iterator[tuple[CodeType, int]]:
    while entry:
        yield entry.tb_frame.f_code, entry.tb_lineno
        entry = entry.tb_next


def _places_above(frame: FrameType | None) -> Iterator[tuple[CodeType, int]]:
    while frame:
        yield frame.f_code, frame.f_lineno
        frame = frame.f_back
