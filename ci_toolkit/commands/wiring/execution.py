"""What every command that runs jobs does once it has them: show the plan, run, report."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from ci_toolkit.commands.wiring.history import remember
from ci_toolkit.commands.wiring.output import stdout_screen
from ci_toolkit.commands.wiring.publishing import results_folder, summarise, write_page
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.events import Event, RunEnded
from ci_toolkit.model.job import Work
from ci_toolkit.model.result import Run
from ci_toolkit.reports.console import HEARTBEAT, Console
from ci_toolkit.reports.plan import show_plan
from ci_toolkit.reports.results import ResultFiles
from ci_toolkit.runner import Execution, execute
from ci_toolkit.runner.execute import new_run_id
from ci_toolkit.runner.mask import Mask
from ci_toolkit.services.slurm import node_name

_CONSOLE_PATIENCE = 5.5


def run_work(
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
    work: Work,
    root: Path,
    folder: Path,
    run_id: str,
    conclude: Callable[[Run], None] = lambda run: None,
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
            return execute(work, folder, emit, None, run_id, start_countdown, node_name())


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
