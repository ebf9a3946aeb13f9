"""Writes junit.xml: a testsuite for each job, so that no red job can look green there."""

from collections.abc import Iterator
from pathlib import Path

from ci_toolkit.model.result import Case, Counts, Result, Run
from ci_toolkit.repo.files import replacing, tail
from ci_toolkit.reports.text import printable

_ELEMENTS = {"failed": "failure", "error": "error", "skipped": "skipped"}
_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;"})
_TAIL_LINES = 50


def write_junit(run: Run, out: Path) -> None:
    suites = [(result, result.reported_cases()) for result in run.results]
    counts = Counts.of(case for _, cases in suites for case in cases)
    with replacing(out / "junit.xml") as stream:
        head = _attributes(name=run.name, **_totals(counts), time=run.duration_s)
        stream.write(f'<?xml version="1.0" encoding="UTF-8"?>\n<testsuites{head}>\n'.encode())
        for result, cases in suites:
            stream.writelines(f"{line}\n".encode() for line in _suite(run, result, cases, out))
        stream.write(b"</testsuites>\n")


def _suite(run: Run, result: Result, cases: list[Case], out: Path) -> Iterator[str]:
    head = _attributes(
        name=result.id,
        file=result.file,
        **_totals(Counts.of(cases)),
        time=result.duration_s,
        timestamp=run.started[:19],
        hostname=run.host,
    )
    yield f"<testsuite{head}>"
    facts = {
        "suite": result.suite,
        "backend": result.backend,
        "status": result.status,
        "run": run.run_id,
    }
    listed = (
        f"<property{_attributes(name=f'ci_toolkit.{k}', value=v)}/>" for k, v in facts.items()
    )
    yield f"<properties>{''.join(listed)}</properties>"
    for case in cases:
        head = _attributes(
            classname=result.id, name=case.id, file=result.file, time=case.duration_s
        )
        if element := _ELEMENTS.get(case.status):
            message = _attributes(message=case.message.partition("\n")[0])
            detail = f"<{element}{message}>{_text(case.message)}</{element}>"
            yield f"<testcase{head}>{detail}</testcase>"
        else:
            yield f"<testcase{head}/>"
    if result.log and result.status.at_fault:
        yield f"<system-out>{_text(tail(out / result.log, _TAIL_LINES))}</system-out>"
    yield "</testsuite>"


def _totals(counts: Counts) -> dict[str, int]:
    tests = counts.passed + counts.failed + counts.error + counts.skipped
    return {
        "tests": tests,
        "failures": counts.failed,
        "errors": counts.error,
        "skipped": counts.skipped,
    }


def _attributes(**values: object) -> str:
    return "".join(
        f' {name}="{_text(str(value))}"' for name, value in values.items() if value != ""
    )


def _text(text: str) -> str:
    return printable(text).translate(_ESCAPES)
