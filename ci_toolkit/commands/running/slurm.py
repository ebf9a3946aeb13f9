"""The submitting side of --slurm. A local run never imports this module."""

import shlex
from collections.abc import Callable
from pathlib import Path

import click
from msgspec.structs import replace

from ci_toolkit.commands.output import stdout_screen
from ci_toolkit.commands.running.execution import Destination
from ci_toolkit.commands.running.history import remember
from ci_toolkit.commands.running.known import with_what_is_known
from ci_toolkit.commands.running.publishing import publish, results_folder
from ci_toolkit.config import load_config
from ci_toolkit.devices import vendor_of
from ci_toolkit.inside.probing.report_files import place_in
from ci_toolkit.merge import combine
from ci_toolkit.merge.coverage import with_coverage
from ci_toolkit.merge.junit import joined_junit
from ci_toolkit.model.config import Config
from ci_toolkit.model.errors import HostError, InputError
from ci_toolkit.model.job import Work
from ci_toolkit.model.result import Cause, Run
from ci_toolkit.repo.writing import write_whole
from ci_toolkit.reports.junit import write_junit
from ci_toolkit.rules.whole_run import judged
from ci_toolkit.runner.execute import exit_status, new_run_id
from ci_toolkit.services.slurm import client
from ci_toolkit.services.slurm.driver import Driver
from ci_toolkit.services.slurm.state import FILE, LONGEST_ARRAY, State, load_state, new_state


def submit(
    work: Work,
    config: Config,
    to: Destination,
    then: Callable[[Run, Path], None],
    width: int,
    in_chunks: Callable[[Work, int], Work] | None,
) -> int:
    settings, run_id = config.settings.slurm, new_run_id()
    kind = max(vendor_of(config.settings.vendor(job.backend)).gres for job in work.jobs)
    if settings.gres is None and kind:
        settings = replace(settings, gres=f"{kind}:{width}")
    try:
        tasks_at_once = client.capacity(settings)
    except HostError:
        if not to.dry_run:
            raise
        tasks_at_once = 1
    tasks_at_once = min(tasks_at_once, settings.array_limit or tasks_at_once)
    if in_chunks:
        work = in_chunks(work, settings.chunks or tasks_at_once)
    state = new_state(work, settings, tasks_at_once, click.get_current_context().obj, run_id)
    if to.dry_run:
        first_array = state.sbatch_options(min(len(state.tries), LONGEST_ARRAY))
        click.echo(f"# sbatch {shlex.join(first_array)}")
        click.echo(state.script(to.out.absolute() if to.out else Path("OUT")), nl=False)
        return 0
    folder = results_folder(config.root, to.out, run_id)
    if (folder / FILE).exists():
        raise InputError(f"{folder} holds a Slurm run already. Use --resume, or another --out.")
    remember(state.run, config.root)  # Recorded as pending, in case nobody ever resumes it.
    return _drive(state, folder, config.root, to.detach, bool(to.out), then)


def resume(folder: Path, detach: bool) -> int:
    return _drive(load_state(folder), folder.absolute(), load_config().root, detach, page=True)


def _drive(
    state: State,
    folder: Path,
    root: Path,
    detach: bool,
    page: bool,
    then: Callable[[Run, Path], None] = lambda run, folder: None,
) -> int:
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


def _write_junit(run: Run, state: State, folder: Path, root: Path) -> None:
    """The file that a spread lane's --junitxml names. Each task has written one of its own."""
    if not (name := run.pytest and run.pytest.junit):
        return
    tasks = (folder / tries[-1].folder for tries in state.tries.values() if tries)
    joined = joined_junit(Path(place_in(str(task / "reports"), name)) for task in tasks)
    if joined and not run.reason:
        write_whole(root / name, joined)
    else:
        write_junit(run, folder, root / name)
