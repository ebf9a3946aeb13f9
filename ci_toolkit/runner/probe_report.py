"""Reads what a step left to be judged by: the probe's file, or a JUnit file."""

import ast
import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ci_toolkit.model.errors import InputError
from ci_toolkit.model.job import Step
from ci_toolkit.model.result import LONGEST_MESSAGE, Case, Cause, Status, Verdict
from ci_toolkit.repo.paths import shown
from ci_toolkit.runner.mask import Mask


class ProbeReport(Struct):
    began: bool = False
    sessions: int = 0
    finished_sessions: int = 0
    #: pytest's own exit statuses, whatever the file did with them.
    statuses: list[int] = []
    cases: list[Case] = []
    #: For each failure, "Kind: message" for its exception's class and each base.
    failures: list[list[str]] = []
    #: The test that had begun and not ended.
    running: str = ""
    uncaught: str = ""
    module_skipped: str | None = None
    #: From one of our own processes, which knows better than the exit status.
    verdict: Verdict | None = None
    #: Fields of the Result that a helper has filled in.
    fields: dict[str, Any] = {}


def read_probe(path: Path, mask: Mask) -> ProbeReport:
    report = ProbeReport()
    try:
        with path.open("rb") as lines:
            for line in lines:
                _note(report, ast.literal_eval(line.decode()), mask)
    except (OSError, SyntaxError, ValueError):
        pass  # No file, or a line cut short by a kill. An unfinished session then tells.
    return report


def add_junit(report: ProbeReport, path: Path, mask: Mask) -> None:
    """A report that is missing or cut short leaves the session unfinished."""
    from ci_toolkit.parsers import parse
    from ci_toolkit.parsers.junit import node_id

    report.sessions += 1
    with suppress(InputError):
        for case in parse(path).cases:
            # pytest counts this line from 0.
            line = case.line + 1 if case.file else 0
            clean = replace(case, id=mask.text(case.id), message=mask.text(case.message), line=line)
            report.cases.append(replace(clean, test=node_id(clean)))
        report.finished_sessions += 1


def name_from_root(report: ProbeReport, step: Step, root: Path) -> None:
    """Test runners name files absolutely, or from a rootdir at or above their folder."""
    above = [f for f in (Path(step.cwd), *Path(step.cwd).parents) if f.is_relative_to(root)]

    @cache
    def located(file: str) -> str:
        if file.startswith("/"):
            return shown(Path(os.path.normpath(file)), Path(step.workspace or root))
        return next((shown(f / file, root) for f in above if os.path.isfile(f / file)), file)

    def renamed(case: Case) -> Case:
        path, separator, names = case.test.partition("::")
        return replace(case, file=located(case.file), test=located(path) + separator + names)

    report.cases = [renamed(case) for case in report.cases]


def _note(report: ProbeReport, record: tuple[Any, ...], mask: Mask) -> None:
    match record:
        case ("began",):
            report.began = True
        case ("session", _):
            report.sessions += 1
        case ("test", id):
            report.running = mask.text(id)
        case ("case", id, test, status, seconds, kinds, message, file, line):
            texts = _failure_texts(kinds, message, mask)
            place = (mask.text(file), line, mask.text(test))
            case = Case(mask.text(id), status, round(seconds, 4), texts[0], *place)
            report.cases.append(case)
            report.running = ""
            if case.red:
                report.failures.append(texts)
        case ("end", status):
            report.finished_sessions += 1
            report.statuses.append(status)
        case ("returned", status):
            report.statuses.append(status)
        case ("uncaught", kinds, message):
            report.failures.append(_failure_texts(kinds, message, mask))
            report.uncaught = report.failures[-1][0]
        case ("module-skipped", reason):
            report.module_skipped = mask.text(reason)
        case ("field", name, value):
            report.fields[name] = value
        case ("verdict", status, cause, reason):
            report.verdict = Verdict(Status(status), Cause(cause), mask.text(reason))


def _failure_texts(kinds: list[str], message: str, mask: Mask) -> list[str]:
    text = mask.text(message)[:LONGEST_MESSAGE]
    return [f"{kind}: {text}" for kind in kinds] or [text]
