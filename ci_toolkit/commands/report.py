from pathlib import Path

import click

from ci_toolkit.commands import options
from ci_toolkit.commands.output import stdout_screen
from ci_toolkit.commands.running.publishing import write_page
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.result import Run
from ci_toolkit.parsers.results import load_run


@click.command("report")
@click.argument("folder", type=Path, metavar="DIR")
@click.option(
    "--out", type=Path, metavar="FILE", help="The file to write.  [default: DIR/report.html]"
)
@options.dry_run
def command(folder: Path, out: Path | None, dry_run: bool) -> int:
    """Write a run's report: one HTML file that works offline.

    \b
    Example:
      ci-toolkit report ci-results
    """
    if not (folder / "results.json").exists() and any(folder.glob("*/results.json")):
        raise InputError(
            f"{folder} holds several runs or parts, so merge them first: "
            f"ci-toolkit merge {folder} --out merged. That writes the report too."
        )
    run = load_run(folder, Run)
    folder = folder if folder.is_dir() else folder.parent
    file = out or folder / "report.html"
    if not dry_run:
        write_page(run, folder, file)
    stdout_screen().line(f"{'would write' if dry_run else 'wrote'} {file}")
    return 0
