"""This checkout's timing history, as the commands use it."""

import os
from contextlib import suppress
from pathlib import Path

from ci_toolkit.commands.wiring.output import warn
from ci_toolkit.history import History, Key
from ci_toolkit.model.errors import HostError, InputError
from ci_toolkit.model.result import Run
from ci_toolkit.repo.paths import STATE_FOLDER, state_folder


def history_of(root: Path) -> History:
    return History(
        Path(os.environ.get("CI_TOOLKIT_HISTORY") or root / STATE_FOLDER / "history.sqlite"), warn
    )


def not_green_last_time(keys: dict[str, Key], history: History) -> set[str]:
    """The ids, among `keys`, that --failed selects."""
    records = history.records({key.suite for key in keys.values()}, newest=1)
    last = {id: records[key][0] for id, key in keys.items() if key in records}
    if not last:
        raise InputError("--failed needs an earlier run of these jobs here. Run without it first.")
    return {id for id, record in last.items() if not record.status.green}


def remember(run: Run, root: Path) -> None:
    with suppress(HostError):  # A read-only checkout; the history says so itself.
        state_folder(root)
    history_of(root).add(run)
