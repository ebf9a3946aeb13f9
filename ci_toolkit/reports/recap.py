"""The end of a run on the console: failures, what did not run, device use and the verdict."""

from pathlib import Path

from ci_toolkit.model.result import Cause, Result, Run, Status
from ci_toolkit.repo.paths import shown
from ci_toolkit.repo.reading import tail
from ci_toolkit.reports.screen import Screen
from ci_toolkit.reports.text import (
    columns,
    duration,
    one_line,
    printable,
    tally,
    tally_of_tests,
    title,
)

_TAIL_LINES = 30
_MOST_LISTED = 20
_MOST_DEVICES = 64
#: GitHub shows no more for one step.
_MOST_ANNOTATIONS = 10


def style_of(status: Status) -> str:
    return "green" if status is Status.PASSED else "red" if status.at_fault else "yellow"


def show_recap(run: Run, screen: Screen, root: Path, out: Path) -> None:
    failures = [result for result in run.results if result.status.at_fault]
    for result in failures:
        _show_failure(result, screen, root, out)
    for result in failures[:_MOST_ANNOTATIONS]:
        _annotate(result, screen, _MOST_ANNOTATIONS // len(failures) or 1)
    screen.line()
    for status in (
        Status.FLAKY,
        Status.QUARANTINED,
        Status.SKIPPED,
        Status.CANCELLED,
        Status.PENDING,
    ):
        listed = [result for result in run.results if result.status is status]
        for result in listed[:_MOST_LISTED]:
            screen.line(f"{status:<9} {result.id}: {result.reason}", "yellow")
        if len(listed) > _MOST_LISTED:
            screen.line(f"{status:<9} and {len(listed) - _MOST_LISTED} more, in results.json")
    for line in use_lines(run):
        screen.line(line)
    for warning in run.warnings:
        screen.line(f"warning: {warning}", "yellow")
    for problem in filter(None, (run.reason, *run.problems)):
        screen.line(problem, "red")
    screen.line(f"results: {shown(out, root)}")
    verdict, style = ("PASSED", "green") if run.passed else ("FAILED", "red")
    screen.line(f"{verdict} {title(run)}: {_count(run)} in {duration(run.duration_s)}", style)


def _count(run: Run) -> str:
    """For a lane, as for pytest, it is tests that are counted."""
    if run.kind != "lane" or not (tests := tally_of_tests(run.results)):
        return tally(run.results)
    # The file of a spread lane has an outcome for each test that is not in `unrun`.
    cut_short = any(
        r.unrun if r.parent and r.file else not r.status.green and r.cause is not Cause.TESTS_FAILED
        for r in run.results
    )
    return f"{tests}, but the lane did not run to a clean end," if cut_short else tests


def use_lines(run: Run) -> list[str]:
    if not run.device_use or not run.lower_bound_s:
        return []
    rows = [
        (f"{use.pool} {use.device}", "busy", duration(use.busy_s), "idle", duration(use.idle_s))
        for use in run.device_use
    ]
    ratio = run.duration_s / run.lower_bound_s
    wall = f"wall time {duration(run.duration_s)}, lower bound {duration(run.lower_bound_s)}"
    return [*columns(rows[:_MOST_DEVICES], "<<><>"), f"{wall} ({ratio:.2f}x)"]


def _show_failure(result: Result, screen: Screen, root: Path, out: Path) -> None:
    screen.line()
    with screen.block(f"{result.status} {result.id}: {result.reason}", fold=False):
        if result.log:
            screen.raw(printable(tail(out / result.log, _TAIL_LINES)).encode())
    red = [case for case in result.cases if case.red]
    for case in red[:_MOST_LISTED]:
        screen.line(f"{case.status:<6} {case.test or case.id}: {_headline(case.message)}", "red")
    if len(red) > _MOST_LISTED:
        screen.line(f"and {len(red) - _MOST_LISTED} more, in results.json", "red")
    if result.log:
        screen.line(f"log:   {shown(out / result.log, root)}")
    for note in result.notes[:_MOST_LISTED]:
        screen.line(note)
    if result.build_folder:
        screen.line(f"build: {shown(Path(result.build_folder), root)}")
    if result.rerun:
        screen.line(f"rerun: {result.rerun}")


def _headline(message: str) -> str:
    return message.partition("\n")[0][:200]


def _annotate(result: Result, screen: Screen, most: int) -> None:
    for case in [case for case in result.reported_cases() if case.red][:most]:
        inside = case.file and not case.file.startswith("/")
        file, line = (case.file, case.line or 1) if inside else (result.file, 1)
        place = {"file": file, "line": line} if file else {}
        screen.command(
            "error", printable(case.message) or result.reason, **place, title=one_line(case.id)
        )
