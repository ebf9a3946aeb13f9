"""Selects registrations by their `labels`. Pure."""

from collections.abc import Sequence
from typing import NamedTuple

from ci_toolkit.model.errors import Finding, FindingsError, InputError, nearest
from ci_toolkit.model.registration import Registration

#: A JSON list of the pull request's labels, which the generated workflow sets.
PR_LABELS_VARIABLE = "CI_TOOLKIT_PR_LABELS"
ALL = "all"


class Labels(NamedTuple):
    names: frozenset[str]
    #: A person typed them, so one that no file has is a mistake. A pull request may have others.
    typed: bool

    def check(self, everything: Sequence[Registration]) -> list[str]:
        """Returns warnings."""
        known = {label for r in everything for label in _written(r) or ()}
        unknown = [
            f"no file has the label {name!r}. {nearest(name, known)}"
            for name in sorted(self.names - known - {ALL})
        ]
        if unknown and self.typed:
            raise InputError(unknown[0])
        return unknown

    def select(self, registrations: Sequence[Registration]) -> list[Registration]:
        """A file is kept if it has no label, or one that was asked for."""
        if computed := [r for r in registrations if _written(r) is None]:
            raise FindingsError(list(map(_finding, computed)))
        if ALL in self.names:
            return list(registrations)
        return [
            r for r in registrations if not (own := _written(r)) or self.names.intersection(own)
        ]

    def why_none(self, suite: str, registrations: Sequence[Registration]) -> str:
        needed = sorted({label for r in registrations for label in _written(r) or ()})
        return f"{suite} is skipped: each of its files needs one of the labels {', '.join(needed)}"


def _written(registration: Registration) -> Sequence[str] | None:
    """None where the value is no literal list of strings."""
    value = registration.extra.get("labels") or ()
    readable = isinstance(value, list | tuple | set) and all(type(item) is str for item in value)
    return list(value) if readable else None


def _finding(registration: Registration) -> Finding:
    problem = (
        f"labels must be a list of strings written in place, not `{registration.extra['labels']}`."
    )
    fix = 'Files are scanned without running them. Write labels=["megatron"].'
    return Finding(registration.file, registration.line, problem, fix)
