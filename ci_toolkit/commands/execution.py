"""What every command that runs jobs does once it has them: show the plan, run, report."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from ci_toolkit.history import History, Key
from ci_toolkit.model.errors import HostError, InputError
from ci_toolkit.model.events import Event, RunEnded
from ci_toolkit.model.job import Work
from ci_toolkit.model.result import Run
from ci_toolkit.repo.files import STATE_FOLDER, state_folder, write_whole
from ci_toolkit.reports.console import HEARTBEAT, Console
from ci_toolkit.reports.ending import show_ending
from ci_toolkit.reports.plan import show_plan
from ci_toolkit.reports.results import ResultFiles, write_results
from ci_toolkit.reports.screen import Screen
from ci_toolkit.runner import Execution, execute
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
    with suppress(OSError):  # The reader has left, which Screen copes with.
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
    """Run `work` on this host. Returns the exit status."""
    show_plan(work, stdout_screen(), dry_run, Mask.of(work, os.environ).text)
    if dry_run:
        return 0
    run_id = new_run_id()
    folder = results_folder(root, out, run_id)

    def conclude(run: Run) -> None:
        remember(run, root)
        summarise(run, folder)

    execution = run_here(work, root, folder, run_id, conclude)
    if out and execution.exit_status < 128:
        write_page(execution.run, folder)
    then(execution.run)
    return execution.exit_status


def run_here(
    work: Work, root: Path, folder: Path, run_id: str, conclude: Callable[[Run], None]
) -> Execution:
    """`conclude` gets the run while stop signals are still held off."""
    files = ResultFiles(folder)
    with closing(Console(stdout_screen(), work, root, folder, _heartbeat())) as console:

        def emit(event: Event) -> None:
            try:
                files(event)
            finally:
                console(event)
                if isinstance(event, RunEnded):
                    conclude(event.run)

        with _console_deadline() as start_countdown:
            work = replace(work, root=str(root))
            return execute(work, folder, emit, run_id=run_id, on_signal=start_countdown)


def results_folder(root: Path, out: Path | None, run_id: str) -> Path:
    return out.absolute() if out else state_folder(root) / "runs" / run_id


def publish(run: Run, root: Path, folder: Path, page: bool) -> None:
    """Every report of a run that was put together from others."""
    write_results(run, folder)
    show_ending(run, stdout_screen(), root, folder)
    summarise(run, folder)
    if page:
        write_page(run, folder)


def summarise(run: Run, folder: Path) -> None:
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        from ci_toolkit.reports.summary import append_summary

        try:
            append_summary(run, folder, Path(path))
        except HostError as error:
            warn(str(error))


def write_page(run: Run, folder: Path, file: Path | None = None) -> None:
    from ci_toolkit.reports.page import render_page

    write_whole(file or folder / "report.html", render_page(run, folder).encode())


def remember(run: Run, root: Path) -> None:
    with suppress(HostError):  # A read-only checkout; the history says so itself.
        state_folder(root)
    history_of(root).add(run)


def _heartbeat() -> float:
    try:
        return float(os.environ.get("CI_TOOLKIT_HEARTBEAT") or HEARTBEAT)
    except ValueError as error:
        raise InputError("CI_TOOLKIT_HEARTBEAT must be a number of seconds, such as 60.") from error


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
