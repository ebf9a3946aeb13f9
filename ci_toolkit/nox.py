"""The nox front end: `add_sessions()` in a noxfile.py."""

import ast
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import nox
import nox.registry

from ci_toolkit.cli import dispatch
from ci_toolkit.shortcuts import Shortcut, shortcuts


def add_sessions() -> None:
    """Add a session for each command, suite, lane, pipeline and cloud job. None is a default."""
    caller = sys._getframe(1).f_globals.get("__file__")
    tree = ast.parse(Path(caller).read_bytes() if caller else "")
    taken = {*nox.registry.get(), *_declared_sessions(tree)}
    # Other spellings are added only when asked for, so that the listing shows each session once.
    mentioned = {*sys.argv, *(word.partition("=")[2] for word in sys.argv)}
    mentioned |= set(os.environ.get("NOXSESSION", "").split(","))
    mentioned |= {str(node.value) for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    for shortcut in shortcuts(Path(caller).parent if caller else Path.cwd()):
        name = shortcut.name.replace("-", "_")
        if name not in taken and shortcut.name not in taken:
            for spelling in {name} | ({shortcut.name, shortcut.subject or name} & mentioned):
                _add(spelling, shortcut)


def _add(name: str, shortcut: Shortcut) -> None:
    def session_body(session: nox.Session) -> None:
        # Not session.run, which kills its child half a second after an interrupt.
        status = dispatch([*shortcut.arguments, *session.posargs])
        if status > 128:
            raise SystemExit(status)  # nox must not go on to its next session.
        if status:
            session.error(f"ci-toolkit ended with exit status {status}")

    session_body.__doc__ = shortcut.summary
    nox.session(name=name, python=False, default=False)(session_body)


def _declared_sessions(tree: ast.Module) -> Iterator[str]:
    """The noxfile's own sessions, including those below our call, which nox has yet to see."""
    for function in ast.walk(tree):
        if not isinstance(function, ast.FunctionDef):
            continue
        for decorator in function.decorator_list:
            call = decorator if isinstance(decorator, ast.Call) else None
            if ast.unparse(call.func if call else decorator).rpartition(".")[2] == "session":
                names = [k.value for k in call.keywords if k.arg == "name"] if call else []
                given = [str(name.value) for name in names if isinstance(name, ast.Constant)]
                yield given[0] if given else function.name
