"""This checkout's timing history, as the commands use it."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import click

from ci_toolkit.commands.options.out_folder import EARLIER_RUN
from ci_toolkit.commands.output import warn
from ci_toolkit.history import History, Records
from ci_toolkit.history.listener import HistoryListener
from ci_toolkit.model.errors import HostError, InputError
from ci_toolkit.model.item import Item
from ci_toolkit.model.result import Run
from ci_toolkit.repo.paths import STATE_FOLDER, state_folder
from ci_toolkit.repo.writing import write_whole

RECENT_RUNS = 10


def history_of(root: Path, warn: Callable[[str], None] = warn) -> History:
    return History(_path(root), warn)


def note_last_results(root: Path, folder: Path) -> None:
    """For `triage`, which starts from the last run."""
    with suppress(HostError):
        write_whole(_path(root).with_suffix(".last"), os.fsencode(folder))


def last_results(root: Path) -> Path:
    try:
        return Path(os.fsdecode(_path(root).with_suffix(".last").read_bytes()))
    except OSError as error:
        raise InputError("no run is recorded here. Name a folder of results.") from error


def _path(root: Path) -> Path:
    return Path(os.environ.get("CI_TOOLKIT_HISTORY") or root / STATE_FOLDER / "history.sqlite")


def recent_records(root: Path, items: Iterable[Item]) -> Records:
    """What `plan` needs to know about earlier runs of these items."""
    return history_of(root).records({item.suite for item in items}, newest=RECENT_RUNS)


def remember(run: Run, root: Path) -> None:
    history_listener(root, warn).add(run)


def history_listener(root: Path, warn: Callable[[str], None]) -> HistoryListener:
    return HistoryListener(_writable(root, warn), lambda path: os.path.lexists(root / path))


def _writable(root: Path, warn: Callable[[str], None]) -> History:
    with suppress(HostError):  # The checkout is read-only, and the history will say so itself.
        state_folder(root)
    return history_of(root, warn)


def earlier_run(folder: Path, name: str) -> Run:
    """For --failed-from. It is read before --out is taken, since that may be the same folder."""
    from ci_toolkit.parsers.results import load_run

    run = click.get_current_context().meta.get(EARLIER_RUN) or load_run(folder, Run)
    if run.name != name:
        raise InputError(f"{folder} has the results of {run.name}, not of {name}. Name another.")
    return run
