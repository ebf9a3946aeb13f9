"""The lists of `history`, as rows of text."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ci_toolkit.reports.text import duration

Row = tuple[str, str, str]


class _List(NamedTuple):
    heading: str
    #: What each row is about, for --by.
    subject: str
    row: Callable[[Any], Row]


def _device(one: Any) -> Row:
    bad = f", set aside in {one.set_aside}" if one.set_aside else ""
    use = f"{one.device_hours:.2f} hours in {one.runs} run(s){bad}"
    return f"{one.failures} failure(s)", f"{one.host} {one.device}", use


def _counted(unit: str) -> Callable[[Any], Row]:
    return lambda one: (f"{one.times} {unit}", one.suite, one.test)


def _change(before: float, after: float) -> str:
    return f"{duration(before)} to {duration(after)}"


BY = ("test", "suite", "device")
_LISTS = {
    "slowest": _List("slowest", "suite", lambda j: (duration(j.recent_s), j.suite, j.job)),
    "slowest_tests": _List(
        "slowest tests", "test", lambda t: (duration(t.recent_s), t.suite, t.test)
    ),
    "flakiest": _List(
        "flakiest", "suite", lambda j: (f"{j.flakes} of {j.runs} runs", j.suite, j.job)
    ),
    "flaky_tests": _List("flaky tests", "test", _counted("time(s)")),
    "failing_tests": _List("failing tests", "test", _counted("time(s)")),
    "always_skipped": _List("skipped on every runner", "test", _counted("time(s)")),
    "passing_in_quarantine": _List("passing in quarantine", "test", _counted("in a row")),
    "slowing": _List(
        "slowing", "suite", lambda j: (_change(j.earlier_s, j.recent_s), j.suite, j.job)
    ),
    "devices": _List("failures by device", "device", _device),
    "suites": _List(
        "device-hours",
        "suite",
        lambda c: (f"{c.device_hours:.2f}", c.suite, f"in {c.runs} run(s) since {c.since}"),
    ),
    "largest": _List(
        "largest",
        "suite",
        lambda f: (f"{f.peak_mb:.0f} MB", f.suite, f"{f.job} on {f.model}"),
    ),
    "packing": _List(
        "packing on one device, if sharers do not slow each other",
        "suite",
        lambda s: (_change(s.alone_s, s.packed_s), s.suite, f"{s.files} file(s) on {s.model}"),
    ),
}


def tables_of(lists: Mapping[str, Sequence[Any]], by: str | None) -> dict[str, list[Row]]:
    """Cores are no devices, so a suite that has held none has no hours."""
    lists = {**lists, "suites": [cost for cost in lists["suites"] if cost.device_hours]}
    return {
        one.heading: list(map(one.row, lists[key]))
        for key, one in _LISTS.items()
        if by in (None, one.subject) and lists[key]
    }
