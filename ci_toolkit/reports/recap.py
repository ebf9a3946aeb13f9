"""The end of a run on the console: failures, what did not run, device use and the verdict."""

from pathlib import Path

from ci_toolkit.model.result import Cause, Result, Run, Status
from ci_toolkit.repo.paths import shown
from ci_toolkit.reports.failures import FailureReport
from ci_toolkit.reports.hours import time_lines
from ci_toolkit.reports.screen import Screen
from ci_toolkit.reports.summary_block import summary_block
from ci_toolkit.reports.text import (
    cache_use,
    collapsed,
    columns,
    duration,
    one_line,
    tally,
    tally_of_tests,
    title,
)

_MOST_LISTED = 20
_MOST_DEVICES = 64
#: Where the time of a shorter run went is left to the reports.
_WORTH_EXPLAINING = 10


def style_of(status: Status) -> str:
    return "green" if status is Status.PASSED else "red" if status.at_fault else "yellow"


def show_recap(
    run: Run, screen: Screen, root: Path, out: Path, old_block: bool = False, is_live: bool = False
) -> None:
    """`is_live` means that the jobs' output has been shown."""
    failures = FailureReport(run, screen, root, out)
    causes = {result.cause for result in run.results if result.status.at_fault}
    if is_live and run.kind == "lane" and causes == {Cause.TESTS_FAILED}:
        failures.show_after_pytest()
    else:
        failures.show()
    if old_block:
        screen.lines(summary_block(run, root))
    show_ending(run, screen, root, out)


def show_ending(run: Run, screen: Screen, root: Path, out: Path, is_brief: bool = False) -> None:
    if not is_brief:
        screen.line()
    for status in (
        Status.FLAKY,
        Status.QUARANTINED,
        Status.REUSED,
        Status.SKIPPED,
        Status.CANCELLED,
        Status.PENDING,
    ):
        listed = collapsed([result for result in run.results if result.status is status])
        if run.pytest and status in (Status.SKIPPED, Status.CANCELLED):
            listed = [result for result in listed if not result.by_test]  # They are counted.
        for result in listed[:_MOST_LISTED]:
            screen.line(f"{status:<9} {result.id}: {result.reason}", "yellow")
            if result.by_test and status is Status.FLAKY:
                screen.lines(_notes_and_replay(result), indent=" " * 10)
        if len(listed) > _MOST_LISTED:
            screen.line(f"{status:<9} and {len(listed) - _MOST_LISTED} more, in results.json")
    if not is_brief:
        screen.lines(_use_lines(run))
    if run.passed and run.duration_s >= _WORTH_EXPLAINING and not is_brief:
        screen.lines(time_lines(run))
    if run.compile_cache:
        screen.line(f"the compile cache {cache_use(run.compile_cache)}")
    for warning in run.warnings:
        screen.line(f"warning: {warning}", "yellow")
    for problem in filter(None, (run.reason, *run.problems)):
        screen.line(problem, "yellow" if run.passed else "red")
    screen.line(f"results: {shown(out, root)}")
    verdict, style = ("PASSED", "green") if run.passed else ("FAILED", "red")
    spared = f"; reuse spared {duration(run.spared_s)}" if run.spared_s else ""
    screen.line(
        f"{verdict} {title(run)}: {_count(run)} in {duration(run.duration_s)}{spared}", style
    )


def _count(run: Run) -> str:
    """For a lane, as for pytest, it is tests that are counted."""
    if run.kind != "lane" or not (tests := tally_of_tests(run.results)):
        return tally(run.results)
    if reused := sum(result.status is Status.REUSED for result in run.results):
        tests += f", {reused} file(s) reused"
    if unrun := sum(len(result.unrun) for result in run.results if result.by_test):
        tests += f", {unrun} not run"
    others = (r for r in run.results if not (r.by_test or r.status.green))
    if not (unclean := next((r for r in others if r.cause is not Cause.TESTS_FAILED), None)):
        return tests
    if run.pytest and not unclean.cases:
        return f"{tests} ({one_line(unclean.reason)[:200]})"
    return f"{tests}, but pytest did not run to a clean end,"


def _use_lines(run: Run) -> list[str]:
    """A lane's bound leaves out the start of pytest, and so means little."""
    if not run.device_use or not run.lower_bound_s or run.kind == "lane":
        return []
    rows = [
        (f"{use.pool} {use.device}", "busy", duration(use.busy_s), "idle", duration(use.idle_s))
        for use in run.device_use
    ]
    ratio = run.duration_s / run.lower_bound_s
    wall = f"wall time {duration(run.duration_s)}, lower bound {duration(run.lower_bound_s)}"
    return [*columns(rows[:_MOST_DEVICES], "<<><>"), f"{wall} ({ratio:.2f}x)"]


def _notes_and_replay(result: Result) -> list[str]:
    return [*result.notes[:_MOST_LISTED], *([f"replay: {result.replay}"] if result.replay else [])]
