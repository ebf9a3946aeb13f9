from contextlib import closing
from pathlib import Path

import click
import msgspec

from ci_toolkit.commands import options
from ci_toolkit.commands.output import print_json, say, stdout_screen
from ci_toolkit.commands.running.history import last_results
from ci_toolkit.config import load_config
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.result import Run
from ci_toolkit.parsers.results import load_run
from ci_toolkit.repo.git import git
from ci_toolkit.repo.paths import shown, state_folder
from ci_toolkit.repo.writing import write_whole
from ci_toolkit.runner.execute import new_run_id
from ci_toolkit.triage.findings import TriageFinding
from ci_toolkit.triage.session import Request, triage


@click.command("triage")
@click.argument("results", required=False, type=Path)
@click.option("--base", metavar="REF", help="Compare with this.  [default: the main branch]")
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=1800,
    help="Seconds for all experiments together.  [default: 1800]",
)
@options.device_ids
@options.out
@options.as_json
def command(
    results: Path | None,
    base: str | None,
    timeout: float,
    device_ids: str | None,
    out: Path | None,
    as_json: bool,
) -> int:
    """Find the cause of each failure by experiment. Without RESULTS, those of the last run.

    \b
    Example:
      ci-toolkit triage ci-results --base origin/main
    """
    config = load_config()
    root = config.root
    results = results or last_results(root)
    run, folder = load_run(results, Run), results if results.is_dir() else results.parent
    if out and out.resolve() == folder.resolve():
        raise InputError(f"--out {out} holds the results themselves. Choose another folder.")
    out = out.absolute() if out else state_folder(root) / "runs" / f"triage-{new_run_id()}"
    findings, screen = [], stdout_screen(is_result=True)
    with closing(
        triage(Request(run, folder, base, device_ids, out, timeout), config, say)
    ) as found:
        for finding in found:
            findings.append(finding)
            write_whole(out / "triage.json", msgspec.json.encode({"failures": findings}))
    if as_json:
        print_json({"failures": findings})
        return 0
    for finding in findings:
        screen.line(f"{finding.cause:<8}{finding.test}{_detail(finding, root)}", "bold")
        screen.lines(finding.evidence, " " * 8)
    screen.line(
        f"logs: {shown(out, root)}" if findings else f"{shown(folder, root)} has no failure."
    )
    return 0


def _detail(finding: TriageFinding, root: Path) -> str:
    if finding.commit:
        subject = git(root, "show", "-s", "--format=%s", finding.commit) or ""
        return f" first fails at {finding.commit[:12]} ({subject.strip()})"
    if finding.after:
        return f" fails after {finding.after}"
    return f" fails on {finding.device}" if finding.device else ""
