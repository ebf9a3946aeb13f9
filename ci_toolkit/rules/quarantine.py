"""Applies the quarantine: its tests still run and are shown, but their failures are not red."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from ci_toolkit.inside.probing.id_patterns import matcher
from ci_toolkit.model.config import Quarantine
from ci_toolkit.model.result import Case, Status, Verdict


def in_force(entries: Sequence[Quarantine]) -> tuple[str, ...]:
    """The patterns of the entries that have not expired."""
    return tuple(entry.test for entry in entries if not entry.has_expired())


def marked(cases: Iterable[Case], patterns: tuple[str, ...]) -> list[Case]:
    if not patterns:
        return list(cases)
    matches = matcher(patterns)
    return [replace(case, quarantined=True) if matches(case.test) else case for case in cases]


def for_file(verdict: Verdict, file: str, patterns: tuple[str, ...]) -> Verdict:
    """An entry for a whole file also covers its crash or timeout, but no fault of the host."""
    if verdict.status is Status.ERROR or not patterns or not matcher(patterns)(file):
        return verdict
    return Verdict(Status.QUARANTINED, verdict.cause, verdict.reason)
