import time
from contextlib import closing
from pathlib import Path

import click
import msgspec

from ci_toolkit.commands import options
from ci_toolkit.commands.output import print_json, say, stdout_screen
from ci_toolkit.commands.running.history import last_results
from ci_toolkit.config import load_config
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.grouping import grouped
from ci_toolkit.model.result import Run
from ci_toolkit.parsers.results import load_run
from ci_toolkit.repo.git import git
from ci_toolkit.repo.paths import shown, state_folder
from ci_toolkit.repo.writing import write_whole
from ci_toolkit.rules.verdict import some_of
from ci_toolkit.runner.execute import new_run_id
from ci_toolkit.triage.findings import TriageFinding
from ci_toolkit.triage.session import Request, triage


@click.command("triage")
@click.argument("results", required=False)
@click.argument("more_paths", nargs=-1, metavar="[TEST]...")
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
    results: str | None,
    more_paths: tuple[str, ...],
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
      ci-toolkit triage tests/test_norm.py::test_forward
    """
    config = load_config()
    root = config.root
    given = [results, *more_paths] if results else more_paths
    tests = [word for word in given if "::" in word or word.endswith(".py")]
    if len(folders := [Path(word) for word in given if word not in tests]) > 1:
        raise InputError("give one folder of results at most, and tests by their files or ids.")
    path = folders[0] if folders else last_results(root)
    run, folder = load_run(path, Run), path if path.is_dir() else path.parent
    if out and out.resolve() == folder.resolve():
        raise InputError(f"--out {out} holds the results themselves. Choose another folder.")
    out = out.absolute() if out else state_folder(root) / "runs" / f"triage-{new_run_id()}"
    findings: list[TriageFinding] = []
    request, written_at = Request(run, folder, tests, base, device_ids, out, timeout), 0.0
    with closing(triage(request, config, say)) as found:
        try:
            for finding in found:
                findings.append(finding)
                if time.monotonic() > written_at + 1:
                    written_at = time.monotonic()
                    _write(findings, out)
        finally:
            _write(findings, out)
            if not as_json:  # After Ctrl-C too, since the first findings may be all that is needed.
                _show(findings, root)
    if as_json:
        print_json({"failures": findings})
    else:
        where = (
            f"logs: {shown(out, root)}" if findings else f"{shown(folder, root)} has no failure."
        )
        stdout_screen(is_result=True).line(where)
    return 0


def _write(findings: list[TriageFinding], out: Path) -> None:
    if findings:
        write_whole(out / "triage.json", msgspec.json.encode({"failures": findings}))


def _show(findings: list[TriageFinding], root: Path) -> None:
    def key(one: TriageFinding) -> tuple[object, ...]:
        why = one.evidence[-1] if one.cause == "unknown" else ""
        return one.cause, one.commit, one.after, one.device, why

    screen = stdout_screen(is_result=True)
    for first, *others in grouped(findings, key).values():
        screen.line(f"{first.cause:<8}{first.test}{_detail(first, root)}", "bold")
        same = [f"the same for {some_of([one.test for one in others], 2)}"] if others else []
        screen.lines([*first.evidence, *same], " " * 8)


def _detail(finding: TriageFinding, root: Path) -> str:
    if finding.commit:
        subject = git(root, "show", "-s", "--format=%s", finding.commit) or ""
        return f" first fails at {finding.commit[:12]} ({subject.strip()})"
    if finding.after:
        return f" fails after {finding.after}"
    return f" fails on {finding.device}" if finding.device else ""
