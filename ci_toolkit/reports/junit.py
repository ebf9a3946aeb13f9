"""Writes junit.xml: a testsuite for each job, so that no red job can look green there."""

from functools import lru_cache
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

from msgspec.structs import replace

from ci_toolkit.model.result import Case, Counts, Result, Run, Status
from ci_toolkit.repo.reading import tail
from ci_toolkit.repo.writing import write_whole
from ci_toolkit.reports.text import printable

_ELEMENTS = {"failed": "failure", "error": "error", "skipped": "skipped"}
_TAIL_LINES = 50


def write_junit(run: Run, out: Path, path: Path | None = None) -> None:
    results = [*run.results, *_own_failure(run)]
    suites = [(result, list(map(_excused, result.reported_cases()))) for result in results]
    totals = _totals(Counts.of(case for _, cases in suites for case in cases))
    root = Element("testsuites", {"name": printable(run.name), **totals}, time=str(run.duration_s))
    root.extend([_suite(run, result, cases, out) for result, cases in suites])
    # Properties are most of the elements and hardly differ, so each set is serialised only once.
    head, *pieces = tostring(root, "unicode", xml_declaration=True).split("<properties />")
    properties = (
        _properties(r.suite, r.measured_on, r.timing_status, r.run_id or run.run_id)
        for r in results
    )
    text = head + "".join(map(str.__add__, properties, pieces))
    write_whole(path or out / "junit.xml", text.encode())


def _own_failure(run: Run) -> list[Result]:
    """A run can be red although each of its jobs is green, as when no accelerator ran them."""
    is_hidden = run.finished and not run.passed and all(r.status.green for r in run.results)
    reason = run.reason or "; ".join(run.problems)
    return [Result(id=run.name, status=Status.ERROR, reason=reason)] if is_hidden else []


def _excused(case: Case) -> Case:
    """JUnit has no quarantine, and its readers would turn a failure red."""
    if case.failing and case.quarantined:
        return replace(case, status="skipped", message=f"quarantined: {case.message}")
    return case


def _suite(run: Run, result: Result, cases: list[Case], out: Path) -> Element:
    name, file = printable(result.id), {"file": printable(result.file)} if result.file else {}
    suite = Element(
        "testsuite",
        {"name": name, **file, **_totals(Counts.of(cases))},
        time=str(result.duration_s),
        timestamp=printable(run.started[:19]),
        hostname=printable(result.host or run.host),
    )
    SubElement(suite, "properties")
    for case in cases:
        # A spread lane's file replaces pytest's own, so its tests are named as there.
        group, separator, own = printable(case.id).partition("::")
        group, own = (group, own) if result.by_test and separator else (name, printable(case.id))
        names = {"classname": group, "name": own, **file}
        element = SubElement(suite, "testcase", names, time=str(case.duration_s))
        element.tail = "\n"
        if tag := _ELEMENTS.get(case.status):
            message = printable(case.message)
            SubElement(element, tag, message=message.partition("\n")[0]).text = message
        if case.flaky:
            _add_flaky_failures(element, case, result)
    if result.log and result.status.at_fault:
        SubElement(suite, "system-out").text = printable(tail(out / result.log, _TAIL_LINES))
    return suite


def _add_flaky_failures(element: Element, case: Case, result: Result) -> None:
    """Maven Surefire's element for a failed try of a test that then passed."""
    tries = (earlier for step in result.steps for earlier in step.cases)
    messages = [
        earlier.message for earlier in tries if earlier.failing and earlier.test == case.test
    ]
    for message in map(printable, messages or ["it passed on a rerun"]):
        failure = SubElement(element, "flakyFailure", message=message.partition("\n")[0])
        SubElement(failure, "stackTrace").text = message


@lru_cache(maxsize=1024)
def _properties(*values: str) -> str:
    """What makes a suite a sample for update-est-times."""
    properties = Element("properties")
    for name, value in zip(("suite", "backend", "status", "run"), values, strict=True):
        SubElement(properties, "property", name=f"ci_toolkit.{name}", value=printable(value))
    return tostring(properties, "unicode")


def _totals(counts: Counts) -> dict[str, str]:
    return {
        "tests": str(counts.passed + counts.failed + counts.error + counts.skipped),
        "failures": str(counts.failed),
        "errors": str(counts.error),
        "skipped": str(counts.skipped),
    }
