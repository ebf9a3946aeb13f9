"""The invoke front end: `ns = collection()` in a tasks.py."""

import os
import sys
import textwrap
from collections.abc import Container, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import click
from invoke.collection import Collection
from invoke.context import Context
from invoke.exceptions import Exit
from invoke.parser.argument import Argument
from invoke.parser.context import to_flag
from invoke.program import Program
from invoke.tasks import Task
from invoke.terminals import pty_size

from ci_toolkit import commands
from ci_toolkit.cli import dispatch
from ci_toolkit.shortcuts import Shortcut, shortcuts

#: Arguments that take what follows `--`, or more values for the flag before them.
_NOT_FLAGS = ("passed_on", "more_paths")
#: The commands whose paths may follow their name, and what those are called.
_TAKE_WORDS, _WORD = ("merge", "parse", "triage"), "word"
_LIST_MARGINS = 6


def collection() -> Collection:
    """A task for each command, suite, lane, pipeline and cloud job, and the caller's own tasks."""
    module = sys._getframe(1).f_globals
    folder = Path(module["__file__"]).parent if "__file__" in module else Path.cwd()
    tasks = _Beside()
    found = shortcuts(folder)
    # `invoke -l` wraps a summary that does not fit beside the longest name.
    room = pty_size()[0] - max(len(shortcut.name) for shortcut in found) - _LIST_MARGINS
    for shortcut in found:
        tasks.add_task(
            _ShortcutTask(
                shortcut,
                room,
                {other.name for other in found} if shortcut.name in _TAKE_WORDS else (),
            )
        )
    tasks.module = module
    _list_last([shortcut.name for shortcut in found if shortcut.subject is None])
    return tasks


def _list_last(names: list[str]) -> None:
    """`invoke -l` sorts by name, which would scatter the user's lanes among our commands."""
    usual, ranks = Program.display_with_columns, {name: n for n, name in enumerate(names)}

    def display(program: Program, pairs: Sequence[tuple[str, Any]], extra: str = "") -> None:
        usual(program, sorted(pairs, key=lambda pair: ranks.get(pair[0], -1)), extra)

    Program.display_with_columns = display  # type: ignore[method-assign,assignment]


class _Beside(Collection):
    """Takes in a module's tasks whenever it is read: most are defined after `collection()`."""

    module: dict[str, Any] | None = None

    @property
    def tasks(self) -> Any:
        module, self.module = self.module, None
        if module:
            placed = set(map(id, _all_tasks(self)))
            for value in list(module.values()):
                if isinstance(value, Task) and id(value) not in placed:
                    self.add_task(value)
        self.module = module
        return self._tasks

    @tasks.setter
    def tasks(self, tasks: Any) -> None:
        self._tasks = tasks

    def add_collection(self, coll: Any, name: str | None = None, default: Any = None) -> None:
        taken = self.transform(name or getattr(coll, "name", None) or coll.__name__.split(".")[-1])
        if isinstance(self._tasks.get(taken), _ShortcutTask):
            del self._tasks[taken]
        # Its tasks may be in the module too, but they belong under its name alone.
        module, self.module = self.module, None
        super().add_collection(coll, name, default)
        self.module = module


def _all_tasks(tasks: Collection) -> Iterator[object]:
    yield from tasks.tasks.values()
    for inner in tasks.collections.values():
        yield from _all_tasks(inner)


class _ShortcutTask(Task[Any]):
    def __init__(self, shortcut: Shortcut, room: int, tasks: Container[str]) -> None:
        def body(context: Context, **values: Any) -> None:
            if status := dispatch(_command_line(shortcut, values)):
                raise Exit(code=status)

        short = textwrap.shorten(shortcut.summary, max(room, 4), placeholder="...")
        body.__doc__ = short if short == shortcut.summary else f"{short}\n\n{shortcut.summary}"
        super().__init__(body, name=shortcut.name, positional=[])
        self._shortcut, self._tasks = shortcut, tasks

    def get_arguments(self, ignore_unknown_help: bool | None = None) -> list[Argument]:
        # One list for all suites: invoke deep-copies every task's arguments at start-up.
        arguments = _arguments(self._shortcut.command, self._shortcut.subject is not None)
        if not self._tasks:
            return arguments
        # invoke knows no optional or repeated positional, so there is one for each word given.
        count = _bare_words(self._shortcut.name, arguments, self._tasks)
        return [*arguments, *(Argument(f"{_WORD}{n}", positional=True) for n in range(count))]


def _bare_words(task: str, arguments: list[Argument], tasks: Container[str]) -> int:
    """How many words after the task's name are neither its flags nor the next task."""
    takes_value = {to_flag(name) for a in arguments if a.takes_value for name in a.names}
    words = sys.argv[sys.argv.index(task) + 1 :] if task in sys.argv else []
    count = 0
    for before, word in zip([task, *words], words, strict=False):
        if before in takes_value or (word.startswith("-") and word != "--"):
            continue
        if word == "--" or (word in tasks and not os.path.exists(word)):
            break
        count += 1
    return count


@cache
def _arguments(command: str, has_subject: bool) -> list[Argument]:
    return [argument for argument, _ in _translated(command, has_subject)]


def _translated(command: str, has_subject: bool) -> Iterator[tuple[Argument, str | None]]:
    """Each of a command's parameters as invoke knows it, and its flag; None for a positional."""
    parameters = commands.load(command).params
    for parameter in parameters[1 if has_subject else 0 :]:
        name = parameter.name or ""
        if getattr(parameter, "hidden", False):
            continue
        if isinstance(parameter, click.Option):
            kind = bool if parameter.is_flag else list if parameter.multiple else str
            for flags in filter(None, (parameter.opts, parameter.secondary_opts)):
                flags = sorted(flags, key=lambda flag: not flag.startswith("--"))
                help = (
                    parameter.help if flags[0] in parameter.opts else f"Undo {parameter.opts[0]}."
                )
                names = [flag.lstrip("-") for flag in flags]
                yield Argument(names=names, kind=kind, help=help), flags[0]
        elif parameter.nargs != -1:
            yield Argument(name, positional=parameter.required), None
        elif name not in _NOT_FLAGS:
            yield Argument(name.removesuffix("s"), kind=list, help="Repeat it for several."), None


def _command_line(shortcut: Shortcut, values: dict[str, Any]) -> list[str]:
    words = shortcut.arguments
    for argument, flag in _translated(shortcut.command, shortcut.subject is not None):
        value = values.get(argument.name or "")
        for item in value if isinstance(value, list) else [value]:
            if item is True:
                words.append(flag or "")
            elif isinstance(item, str):
                words.append(f"{flag}={item}" if flag else item)
    words += (value for name, value in values.items() if name.startswith(_WORD))
    # A task has no flags but ours, whichever the user's pytest has.
    end = ["--"] if shortcut.command in ("lane", "pytest") else []
    # invoke's own copy of what follows `--` has lost its quoting.
    return words + (sys.argv[sys.argv.index("--") :] if "--" in sys.argv else end)
