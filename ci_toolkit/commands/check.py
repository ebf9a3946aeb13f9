import os
import re
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from itertools import chain

import click

from ci_toolkit.adopt.lint import in_test_areas, lint, runs_nowhere
from ci_toolkit.adopt.register import registered
from ci_toolkit.commands import options
from ci_toolkit.commands.output import print_json, say, stdout_screen
from ci_toolkit.config import load_config
from ci_toolkit.model.config import A_YEAR
from ci_toolkit.model.errors import Finding, InputError, ToolkitError
from ci_toolkit.registry.configured import scan_configured
from ci_toolkit.repo.reading import read_bytes
from ci_toolkit.repo.writing import write_whole
from ci_toolkit.reports.screen import Screen

_MOST_SHOWN = 10


@click.command("check")
@click.option("--fix", is_flag=True, help="Put the test files that nothing runs into --suite.")
@click.option(
    "--suite",
    shell_complete=options.complete_suite,
    help="The suite that --fix registers files in.",
)
@click.option(
    "--device",
    "backend",
    metavar="BACKEND",
    help="The backend that --fix writes.  [default: the suite's, or cuda]",
)
@click.option(
    "--est-time",
    type=click.IntRange(0, A_YEAR),
    default=60,
    help="The estimate that --fix writes.  [default: 60]",
)
@options.only_unrun
@options.as_json
@options.dry_run
def command(
    fix: bool,
    suite: str | None,
    backend: str | None,
    est_time: int,
    only_unrun: bool,
    as_json: bool,
    dry_run: bool,
) -> int:
    """Lint the config, the test files and the workflows. Exit 1 on any finding.

    \b
    Example:
      ci-toolkit check --only-unrun
    """
    if fix != bool(suite) or not re.fullmatch(r"\w+", backend or "cuda", re.A):
        raise InputError("--fix and --suite go together, and --device is one word, such as cuda.")
    try:
        config = load_config()
        found = scan_configured(config)
    except InputError as error:
        if as_json:
            _print_json({"wrong-config": [Finding("", 0, str(error), "")]})
        raise ToolkitError(str(error)) from error
    screen = stdout_screen()
    if suite:
        backend = backend or next(
            (r.backend for r in found.registrations if r.suite == suite), "cuda"
        )
        for file in in_test_areas(config, found):
            if source := registered(read_bytes(config.root / file), backend, suite, est_time):
                (say if as_json else screen.line)(
                    f"{'would register' if dry_run else 'registered'} {file}"
                )
                if not dry_run:
                    write_whole(config.root / file, source)
        found = scan_configured(config)
    groups = lint(config, found)
    count = sum(map(len, groups.values()))
    red = set(runs_nowhere(config, found, groups) if only_unrun else chain(*groups.values()))
    if as_json:
        _print_json(groups)
    else:
        for kind, findings in groups.items():
            _show_group(kind, findings, red, screen)
        among = f" in {len(found.registrations)} registration(s)" if found.registrations else ""
        warned = f", of which {count - len(red)} only warn" if only_unrun and count else ""
        screen.line(f"{count} finding(s){among}{warned}")
    return ToolkitError.exit_status if red else 0


def _print_json(groups: Mapping[str, Sequence[Finding]]) -> None:
    print_json([{"kind": kind, **one._asdict()} for kind, own in groups.items() for one in own])


def _show_group(
    kind: str, findings: Sequence[Finding], red: Container[Finding], screen: Screen
) -> None:
    findings = sorted(findings, key=lambda finding: finding not in red)
    screen.line(f"{kind} ({len(findings)})", "bold")
    shown = findings if len(findings) <= _MOST_SHOWN else findings[: _MOST_SHOWN // 2]
    for finding in shown:
        level, colour = ("error", "red") if finding in red else ("warning", "yellow")
        screen.line(f"{finding.file}:{finding.line}: {finding.problem}", colour)
        screen.line(f"    {finding.fix}")
        screen.command(
            level, f"{finding.problem} {finding.fix}", file=finding.file, line=finding.line
        )
    if rest := findings[len(shown) :]:
        folders = Counter(os.path.dirname(finding.file) or "." for finding in rest)
        fullest = ", ".join(f"{count} in {folder}" for folder, count in folders.most_common(3))
        screen.line(f"and {len(rest)} more ({fullest}); --json lists them all")
