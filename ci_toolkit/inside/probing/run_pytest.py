"""Runs pytest in this process, with the import path that the plain command would have."""

from __future__ import annotations

import os
import subprocess
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from typing import Any

from ci_toolkit.inside import START_SCRIPT
from ci_toolkit.inside.probing import record
from ci_toolkit.inside.probing.settings import ProbeSettings

#: A suite's `args` are written for its scripts; these mean something else to pytest.
_PYTEST_SPELLING = {"-f": "-x", "--failfast": "-x"}
_NO_TESTS = 5
_OLDEST_PYTEST = (7, 4)


def for_file(file: str, *arguments: str) -> int:
    sys.meta_path.append(_LastResort([os.getcwd(), os.path.dirname(os.path.realpath(file))]))
    sys.argv[:] = [file, *(_PYTEST_SPELLING.get(word, word) for word in arguments)]
    return _run(sys.argv[:])


def for_lane(program: str, *arguments: str) -> int:
    """`program` is `-m` in place of `python -m pytest`, or else the name of pytest's program."""
    if program == "-m" and not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, os.getcwd())
    if program != "-m" and not find_spec("pytest") and not record.settings.pipes:
        # The program belongs to another environment, into which the probe cannot follow it.
        record.write("junit")
        report = ["-o", "junit_family=xunit1", "--junitxml", f"{record.path}.xml"]
        os.execvp(program, [program, *arguments, *report])
    sys.argv[:] = ["pytest", *arguments]
    folder, env = os.getcwd(), dict(os.environ)
    status = _run(list(arguments))
    if status == _NO_TESTS and record.settings.part:
        # An empty part is no fault unless the whole lane is empty, which only pytest can tell.
        env.update(own_variables(ProbeSettings(part=(), collects_only=True)))
        command = own_command("lane", program, *arguments, "--collect-only")
        subprocess.run(command, env=env, stdout=subprocess.DEVNULL, cwd=folder)
    return status


def own_command(*arguments: str) -> list[str]:
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return [sys.executable, *flags, START_SCRIPT, *arguments]


def own_variables(changes: ProbeSettings) -> dict[str, str]:
    """The variables with which another process can continue this probe's report."""
    return {record.VARIABLE: record.path or "", **(record.settings | changes).variable()}


def _run(arguments: list[str]) -> int:
    try:
        import pytest
    except ModuleNotFoundError as error:
        if error.name != "pytest":
            raise
        reason = f"it needs pytest; install that for {sys.executable}"
        record.write("verdict", "error", "not_started", reason)
        return 1
    if record.settings.pipes and getattr(pytest, "version_tuple", (0, 0))[:2] < _OLDEST_PYTEST:
        from ci_toolkit.inside.workers import channel, messages

        text = f"{sys.executable} has pytest {pytest.__version__}, but 7.4 or later is needed."
        channel.Channel(record.settings.pipes).send(messages.WrongUsage(f"{text} Upgrade it."))
        return 4
    # A spawned process would otherwise run start.py again as its main module.
    del sys.modules["__main__"].__file__
    return int(pytest.main(arguments))


class _LastResort:
    """Finds a module in the current folder or beside the test file, if nothing else has it.

    On `sys.path` from the start, those folders would hide an installed package of the same name.
    """

    def __init__(self, folders: list[str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        for folder in self._folders if path is None else ():
            if PathFinder.find_spec(name, [folder]):
                sys.path.append(folder)  # Processes that the test spawns need it too.
                return PathFinder.find_spec(name, [folder])
        return None
