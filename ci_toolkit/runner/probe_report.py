"""Reads what a step left to be judged by: the probe's file, or a JUnit file."""

import ast
import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ci_toolkit.inside.frameworks import USED
from ci_toolkit.inside.masking.mask import Mask
from ci_toolkit.inside.workers.messages import CaseEnded, Exceptions
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.job import Step
from ci_toolkit.model.result import (
    LONGEST_MESSAGE,
    Case,
    Cause,
    PartCoverage,
    Status,
    Ties,
    Verdict,
)
from ci_toolkit.repo.paths import shown

#: Most lines shorter than this are the same for every file, so they are parsed once.
_SHORT = 32


class FrameworkView(NamedTuple):
    view: str
    build: str
    asked_at: float


class ProbeReport(Struct):
    began: bool = False
    sessions: int = 0
    finished_sessions: int = 0
    #: pytest's own exit statuses, whatever the file did with them.
    statuses: list[int] = []
    cases: list[Case] = []
    #: For each failure, "Kind: message" for the class and each base of each exception in its chain.
    failures: list[list[str]] = []
    #: The tests that had begun and not ended, in order.
    running: dict[str, None] = {}
    #: A session left tests out because one had failed.
    stopped_early: bool = False
    warnings: list[str] = []
    uncaught: str = ""
    module_skipped: str | None = None
    unrun: list[str] = []
    #: Those of them that surely are tests, and were meant to run.
    cannot_run: list[str] = []
    skipped_subtests: int = 0
    teardown_failed: bool = False
    #: It asked how much of the device is free, or ran out of memory and went on.
    needs_free_memory: bool = False
    frameworks: list[FrameworkView] = []
    ties: list[Ties] = []
    #: Why its session failed, where neither a test nor the exit status tells.
    session_failure: str = ""
    idle_main_block: bool = False
    #: How long the process was given to exit once its tests had ended, or 0.
    exit_wait: float = 0
    #: This part of a lane has no test, but another has.
    tests_in_other_parts: bool = False
    #: The probe could not be used, and the tests wrote JUnit instead.
    junit: bool = False
    #: The lock file that it was waiting for when it was stopped.
    lock: str = ""
    #: From one of our own processes, which knows better than the exit status.
    verdict: Verdict | None = None
    #: Fields of the Result that a helper has filled in.
    fields: dict[str, Any] = {}


def read_probe(path: Path, mask: Mask) -> ProbeReport:
    """It adds the secrets that only the step has seen to `mask`."""
    report = ProbeReport()
    try:
        with path.open("rb") as lines:
            for line in (line for line in lines if line.startswith(b"('secrets',")):
                mask.add(_record_in(line)[1])
            lines.seek(0)
            for line in lines:
                _note(report, _record_in(line), mask)
    except (OSError, SyntaxError, ValueError):
        pass  # No file, or a line cut short by a kill. An unfinished session then tells.
    return report


def _record_in(line: bytes) -> Any:
    return _literal(line) if len(line) < _SHORT else ast.literal_eval(line.decode())


@lru_cache(maxsize=64)
def _literal(line: bytes) -> Any:
    return ast.literal_eval(line.decode())


def add_junit(report: ProbeReport, path: Path, mask: Mask) -> None:
    """A report that is missing or cut short leaves the session unfinished."""
    from ci_toolkit.parsers import parse
    from ci_toolkit.parsers.junit import node_id

    report.sessions += 1
    with suppress(InputError):
        for case in parse(path).cases:
            # pytest counts this line from 0.
            line = case.line + 1 if case.file else 0
            clean = replace(case, id=mask.id(case.id), message=mask.text(case.message), line=line)
            report.cases.append(replace(clean, test=node_id(clean)))
        report.finished_sessions += 1


