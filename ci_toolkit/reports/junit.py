"""Writes junit.xml: a testsuite for each job, so that no red job can look green there."""

import html
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from ci_toolkit.model.result import Case, Counts, Result, Run
from ci_toolkit.repo.reading import tail
from ci_toolkit.repo.writing import replacing
from ci_toolkit.reports.text import printable

_ELEMENTS = {"failed": "failure", "error": "error", "skipped": "skipped"}
_TAIL_LINES = 50


def write_junit(run: Run, out: Path) -> None:
    suites = [(result, result.reported_cases()) for result in run.results]
    totals = _totals(Counts.of(case for _, cases in suites for case in cases))
    with replacing(out / "junit.xml") as stream:
        head = f'<testsuites name="{_text(run.name)}" {totals} time="{run.duration_s}">'
        stream.write(f'<?xml version="1.0" encoding="UTF-8"?>\n{head}\n'.encode())
        for result, cases in suites:
            stream.write("\n".join(_suite(run, result, cases, out)).encode())
        stream.write(b"</testsuites>\n")


def _suite(run: Run, result: Result, cases: list[Case], out: Path) -> Iterator[str]:
    name = _text(result.id)
    file = f' file="{_text(result.file)}"' if result.file else ""
    yield (
        f'<testsuite name="{name}"{file} {_totals(Counts.of(cases))} time="{result.duration_s}" '
        f'timestamp="{_text(run.started[:19])}" hostname="{_text(result.host or run.host)}">'
    )
    yield _properties(result.suite, result.backend, result.status, result.run_id or run.run_id)
    for case in cases:
        head = f'testcase classname="{name}" name="{_text(case.id)}"{file} time="{case.duration_s}"'
        if element := _ELEMENTS.get(case.status):
            message = _text(case.message)
            first_line = message.partition("\n")[0]
            yield f'<{head}><{element} message="{first_line}">{message}</{element}></testcase>'
        else:
            yield f"<{head}/>"
    if result.log and result.status.at_fault:
        yield f"<system-out>{_text(tail(out / result.log, _TAIL_LINES))}</system-out>"
    yield "</testsuite>\n"


@lru_cache(maxsize=1024)
def _properties(*values: str) -> str:
    """What makes a suite a sample for update-est-times."""
    facts = zip(("suite", "backend", "status", "run"), map(_text, values), strict=True)
    listed = (f'<property name="ci_toolkit.{key}" value="{value}"/>' for key, value in facts)
    return f"<properties>{''.join(listed)}</properties>"


def _totals(counts: Counts) -> str:
    tests = counts.passed + counts.failed + counts.error + counts.skipped
    red = f'failures="{counts.failed}" errors="{counts.error}"'
    return f'tests="{tests}" {red} skipped="{counts.skipped}"'


def _text(text: str) -> str:
    return html.escape(printable(text))
