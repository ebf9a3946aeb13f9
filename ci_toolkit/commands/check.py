import re

import click

from ci_toolkit.adopt.lint import lint, registered
from ci_toolkit.commands.wiring import options
from ci_toolkit.commands.wiring.output import stdout_screen
from ci_toolkit.config import load_config
from ci_toolkit.model.config import A_YEAR
from ci_toolkit.model.errors import InputError, ToolkitError
from ci_toolkit.registry.configured import scan_configured
from ci_toolkit.repo.reading import read_bytes
from ci_toolkit.repo.writing import write_whole


@click.command("check")
@click.option("--fix", is_flag=True, help="Register the unregistered test files in --suite.")
@click.option("--suite", shell_complete=options.complete_suite, help="For --fix.")
@click.option(
    "--device", "backend", metavar="BACKEND", help="For --fix.  [default: the suite's, or cuda]"
)
@click.option(
    "--est-time", type=click.IntRange(0, A_YEAR), default=60, help="For --fix.  [default: 60]"
)
@options.dry_run
def command(fix: bool, suite: str | None, backend: str | None, est_time: int, dry_run: bool) -> int:
    """Lint the config, the registrations and the workflows. Exit 1 on any finding.

    \b
    Example:
      ci-toolkit check --fix --suite runtime-1gpu
    """
    if fix != bool(suite) or not re.fullmatch(r"\w+", backend or "cuda", re.A):
        raise InputError("--fix and --suite go together, and --device is one word, such as cuda.")
    try:
        config = load_config()
        found = scan_configured(config)
    except InputError as error:
        raise ToolkitError(str(error)) from error
    screen = stdout_screen()
    if suite:
        backend = backend or next(
            (r.backend for r in found.registrations if r.suite == suite), "cuda"
        )
        for file in found.unregistered:
            if source := registered(read_bytes(config.root / file), backend, suite, est_time):
                screen.line(f"{'would register' if dry_run else 'registered'} {file}")
                if not dry_run:
                    write_whole(config.root / file, source)
        found = scan_configured(config)
    findings = lint(config, found)
    for finding in findings:
        screen.line(f"{finding.file}:{finding.line}: {finding.problem}", "red")
        screen.line(f"    {finding.fix}")
        screen.command(
            "error", f"{finding.problem} {finding.fix}", file=finding.file, line=finding.line
        )
    screen.line(f"{len(findings)} finding(s) in {len(found.registrations)} registration(s)")
    return ToolkitError.exit_status if findings else 0
