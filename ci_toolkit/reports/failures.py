"""A red run's failures on the console, in groups."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ci_toolkit.model.result import Cause, Result, Run
from ci_toolkit.repo.paths import shown
from ci_toolkit.repo.reading import tail
from ci_toolkit.reports.groups import Group, groups_of, may_gain_from_triage, shortened
from ci_toolkit.reports.screen import Screen
from ci_toolkit.reports.text import one_line, printable

_TAIL_LINES, _MESSAGE_LINES = 30, 10
_MOST_IDS, _MOST_NOTES = 20, 20
#: After pytest's own account, there are at most this many groups, and they share these ids.
_FEW_GROUPS, _FEW_IDS, _FEW_NOTES = 4, (12, 5, 2, 1), 3
#: GitHub shows no more for one step.
_MOST_ANNOTATIONS = 10
_INDENT = "  "


class FailureReport:
    def __init__(self, run: Run, screen: Screen, root: Path, out: Path) -> None:
        self._run, self._screen, self._root, self._out = run, screen, root, out
        self._told: set[str] = set()

    def show(self) -> None:
        """For a run whose failures have not been shown, or only among much else."""
        groups = groups_of(self._run)
        for group in groups:
            self._screen.line()
            with self._screen.block(group.heading, fold=False):
                self._lines(_some(group.ids, _MOST_IDS))
                self._show_message(group)
                self._show_log(group.first.result)
            self._lines([group.known])
            self._show_next_steps(group, _MOST_NOTES)
        self._end(groups)

    def show_after_pytest(self, is_quiet: bool = False, unseen: Sequence[Result] = ()) -> None:
        """`unseen` are the processes that pytest's output does not tell of."""
        groups = groups_of(self._run, _FEW_GROUPS)
        for result in unseen:
            with self._screen.block(f"{result.status} {result.id}", fold=False):
                self._show_log(result)
        if groups and not is_quiet:
            self._screen.line()
        for group in groups:
            self._screen.line(group.heading, "red")
            self._lines([] if is_quiet else _some(group.ids, _FEW_IDS[len(groups) - 1]))
            says_nothing = is_quiet and all(one.known == "unknown" for one in group.failures)
            self._lines([] if says_nothing else [group.known])
            self._show_next_steps(group, _FEW_NOTES, is_told=True)
        self._end(groups)

    def _show_message(self, group: Group) -> None:
        """It comes before the log, whose end is often only a server shutting down."""
        if case := group.first.case:
            more = printable(group.details).splitlines()
            place = [f"at {case.file}:{case.line}"] if case.file and case.line else []
            lines = [shortened(line, 300) for line in more[:_MESSAGE_LINES]]
            cut = [f"… ({len(more) - len(lines)} more lines)"] if len(more) > len(lines) else []
            self._screen.lines([*place, *lines, *cut], _INDENT * 2)

    def _show_log(self, result: Result) -> None:
        is_new = result.log and result.id not in self._told
        if is_new and (end := printable(tail(self._out / str(result.log), _TAIL_LINES))):
            self._screen.line(f"the end of the log of {result.id}:")
            self._screen.raw(end.encode())

    def _show_next_steps(self, group: Group, most: int, is_told: bool = False) -> None:
        first, results = group.first.result, [r for r in group.results if r.id not in self._told]
        self._told.update(result.id for result in results)
        notes = dict.fromkeys(note for r in results for note in self._notes(r, group))
        self._lines(_some(list(notes), most))
        if first in results and first.log and not (is_told and first.cause is Cause.TESTS_FAILED):
            self._lines([f"log: {shown(self._out / first.log, self._root)}"])
        self._lines([f"replay: {first.replay}"] if first in results and first.replay else [])
        self._lines([f"rerun: {rerun}"] if (rerun := group.rerun) else [])

    def _notes(self, result: Result, group: Group) -> Iterator[str]:
        if result.cause is not Cause.TESTS_FAILED and group.first.case:
            yield f"{result.status} {result.id}: {result.reason}"
        if result.artifacts:
            folder = self._out / os.path.commonpath(result.artifacts)
            yield f"artifacts: {shown(folder, self._root)}"
        yield from (note for note in result.notes if not note.startswith("not reused"))
        if result.build_folder:
            yield f"build: {shown(Path(result.build_folder), self._root)}"

    def _end(self, groups: Sequence[Group]) -> None:
        failures = [result for result in self._run.results if result.status.at_fault]
        for result in failures[:_MOST_ANNOTATIONS]:
            self._annotate(result, _MOST_ANNOTATIONS // len(failures) or 1)
        if may_gain_from_triage(self._run, groups):
            self._screen.line("`ci-toolkit triage` finds the cause by experiment")

    def _annotate(self, result: Result, most: int) -> None:
        for case in [case for case in result.reported_cases() if case.red][:most]:
            inside = case.file and not case.file.startswith("/")
            file, line = (case.file, case.line or 1) if inside else (result.file, 1)
            place = {"file": file, "line": line} if file else {}
            message = printable(case.message) or result.reason
            self._screen.command("error", message, **place, title=one_line(case.test or case.id))

    def _lines(self, lines: Sequence[str]) -> None:
        self._screen.lines(lines, _INDENT)


def _some(lines: list[str], most: int) -> list[str]:
    if len(lines) <= most:
        return lines
    return [*lines[: most - 1], f"{lines[most - 1]}, and {len(lines) - most} more in results.json"]
