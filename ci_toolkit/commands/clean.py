import shutil

import click

from ci_toolkit.commands import options
from ci_toolkit.commands.output import stdout_screen
from ci_toolkit.config import load_config
from ci_toolkit.repo.paths import STATE_FOLDER


@click.command("clean")
@click.option(
    "--runs", is_flag=True, help="Remove this checkout's old results and build folders instead."
)
@options.dry_run
def command(runs: bool, dry_run: bool) -> int:
    """Remove the containers that a killed run left behind. No other container is touched.

    \b
    Example:
      ci-toolkit clean --dry-run
    """
    screen, verb = stdout_screen(), "would remove" if dry_run else "removing"
    if runs:
        state = load_config().root / STATE_FOLDER
        for folder in filter(lambda path: path.is_dir(), (state / "runs", state / "build")):
            screen.line(f"{verb} {STATE_FOLDER}/{folder.name}")
            if not dry_run:
                shutil.rmtree(folder, ignore_errors=True)
        return 0
    from ci_toolkit.services.containers import engine, owners

    api = engine.connect()
    found = owners.abandoned(api)
    for id, name in found:
        screen.line(f"{verb} {name}")
        if not dry_run:
            owners.remove(api, id)
    screen.line(f"{len(found)} abandoned container(s)")
    return 0
