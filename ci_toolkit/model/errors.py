"""Every error that a user can meet, with its exit status. A message says what to do next."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class ToolkitError(Exception):
    """Shown as its message, with no traceback."""

    exit_status = 1


class InputError(ToolkitError):
    """Wrong usage, config or input file."""

    exit_status = 2


class UnknownFormat(InputError):
    """A file that a later release has written."""

    def __init__(self, file: object, format: object) -> None:
        super().__init__(f"{file} has format {format}. Upgrade ci-toolkit to read it.")


class HostError(ToolkitError):
    """The environment failed: no device, no room on the disk, a service out of reach."""

    exit_status = 3


class Interrupted(BaseException):
    """A stop signal came while no job was running."""

    def __init__(self, number: int) -> None:
        self.number = number


class Finding(NamedTuple):
    """A fault at one place in a file."""

    file: str
    line: int
    problem: str
    fix: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.problem}\n       {self.fix}"


class FindingsError(InputError):
    """All the faults of one scan, reported together."""

    def __init__(self, findings: Sequence[Finding]) -> None:
        super().__init__("\nerror: ".join(map(str, findings)))
        self.findings = tuple(findings)


def named(kind: str, name: str, known: Mapping[str, T]) -> T:
    """The lane, pipeline or the like of that name."""
    if name in known:
        return known[name]
    raise InputError(f"there is no {kind} {name!r} in the config. {nearest(name, known)}")


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the known word closest to `word`."""
    import difflib

    matches = difflib.get_close_matches(word, sorted(known), n=1, cutoff=0)
    return f"Did you mean `{matches[0]}`?" if matches else "None is defined."
