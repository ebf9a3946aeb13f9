"""--slurm, for the commands that have it: as the submitting side, and as one of its tasks."""

import functools
import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click
from msgspec.structs import replace

from ci_toolkit.commands.output import stdout_screen
from ci_toolkit.commands.running import execution
from ci_toolkit.commands.running.history import remember
from ci_toolkit.commands.running.known import explaining, with_what_is_known
from ci_toolkit.commands.running.publishing import publish, results_folder
from ci_toolkit.config import load_config
from ci_toolkit.devices import vendor_of
from ci_toolkit.model.config import Config
from ci_toolkit.model.errors import HostError, InputError
from ci_toolkit.model.job import Work
from ci_toolkit.model.result import Cause, Run
from ci_toolkit.plan import Chunk
from ci_toolkit.repo.writing import write_whole
from ci_toolkit.rules.whole_run import judged
from ci_toolkit.runner.execute import exit_status, new_run_id
from ci_toolkit.services.slurm import TASK_VARIABLE

if TYPE_CHECKING:
    from ci_toolkit.services.slurm.state import State


class SlurmOptions(NamedTuple):
    submitting: bool
    detach: bool
    #: The folder of the Slurm task that this process is.
    task: Path | None

    @property
    def chunk(self) -> Chunk | None:
        """What this process is to run, if it is a Slurm task."""
        if not self.task:
            return None
        from ci_toolkit.services.slurm.state import chunk_of

        return chunk_of(self.task)

    def run_work(
        self,
        work: Work,
        config: Config,
        out: Path | None,
        dry_run: bool,
        width: int,
        then: Callable[[Run, Path], None] | None = None,
        in_chunks: Callable[[int], Work] | None = None,
    ) -> int:
        """`width` is the most devices that one job needs.

        `in_chunks` is for work that has yet to be split into a job for each Slurm task.
        """
        then = then or (lambda run, folder: None)
        if self.task:
            # One chunk may well skip all of its files. The driver looks at the whole run.
            own = replace(explaining(work, config, self.task, False), if_all_skipped="pass")
            with execution.RunOutput() as output:
                ended = execution.run_here(own, config.root, self.task, new_run_id(), output)
            return ended.exit_status
        if not self.submitting or all(job.skip is not None for job in work.jobs):
            work = work if dry_run else explaining(work, config, out)
            return execution.run_work(work, config.root, out, dry_run, then)

        from ci_toolkit.services.slurm import client
        from ci_toolkit.services.slurm.state import FILE, LONGEST_ARRAY, new_state

        settings, run_id = config.settings.slurm, new_run_id()
        kind = max(vendor_of(config.settings.vendor(job.backend)).gres for job in work.jobs)
        if settings.gres is None and kind:
            settings = replace(settings, gres=f"{kind}:{width}")
        try:
            tasks_at_once = client.capacity(settings)
        except HostError:
            if not dry_run:
                raise
            tasks_at_once = 1
        tasks_at_once = min(tasks_at_once, settings.array_limit or tasks_at_once)
        if in_chunks:
            work = in_chunks(settings.chunks or tasks_at_once)
        state = new_state(work, settings, tasks_at_once, click.get_current_context().obj, run_id)
        if dry_run:
            first_array = state.sbatch_options(min(len(state.tries), LONGEST_ARRAY))
            click.echo(f"# sbatch {shlex.join(first_array)}")
            click.echo(state.script(out.absolute() if out else Path("OUT")), nl=False)
            return 0
        folder = results_folder(config.root, out, run_id)
        if (folder / FILE).exists():
            raise InputError(f"{folder} holds a Slurm run already. Use --resume, or another --out.")
        remember(state.run, config.root)  # Recorded as pending, in case nobody ever resumes it.
        return _drive(state, folder, config.root, self.detach, bool(out), then)


def flags(command: Callable[..., int]) -> Callable[..., int]:
    """Adds the flags, and gives the command a `cluster` in their place."""

    @click.option("--slurm", is_flag=True, help="Submit the work as Slurm job arrays.")
    @click.option("--detach", is_flag=True, help="With --slurm, do not wait for the jobs.")
    @click.option("--resume", type=Path, metavar="DIR", help="Wait for this Slurm run again.")
    @functools.wraps(command)
    def with_options(slurm: bool, detach: bool, resume: Path | None, **others: Any) -> int:
        # Taken out, so that a run nested in a job is not a task too.
        task = os.environ.pop(TASK_VARIABLE, None)
        if resume:
            from ci_toolkit.services.slurm.state import load_state

            if others["dry_run"]:
                raise InputError("--resume has no dry run. Read the folder's slurm.json instead.")
            return _drive(
                load_state(resume), resume.absolute(), load_config().root, detach, page=True
            )
        if (detach and not slurm) or (slurm and others["device_ids"] is not None):
            raise InputError(
                "--detach needs --slurm, and --slurm takes no --devices: Slurm grants them."
            )
        cluster = SlurmOptions(slurm and not task, detach, Path(task) if task else None)
        if not (cluster.submitting or others["dry_run"]):
            execution.start_parent()
        return command(cluster=cluster, **others)

    return with_options


def _drive(
    state: "State",
    folder: Path,
    root: Path,
    detach: bool,
    page: bool,
    then: Callable[[Run, Path], None] = lambda run, folder: None,
) -> int:
    from ci_toolkit.merge import combine
    from ci_toolkit.merge.coverage import with_coverage
    from ci_toolkit.services.slurm.driver import Driver

    screen = stdout_screen()
    driver = Driver(state, folder, screen.line)
    parts = driver.drive(detach)
    if parts is None:
        screen.line(
            f"The jobs go on. For their verdict: ci-toolkit run --resume {shlex.quote(str(folder))}"
        )
        return 128 + driver.signal if driver.signal else 0
    run = combine(parts, state.run.run_id)
    run = judged(replace(run, narrowed=run.narrowed or state.run.narrowed), state.if_all_skipped)
    if driver.stopped:
        cause, text = driver.stopped
        run = replace(run, passed=False, reason=text, cause=cause, problems=())
    else:
        run = with_coverage(run, parts, root, folder, screen.line)
    run = with_what_is_known(run, load_config())
    _write_junit(run, state, folder, root)
    publish(run, root, folder, page and not driver.signal, state.summary_block)
    remember(run, root)
    then(run, folder)
    if driver.signal:
        return 128 + driver.signal
    is_hosts = driver.stopped or run.cause is Cause.ENVIRONMENT
    return HostError.exit_status if is_hosts else exit_status(run)


def _write_junit(run: Run, state: "State", folder: Path, root: Path) -> None:
    """The file that a spread lane's --junitxml names. Each task has written one of its own."""
    from ci_toolkit.inside.probing.report_files import place_in
    from ci_toolkit.merge.junit import joined_junit
    from ci_toolkit.reports.junit import write_junit

    if not (name := run.pytest and run.pytest.junit):
        return
    tasks = (folder / tries[-1].folder for tries in state.tries.values() if tries)
    joined = joined_junit(Path(place_in(str(task / "reports"), name)) for task in tasks)
    if joined and not run.reason:
        write_whole(root / name, joined)
    else:
        write_junit(run, folder, root / name)
