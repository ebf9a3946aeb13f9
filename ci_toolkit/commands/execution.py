"""What every command that runs jobs does once it has them: show the plan, run, report."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import click

from ci_toolkit.history import History, Key
from ci_toolkit.model.errors import HostError, InputError
from ci_toolkit.model.events import Event, RunEnded
from ci_toolkit.model.job import Work
from ci_toolkit.model.result import Run
from ci_toolkit.repo.files import STATE_FOLDER, state_folder
from ci_toolkit.reports.console import HEARTBEAT, Console
from ci_toolkit.reports.plan import show_plan
from ci_toolkit.reports.results import ResultFiles
from ci_toolkit.reports.screen import Screen
from ci_toolkit.runner import execute
from ci_toolkit.runner.execute import new_run_id
from ci_toolkit.runner.mask import Mask

_CONSOLE_PATIENCE = 5.5


def say(text: str) -> None:
    """A remark on stderr, which --json leaves free."""
    sys.stderr.flush()
    Screen(sys.stderr.buffer, os.environ).line(text)


def warn(text: str) -> None:
    say(f"warning: {text}")


def stdout_screen() -> Screen:
    sys.stdout.flush()
    return Screen(sys.stdout.buffer, os.environ)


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


def carry_out(
    work: Work,
    root: Path,
    out: Path | None,
    dry_run: bool,
    then: Callable[[Run], None] = lambda run: None,
) -> int:
    """Returns the exit status."""
    screen = stdout_screen()
    show_plan(work, screen, dry_run, Mask.of(work, os.environ).text)
    if dry_run:
        return 0
    run_id = new_run_id()
    folder = out.absolute() if out else state_folder(root) / "runs" / run_id
    heartbeat = click.FLOAT(os.environ.get("CI_TOOLKIT_HEARTBEAT") or HEARTBEAT)
    files = ResultFiles(folder)
    with closing(Console(screen, work, root, folder, heartbeat)) as console:

        def emit(event: Event) -> None:
            try:
                files(event)
            finally:
                if isinstance(event, RunEnded):
                    _remember(event.run, root)
                console(event)

        with _console_deadline() as start_countdown:
            execution = execute(work, folder, emit, run_id=run_id, on_signal=start_countdown)
    then(execution.run)
    return execution.exit_status


def _remember(run: Run, root: Path) -> None:
    with suppress(HostError):  # A read-only checkout; the history says so itself.
        state_folder(root)
    history_of(root).add(run)


@contextmanager
def _console_deadline() -> Iterator[Callable[[], None]]:
    """After a stop signal, a console that nobody reads must not hold up the results."""
    previous = signal.getsignal(signal.SIGALRM)

    def give_up_on_console(*_: object) -> None:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())

    def start() -> None:
        signal.signal(signal.SIGALRM, give_up_on_console)
        signal.setitimer(signal.ITIMER_REAL, _CONSOLE_PATIENCE)

    try:
        yield start
    finally:
        if signal.getsignal(signal.SIGALRM) is give_up_on_console:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous)
