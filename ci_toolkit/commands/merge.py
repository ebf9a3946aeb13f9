from pathlib import Path

import click

from ci_toolkit.commands import options
from ci_toolkit.commands.options import out_folder
from ci_toolkit.commands.output import say, stdout_screen
from ci_toolkit.commands.running.known import with_what_is_known
from ci_toolkit.commands.running.publishing import publish, results_folder
from ci_toolkit.config import load_config
from ci_toolkit.merge import combine, gather
from ci_toolkit.merge.coverage import with_coverage
from ci_toolkit.model.config import Config
from ci_toolkit.model.errors import HostError, InputError, ToolkitError, named
from ci_toolkit.model.result import Cause, Run
from ci_toolkit.reports.recap import show_recap
from ci_toolkit.rules.whole_run import judged
from ci_toolkit.runner.execute import new_run_id


@click.command("merge")
@click.argument("dirs", nargs=-1, required=True, type=Path)
@click.option(
    "--store-durations",
    "store",
    is_flag=True,
    help="Update the durations file of this lane or pipeline.",
)
@options.out
@options.dry_run
def command(dirs: tuple[Path, ...], store: bool, out: Path | None, dry_run: bool) -> int:
    """Give one verdict from a run's parts, and prove that each planned job ran exactly once.

    \b
    Example:
      ci-toolkit merge parts/ --out merged
    """
    config, run_id = load_config(), new_run_id()
    root = config.root
    folder = root if dry_run else results_folder(root, out, run_id)
    if out and any(
        out.resolve() == part.resolve() and (part / "results.json").exists() for part in dirs
    ):
        raise InputError(
            f"--out {out} would overwrite a part's own results. Choose another folder."
        )
    runs, unreadable = gather(dirs, folder, copy_logs=not dry_run)
    if out and not dry_run:
        out_folder.take(out)
    if not runs:
        where = ", ".join(map(str, dirs))
        raise ToolkitError(
            " ".join([f"every part is missing: no results.json was read in {where}.", *unreadable])
        )
    merged = with_what_is_known(judged(combine(runs, run_id, unreadable)), config)
    if dry_run:
        show_recap(merged, stdout_screen(), root, folder)
    else:
        merged = with_coverage(merged, runs, root, folder, say)
        publish(merged, root, folder, page=bool(out))
        if store:
            _store_durations(merged, config)
    if merged.cause in (Cause.ENVIRONMENT, Cause.NO_DEVICE):
        return HostError.exit_status
    return 0 if merged.passed else ToolkitError.exit_status


def _store_durations(merged: Run, config: Config) -> None:
    from ci_toolkit.lanes.durations import store_durations
    from ci_toolkit.lanes.items import expected_files
    from ci_toolkit.lanes.plain import PLAIN_NAME, plain_lane
    from ci_toolkit.pipelines.durations import store_step_times

    if merged.kind == "pipeline":
        pipeline = named("pipeline", merged.name, config.settings.pipelines)
        say(store_step_times(pipeline, config.root, merged))
        return
    if merged.kind != "lane":
        raise InputError(
            f"{merged.name} is not a lane or a pipeline. For a suite, use update-est-times --from."
        )
    lane = named("lane", merged.name, {PLAIN_NAME: plain_lane(config)[0], **config.settings.lanes})
    say(store_durations(lane, config.root, set(expected_files(lane, config.root)), merged, False))