class RootNames:
    """Test runners name files absolutely, or from a rootdir at or above their folder."""

    def __init__(self, step: Step, root: Path) -> None:
        self._root, self._cwd = root, step.cwd
        # Paths are text here, since pathlib would cost more than the rest of a small file's run.
        self._top = f"{(step.workspace or str(root)).rstrip('/')}/"
        self._names = {"": ""}

    def file(self, file: str) -> str:
        if file not in self._names:
            absolute = file.startswith("/")
            name = os.path.normpath(file).removeprefix(self._top) if absolute else self._find(file)
            self._names[file] = name
        return self._names[file]

    def test(self, test: str) -> str:
        path, separator, names = test.partition("::")
        return self.file(path) + separator + names

    def case(self, case: Case) -> Case:
        return replace(case, file=self.file(case.file), test=self.test(case.test))

    def apply(self, report: ProbeReport) -> None:
        report.cases = list(map(self.case, report.cases))
        report.unrun = list(map(self.test, report.unrun))
        report.cannot_run = list(map(self.test, report.cannot_run))

    def _find(self, file: str) -> str:
        cwd, root = Path(self._cwd), self._root
        above = (folder for folder in (cwd, *cwd.parents) if folder.is_relative_to(root))
        return next((shown(f / file, root) for f in above if os.path.isfile(f / file)), file)


def case_in(ended: CaseEnded, mask: Mask) -> tuple[Case, list[str]]:
    """The case, and the texts of its failure."""
    message, seconds = _message(ended.exceptions, mask), round(ended.seconds, 4)
    place = (mask.id(ended.file), ended.line, mask.id(ended.test))
    case = Case(mask.id(ended.id), ended.status, seconds, message, *place, ended.flaky)
    if ended.statements or ended.off_device:
        statements = mask.text(ended.statements)[-LONGEST_MESSAGE:]
        case = replace(case, statements=statements, off_device=ended.off_device)
    return case, failure_texts(ended.exceptions, mask) if case.failing else []


def _note(report: ProbeReport, record: tuple[Any, ...], mask: Mask) -> None:
    match record:
        case ("began",):
            report.began = True
            # A script has handed its tests to pytest, whose conftests may choose the device.
            report.frameworks = [one for one in report.frameworks if one.view == USED]
        case ("session", _):
            report.sessions += 1
        case ("test", id):
            report.running[mask.id(id)] = None
        case ("dropped", id):
            report.running.pop(mask.id(id), None)
        case ("case", *fields):
            case, failure = case_in(CaseEnded(*fields), mask)
            report.cases.append(case)
            report.running.pop(case.id, None)
            if case.failing:
                report.failures.append(failure)
        case ("stopped-early",):
            report.stopped_early = True
        case ("warning", text):
            report.warnings.append(mask.text(text))
        case ("end", status):
            report.finished_sessions += 1
            report.statuses.append(status)
        case ("returned", status):
            report.statuses.append(status)
        case ("uncaught", exceptions):
            report.failures.append(failure_texts(exceptions, mask))
            report.uncaught = _message(exceptions, mask)
        case ("unrun", tests):
            report.unrun += map(mask.id, tests)
        case ("cannot-run", tests):
            report.cannot_run += map(mask.id, tests)
        case ("subtest-skipped",):
            report.skipped_subtests += 1
        case ("teardown-failed",):
            report.teardown_failed = True
        case ("needs-free-memory",):
            report.needs_free_memory = True
        case ("framework", *fields):
            report.frameworks.append(FrameworkView(*fields))
        case ("ties", present, lacking):
            report.ties.append(Ties(tuple(map(mask.id, present)), tuple(map(mask.id, lacking))))
        case ("session-failed", reason):
            report.session_failure = reason
        case ("idle-main",):
            report.idle_main_block = True
        case ("exit-wait", seconds):
            report.exit_wait = seconds
        case ("other-parts",):
            report.tests_in_other_parts = True
        case ("lock", path):
            report.lock = mask.text(path)
        case ("coverage", settings):
            report.fields["coverage"] = PartCoverage(**settings)
        case ("junit",):
            report.junit = True
        case ("module-skipped", reason):
            report.module_skipped = mask.text(reason)
        case ("field", name, value):
            report.fields[name] = value
        case ("verdict", status, cause, reason):
            report.verdict = Verdict(Status(status), Cause(cause), mask.text(reason))


def _message(exceptions: Exceptions, mask: Mask) -> str:
    """The exception that says most, and then the others of its chain."""
    texts = (f"{kinds[0]}: {text}" if kinds else text for kinds, text in exceptions)
    text = mask.text("\nin a chain with ".join(texts))
    return text if len(text) <= LONGEST_MESSAGE else f"{text[: LONGEST_MESSAGE - 1]}…"


def failure_texts(exceptions: Exceptions, mask: Mask) -> list[str]:
    texts = []
    for kinds, message in exceptions:
        text = mask.text(message)[:LONGEST_MESSAGE]
        texts += [f"{kind}: {text}" for kind in kinds] or [text]
    return texts
