"""After --repeat: how often each test has failed."""

from collections import Counter

from ci_toolkit.model.result import Run, Status
from ci_toolkit.reports.text import columns


def failure_rates(run: Run) -> list[str]:
    """A file that failed outside its tests, or that reports none, has a line of its own."""
    runs: Counter[str] = Counter()
    failures: Counter[str] = Counter()
    ended = [r for r in run.results if r.attempts and r.status is not Status.CANCELLED]
    for result in ended:
        ran = [case for case in result.cases if case.status != "skipped"]
        runs.update({case.test for case in ran})
        failures.update({case.test for case in ran if case.failing or case.flaky})
        if not result.cases or (result.status.at_fault and not any(c.failing for c in ran)):
            runs[result.file] = sum(other.file == result.file for other in ended)
            failures[result.file] += result.status.at_fault
    rows = [
        (f"{failures[test]} of {runs[test]} failed", f"{failures[test] / runs[test]:.0%}", test)
        for test in sorted(runs, key=lambda test: (failures[test] / runs[test], test))
    ]
    return columns(rows, ">><")
