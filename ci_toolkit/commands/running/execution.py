"""What every command that runs jobs does once it has them: show the plan, run, report."""

import functools
import math
import os
import sys
import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO, NamedTuple, cast

import click
from msgspec.structs import replace

from ci_toolkit.commands import options
from ci_toolkit.commands.output import stdout_screen
from ci_toolkit.commands.running.history import history_listener, note_last_results
from ci_toolkit.commands.running.known import explaining
from ci_toolkit.commands.running.publishing import (
    results_folder,
    summarise,
    tell_the_workflow,
    write_page,
)
from ci_toolkit.model.config import Config
from ci_toolkit.model.errors import HostError, InputError, Interrupted
from ci_toolkit.model.events import Emit, Event, Notice, Output, RunEnded
from ci_toolkit.model.job import Work
from ci_toolkit.model.result import Cause, Run
from ci_toolkit.plan import Chunk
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
from ci_toolkit.services.slurm import TASK_VARIABLE, node_name

#: After a stop signal, a console that nobody reads is given up on after this long.
_CONSOLE_PATIENCE = 5.5
_PARENT = "ci_toolkit.parent"


class Destination(NamedTuple):
    """Where a command's work runs, and where its results go."""

    out: Path | None
    dry_run: bool
    #: The work is submitted to Slurm, and with `detach` nobody waits for it.
    submits: bool
    detach: bool
    #: The folder of the Slurm task that this process is.
    task: Path | None

    @property
    def only_plans(self) -> bool:
        return self.dry_run or self.submits

    @property
    def chunk(self) -> Chunk | None:
        """What this process is to run, if it is a Slurm task."""
        if not self.task:
            return None
        from ci_toolkit.services.slurm.state import chunk_of

        return chunk_of(self.task)


def with_destination(command: Callable[..., int]) -> Callable[..., int]:
    """Adds the flags that make a `Destination`, which the command gets as `to`."""

    @click.option("--slurm", is_flag=True, help="Submit the work as Slurm job arrays.")
    @click.option("--detach", is_flag=True, help="With --slurm, do not wait for the jobs.")
    @click.option("--resume", type=Path, metavar="DIR", help="Wait for this Slurm run again.")
    @options.out
    @options.dry_run
    @functools.wraps(command)
    def with_flags(
        slurm: bool, detach: bool, resume: Path | None, out: Path | None, dry_run: bool, **rest: Any
    ) -> int:
        # Taken out, so that a run nested in a job is not a task too.
        task = os.environ.pop(TASK_VARIABLE, None)
        if resume:
            from ci_toolkit.commands.running.slurm import resume as resume_run

            if dry_run:
                raise InputError("--resume has no dry run. Read the folder's slurm.json instead.")
            return resume_run(resume, detach)
        if (detach and not slurm) or (slurm and rest["device_ids"] is not None):
            raise InputError(
                "--detach needs --slurm, and --slurm takes no --devices: Slurm grants them."
            )
        to = Destination(out, dry_run, slurm and not task, detach, Path(task) if task else None)
        if not to.only_plans:
            _start_parent()
        return command(to=to, **rest)

    return with_flags


def _start_parent() -> None:
    """The keepers' parent takes as long to start as a run takes to plan, so both happen at once."""
    context = click.get_current_context()
    context.meta[_PARENT] = ColdParent(os.environ)

    @context.call_on_close
    def end_if_unused() -> None:
        if parent := context.meta.pop(_PARENT, None):
            parent.end(patience=1)


def run_work(
    work: Work,
    config: Config,
    to: Destination,
    then: Callable[[Run, Path], None] = lambda run, folder: None,
    width: int = 1,
    in_chunks: Callable[[Work, int], Work] | None = None,
) -> int:
    """Gives `then` the results and their folder, and returns the exit status.

    The rest is for Slurm: the most devices that one job needs, and how to split the work into a
    job for each task, where it is not split yet.
    """
    if to.task:
        # One chunk may well skip all of its files. The driver looks at the whole run.
        work = replace(explaining(work, config, to.task, False), if_all_skipped="pass")
        with RunOutput() as output:
            return _execute(work, config.root, to.task, new_run_id(), output).exit_status
    if to.submits and any(job.skip is None for job in work.jobs):
        from ci_toolkit.commands.running.slurm import submit

        return submit(work, config, to, then, width, in_chunks)
    work = work if to.dry_run else explaining(work, config, to.out)
    return run_locally(work, config.root, to.out, to.dry_run, then)


def run_locally(
    work: Work,
    root: Path,
    out: Path | None,
    dry_run: bool,
    then: Callable[[Run, Path], None] = lambda run, folder: None,
) -> int:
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
                tell_the_workflow(event.run)

        note_last_results(root, folder)
        show_plan(work, output.screen, False, hide)
        execution = _execute(work, root, folder, run_id, output, record)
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


def _execute(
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
        ended = execute(work, folder, emit, None, run_id, output.hurry, node_name(), parent)
    if isinstance(ended.fault, InputError):
        raise ended.fault
    return ended


def _heartbeat() -> float:
    try:
        return float(os.environ.get("CI_TOOLKIT_HEARTBEAT") or HEARTBEAT)
    except ValueError as error:
        raise InputError("CI_TOOLKIT_HEARTBEAT must be a number of seconds, such as 60.") from error
