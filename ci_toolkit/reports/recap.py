"""The end of a run on the console: failures, what did not run, device use and the verdict."""

import os
from collections.abc import Sequence
from pathlib import Path

from ci_toolkit.model.result import Cause, Result, Run, Status
from ci_toolkit.repo.paths import shown
from ci_toolkit.repo.reading import tail
from ci_toolkit.reports.screen import Screen
from ci_toolkit.reports.summary_block import summary_block
from ci_toolkit.reports.text import (
    cache_use,
    collapsed,
    columns,
    duration,
    one_line,
    printable,
    tally,
    tally_of_tests,
    title,
    what_is_known,
)
from ci_toolkit.rules.verdict import some_of

_TAIL_LINES = 30
_MOST_LISTED = 20
_MESSAGE_LINES = 10
_MOST_DEVICES = 64
#: GitHub shows no more for one step.
_MOST_ANNOTATIONS = 10


def style_of(status: Status) -> str:
    return "green" if status is Status.PASSED else "red" if status.at_fault else "yellow"


def show_recap(run: Run, screen: Screen, root: Path, out: Path, old_block: bool = False) -> None:
    failures = [result for result in run.results if result.status.at_fault]
    for result in failures:
        show_failure(run, result, screen, root, out)
    annotate(failures, screen)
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
        screen.lines(use_lines(run))
    if run.compile_cache:
        screen.line(f"the compile cache {cache_use(run.compile_cache)}")
    for warning in run.warnings:
        screen.line(f"warning: {warning}", "yellow")
    for problem in filter(None, (run.reason, *run.problems)):
        screen.line(problem, "yellow" if run.passed else "red")
    if (
        not is_brief
        and run.kind != "cloud"
        and any(r.known for r in run.results if not r.status.green)
    ):
        screen.line("`ci-toolkit triage` finds the cause of each failure in these results")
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


def use_lines(run: Run) -> list[str]:
    if not run.device_use or not run.lower_bound_s:
        return []
    rows = [
        (f"{use.pool} {use.device}", "busy", duration(use.busy_s), "idle", duration(use.idle_s))
        for use in run.device_use
    ]
    lines = columns(rows[:_MOST_DEVICES], "<<><>")
    if run.pytest:  # Its bound leaves out the start of pytest, and so means little.
        return [
            line
            for line, use in zip(lines, run.device_use, strict=False)
            if not use.pool.endswith("cpu")
        ]
    ratio = run.duration_s / run.lower_bound_s
    wall = f"wall time {duration(run.duration_s)}, lower bound {duration(run.lower_bound_s)}"
    return [*lines, f"{wall} ({ratio:.2f}x)"]


def show_failure(run: Run, result: Result, screen: Screen, root: Path, out: Path) -> None:
    screen.line()
    with screen.block(f"{result.status} {result.id}: {result.reason}", fold=False):
        # These come first, since the end of a log is often only a server shutting down.
        red = [case for case in result.cases if case.red]
        for case in red[:_MOST_LISTED]:
            place = f" ({case.file}:{case.line})" if case.file and case.line else ""
            screen.line(f"{case.status} {case.test or case.id}{place}", "red")
            lines = printable(case.message).splitlines()[: _MESSAGE_LINES if len(red) < 4 else 1]
            screen.lines((line[:300] for line in lines), indent="    ")
        if len(red) > _MOST_LISTED:
            screen.line(f"and {len(red) - _MOST_LISTED} more, in results.json", "red")
        if result.log and (end := printable(tail(out / result.log, _TAIL_LINES))):
            if red:
                screen.line("the end of its log:")
            screen.raw(end.encode())
    show_next_steps(result, screen, root, out)
    show_known(run, result, screen)


def show_known(run: Run, result: Result, screen: Screen) -> None:
    """One line for the tests of which the same is known."""
    tests: dict[str, dict[str, None]] = {}
    for case in (case for case in result.cases if case.red):
        tests.setdefault(what_is_known(run, result, case), {})[case.test or case.id] = None
    for text, own in (tests or {what_is_known(run, result): {result.id: None}}).items():
        screen.line(f"{text}: {some_of(own)}")


def show_next_steps(
    result: Result, screen: Screen, root: Path, out: Path, log: bool = True
) -> None:
    if result.artifacts:
        screen.line(f"artifacts: {shown(out / os.path.commonpath(result.artifacts), root)}")
    if result.log and log:
        screen.line(f"log:   {shown(out / result.log, root)}")
    screen.lines(result.notes[:_MOST_LISTED])
    if result.build_folder:
        screen.line(f"build: {shown(Path(result.build_folder), root)}")
    if result.rerun:
        screen.line(f"rerun: {result.rerun}")
    if result.replay:
        screen.line(f"replay: {result.replay}")


def _notes_and_replay(result: Result) -> list[str]:
    return [*result.notes[:_MOST_LISTED], *([f"replay: {result.replay}"] if result.replay else [])]


def annotate(failures: Sequence[Result], screen: Screen) -> None:
    for result in failures[:_MOST_ANNOTATIONS]:
        _annotate(result, screen, _MOST_ANNOTATIONS // len(failures) or 1)


def _annotate(result: Result, screen: Screen, most: int) -> None:
    for case in [case for case in result.reported_cases() if case.red][:most]:
        inside = case.file and not case.file.startswith("/")
        file, line = (case.file, case.line or 1) if inside else (result.file, 1)
        place = {"file": file, "line": line} if file else {}
        screen.command(
            "error", printable(case.message) or result.reason, **place, title=one_line(case.id)
        )
