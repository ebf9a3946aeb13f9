import tempfile
from pathlib import Path
from typing import Any

import click

from ci_toolkit.cloud.jobs import PROVIDERS, cloud_work
from ci_toolkit.commands import bundle, options
from ci_toolkit.commands.options.out_folder import RunCommand
from ci_toolkit.commands.output import stdout_screen
from ci_toolkit.commands.running.execution import run_locally
from ci_toolkit.config import load_config
from ci_toolkit.model.errors import InputError, named
from ci_toolkit.repo.paths import state_folder


@click.command("cloud", cls=RunCommand)
@click.argument("name")
@click.option(
    "--device",
    "devices",
    multiple=True,
    help="A device to rent, such as SM8750. Repeat it to run on several at once.",
)
@click.option(
    "--provider",
    type=click.Choice(list(PROVIDERS)),
    help="Where to run. `local` tries the bundle on this host.",
)
@click.option(
    "--job-timeout", type=float, help="Seconds before the job is aborted.  [default: 3600]"
)
@click.option("--resume", metavar="JOB_ID", help="Wait for this job again, and fetch its logs.")
@bundle.flags
@options.out
@options.dry_run
def command(
    name: str,
    devices: tuple[str, ...],
    provider: str | None,
    job_timeout: float | None,
    resume: str | None,
    out: Path | None,
    dry_run: bool,
    **chosen: Any,
) -> int:
    """Bundle, upload, run on rented devices, fetch the logs and report.

    \b
    Example:
      ci-toolkit cloud phone --device SM8750 --pkg-dir build --test backend-ops
    """
    config = load_config()
    flags = {"devices": devices, "provider": provider, "job_timeout": job_timeout}
    settings = options.override(named("cloud job", name, config.settings.cloud), flags)
    if not dry_run:
        PROVIDERS[settings.provider](settings)
    local = settings.provider == "local"
    if resume and (local or len(devices) > 1):
        raise InputError(
            "--resume reattaches to one job at a device farm. Drop --device or --provider."
        )
    wanted = ["local"] if local else [*devices, f"job {resume}"][:1] if resume else settings.devices
    if not wanted:
        raise InputError(f"name a device with --device, or set `devices` in [cloud.{name}].")
    entries = [] if resume else bundle.entries_of(config, settings.bundle or name, None, **chosen)
    for entry in entries if dry_run else ():
        stdout_screen().line(f"{entry.size:>12}  {entry.path}")
    with tempfile.TemporaryDirectory(dir=None if dry_run else state_folder(config.root)) as scratch:
        archive = Path(scratch, "bundle.zip")
        if entries and not dry_run:
            bundle.pack(entries, archive)
        work = cloud_work(name, settings, dict.fromkeys(wanted, resume), archive, config.root)
        return run_locally(work, config.root, out, dry_run)
