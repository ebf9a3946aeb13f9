"""What every command that runs jobs does once it has them: show the plan, run, report."""

import math
import os
import sys
import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO, cast

import click

from ci_toolkit.commands.output import stdout_screen
from ci_toolkit.commands.running.history import history_listener, note_last_results
from ci_toolkit.commands.running.publishing import results_folder, summarise, write_page
from ci_toolkit.model.errors import HostError, InputError, Interrupted
from ci_toolkit.model.events import Emit, Event, Notice, Output, RunEnded
from ci_toolkit.model.job import Work
from ci_toolkit.model.result import Cause, Run
from ci_toolkit.repo.paths import state_folder
from ci_toolkit.reports.console import HEARTBEAT, Console
from ci_toolkit.reports.plan import show_plan
from ci_toolkit.reports.results import ResultFiles
from ci_toolkit.reports.screen import Screen
from ci_toolkit.reports.session_console import SessionConsole
from ci_toolkit.reports.spool import Spool
from ci_toolkit.runner import Execution, execute
from ci_toolkit.runner.execute import new_run_id
from ci_toolkit.runner.host.parents import ColdParent
from ci_toolkit.runner.host.terminal import terminal_restored
from ci_toolkit.runner.mask import mask_of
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
    hide = mask_of(work, os.environ).text
    if dry_run:
        show_plan(work, stdout_screen(), True, hide)
        return 0
    _refuse_to_be_a_rank(work)
    run_id = new_run_id()
    folder = results_folder(root, out, run_id)
    with RunOutput() as output, closing(history_listener(root, output.warn)) as history:

        def record(event: Event) -> None:
            history(event)
            if isinstance(event, RunEnded):
                summarise(event.run, folder, output.warn)

        note_last_results(root, folder)
        show_plan(work, output.screen, False, hide)
        execution = run_here(work, root, folder, run_id, output, record)
        if out and execution.exit_status < 128:
            write_page(execution.run, folder)
    then(execution.run, folder)
    return execution.exit_status


def _refuse_to_be_a_rank(work: Work) -> None:
    """Ranks that were each given a part of their own do not wait for one another."""
    under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
    ranks = os.environ.get("WORLD_SIZE" if under_torchrun else "OMPI_COMM_WORLD_LOCAL_SIZE", "1")
    if ranks != "1" and work.part == "1/1":
        raise InputError(
            f"this is one of {ranks} ranks of {'torchrun' if under_torchrun else 'mpirun'}, which "
            "would wait for each other's devices. Let the toolkit start the ranks instead: give a "
            'lane `devices = 2` and `python = "./ranks.sh"`, a script with the line '
            '`exec torchrun --nproc-per-node 2 "$@"`, and run `ci-toolkit lane NAME`.'
        )


def inform(work: Work, root: Path) -> int:
    """Runs a command that only informs. Its output and its exit status are passed on."""
    with RunOutput() as output, TemporaryDirectory(dir=state_folder(root)) as folder:

        def emit(event: Event) -> None:
            if isinstance(event, Output):
                output.screen.raw(event.data)
            elif isinstance(event, Notice) and not event.warning:
                output.screen.line(event.text)

        parent = click.get_current_context().meta.pop(_PARENT, None)
        ended = execute(work, Path(folder), emit, None, None, output.hurry, None, parent)
    result = ended.run.results[0]
    if ended.exit_status >= 128:
        return ended.exit_status
    if result.exit_code is None or result.exit_code < 0 or result.cause is Cause.NOT_STARTED:
        raise HostError(ended.run.reason or result.reason)
    return result.exit_code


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
    kind = SessionConsole if work.coordinator else Console
    with (
        terminal_restored() if interactive else nullcontext(),
        closing(kind(output.screen, work, root, folder, _heartbeat())) as console,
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
