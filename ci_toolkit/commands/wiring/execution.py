"""What every command that runs jobs does once it has them: show the plan, run, report."""

import math
import os
import sys
import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from pathlib import Path
from typing import BinaryIO, cast

import click

from ci_toolkit.commands.wiring.history import history_listener
from ci_toolkit.commands.wiring.output import stdout_screen
from ci_toolkit.commands.wiring.publishing import results_folder, summarise, write_page
from ci_toolkit.model.errors import InputError, Interrupted
from ci_toolkit.model.events import Emit, Event, RunEnded
from ci_toolkit.model.job import Work
from ci_toolkit.model.result import Run
from ci_toolkit.reports.console import HEARTBEAT, Console
from ci_toolkit.reports.plan import show_plan
from ci_toolkit.reports.results import ResultFiles
from ci_toolkit.reports.screen import Screen
from ci_toolkit.reports.spool import Spool
from ci_toolkit.runner import Execution, execute
from ci_toolkit.runner.execute import new_run_id
from ci_toolkit.runner.host.parents import ColdParent
from ci_toolkit.runner.host.terminal import terminal_restored
from ci_toolkit.runner.mask import Mask
from ci_toolkit.services.slurm import node_name

#: After a stop signal, a console that nobody reads is given up on after this long.
_CONSOLE_PATIENCE = 5.5
_PARENT = "ci_toolkit.parent"


def start_parent() -> None:
    """The keepers' parent takes as long to start as a run takes to plan, so both happen at once."""
    context = click.get_current_context()
    context.meta[_PARENT] = ColdParent(os.environ)

    @context.call_on_close
    def end_if_unused() -> None:
        if parent := context.meta.pop(_PARENT, None):
            parent.end(patience=1)


def run_work(
    work: Work,
    root: Path,
    out: Path | None,
    dry_run: bool,
    then: Callable[[Run, Path], None] = lambda run, folder: None,
) -> int:
    """Run `work` here, and give `then` the results and their folder. Returns the exit status."""
    hide = Mask.of(work, os.environ).text
    if dry_run:
        show_plan(work, stdout_screen(), True, hide)
        return 0
    run_id = new_run_id()
    folder = results_folder(root, out, run_id)
    with RunOutput() as output, closing(history_listener(root, output.warn)) as history:

        def record(event: Event) -> None:
            history(event)
            if isinstance(event, RunEnded):
                summarise(event.run, folder, output.warn)

        show_plan(work, output.screen, False, hide)
        execution = run_here(work, root, folder, run_id, output, record)
        if out and execution.exit_status < 128:
            write_page(execution.run, folder)
    then(execution.run, folder)
    return execution.exit_status


class RunOutput:
    """The console during a run. Writing to it never waits, and leaving it waits for the reader."""

    def __enter__(self) -> "RunOutput":
        stdout_screen()  # This flushes what was written before.
        self._spool = Spool(sys.stdout.buffer)
        self._deadline = math.inf
        self.screen = Screen(cast(BinaryIO, self._spool), os.environ)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Interrupted):
            self.hurry()
        self._spool.drain(lambda: time.monotonic() < self._deadline)

    def warn(self, text: str) -> None:
        self.screen.line(f"warning: {text}", "yellow")

    def hurry(self) -> None:
        self._deadline = min(self._deadline, time.monotonic() + _CONSOLE_PATIENCE)


def run_here(
    work: Work,
    root: Path,
    folder: Path,
    run_id: str,
    output: RunOutput,
    record: Emit = lambda event: None,
) -> Execution:
    files = ResultFiles(folder)
    interactive = any(step.interactive for job in work.jobs for step in job.steps)
    with (
        terminal_restored() if interactive else nullcontext(),
        closing(Console(output.screen, work, root, folder, _heartbeat())) as console,
    ):

        def emit(event: Event) -> None:
            try:
                record(event)
                files(event)
            finally:
                console(event)

        parent = click.get_current_context().meta.pop(_PARENT, None)
        return execute(work, folder, emit, None, run_id, output.hurry, node_name(), parent)


def _heartbeat() -> float:
    try:
        return float(os.environ.get("CI_TOOLKIT_HEARTBEAT") or HEARTBEAT)
    except ValueError as error:
        raise InputError("CI_TOOLKIT_HEARTBEAT must be a number of seconds, such as 60.") from error
