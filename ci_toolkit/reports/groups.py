"""A run's failures in groups that fail alike, so that every report says each thing once. Pure."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from ci_toolkit.model.grouping import grouped
from ci_toolkit.model.result import MOST_PRESSING_FIRST, Case, Cause, Known, Result, Run, Status
from ci_toolkit.model.test_ids import file_of, function_of
from ci_toolkit.rules.rerun_command import rerun_command_of
from ci_toolkit.rules.signature import shape_of
from ci_toolkit.rules.verdict import some_of

_KNOWN = {
    "new": "new: the base did not fail like this",
    "unknown": "no earlier run says whether this is new",
    "base": "not new: the base fails in the same way",
    "flaky": "flaky: this failure has come and gone with the same code",
}
#: More tests than this are rerun as their functions, and more functions as their files.
_MOST_NAMED = 12
_MOST_PLACES = 4
#: pytest has written such a message, which then has only values.
_BARE_ASSERTION = ("AssertionError: assert ", "assert ")


class Failure(NamedTuple):
    result: Result
    #: None for a job that failed outside its tests.
    case: Case | None

    @property
    def id(self) -> str:
        return (self.case.test or self.case.id) if self.case else self.result.id

    @property
    def message(self) -> str:
        return (self.case.message if self.case else self.result.reason).strip()

    @property
    def lines(self) -> tuple[str, str]:
        """The line that explains it, and the rest. numpy starts its messages on the second line."""
        line, _, rest = self.message.partition("\n")
        if re.fullmatch(r"[\w.]+: *", line):
            second, _, rest = rest.strip().partition("\n")
            line = f"{line.strip()} {second}".strip()
        return line, rest

    @property
    def known(self) -> Known:
        return (self.case or self.result).known or "unknown"

    @property
    def statement(self) -> str:
        """The assertion's source, where its message would not tell it from others."""
        is_bare = self.message.startswith(_BARE_ASSERTION) or self.message == "AssertionError:"
        return self.case.statements.rpartition("\n")[2] if self.case and is_bare else ""


class Group:
    def __init__(self, run: Run, failures: Iterable[Failure], kinds: int = 1) -> None:
        """`kinds` is above 1 for the rest that a report has no room for."""
        self._run, self.kinds = run, kinds
        self.failures = sorted(failures, key=lambda one: MOST_PRESSING_FIRST.index(one.known))
        self.first = self.failures[0]
        self.results = list({one.result.id: one.result for one in self.failures}.values())

    @property
    def status(self) -> str:
        return self.first.case.status if self.first.case else self.first.result.status

    @cached_property
    def ids(self) -> list[str]:
        is_mixed = len({one.known for one in self.failures}) > 1
        return list(dict.fromkeys(f.id + f" ({f.known})" * is_mixed for f in self.failures))

    @property
    def explanation(self) -> str:
        line, statement = self.first.lines[0], self.first.statement
        at = f", at `{shortened(statement, 120)}`" if statement else ""
        return shortened(line or "no message", 300) + at

    @property
    def details(self) -> str:
        """What the explanation lacks of the first failure's message."""
        line, rest = self.first.lines
        return rest.strip("\n") if self.explanation.startswith(line) else self.first.message

    @property
    def heading(self) -> str:
        if self.kinds > 1:
            return f"{len(self.ids)} more failed, in {self.kinds} other ways"
        return f"{len(self.ids)} {self.status}: {self.explanation}"

    @property
    def known(self) -> str:
        counts = Counter(one.known for one in self.failures)
        texts = (_KNOWN[one] + f" ({n})" * (len(counts) > 1) for one, n in counts.items())
        hosts = {one.host or self._run.host: None for one in self.results}
        devices = {(f.case.device if f.case else f.result.failed_on): None for f in self.failures}
        where = [f"the host {host}" for host in hosts if host] + sorted(filter(None, devices))
        return "; ".join([*texts, *([f"on {some_of(where, _MOST_PLACES)}"] if where else [])])

    @property
    def rerun(self) -> str:
        command = rerun_command_of(self.first.result)
        if not (command and command.folder and all(map(_can_be_named, self.failures))):
            return self.first.result.rerun
        tests = [one.id if one.case else one.result.file for one in self.failures]
        for wider in (function_of, file_of):
            tests = list(map(wider, tests)) if len(set(tests)) > _MOST_NAMED else tests
        return command.line(dict.fromkeys(tests))


def groups_of(run: Run, most: int = 0) -> list[Group]:
    """The most pressing and the largest come first. Beyond `most`, the rest form one group."""
    failures = (
        Failure(result, case)
        for result in run.results
        if result.status.at_fault
        for case in [case for case in result.cases if case.red] or (None,)
    )
    joins = {r.id: _shares_a_command(r) for r in run.results if r.status.at_fault}

    def key(one: Failure) -> tuple[str, ...]:
        is_told = one.case or one.result.cause is Cause.EXCEPTION or not one.result.log
        # An exit status says nothing about its cause, which is in the job's own log.
        is_apart = one.result.rerun and not (joins[one.result.id] and _can_be_named(one))
        own = one.result.id if is_apart or not is_told else ""
        return one.result.suite, own, shape_of(one.lines[0]), one.statement

    groups = [Group(run, alike) for alike in grouped(failures, key).values()]
    groups.sort(key=lambda g: (MOST_PRESSING_FIRST.index(g.first.known), -len(g.failures)))
    groups.sort(key=lambda group: _can_be_named(group.first))  # A session's own failure is first.
    if not 0 < most < len(groups):
        return groups
    rest = groups[most - 1 :]
    return [*groups[: most - 1], Group(run, (f for g in rest for f in g.failures), len(rest))]


def may_gain_from_triage(run: Run, groups: Sequence[Group]) -> bool:
    """It has nothing to add where the cause is known, or is the host's."""
    return bool(run.commit) and any(
        one.known in ("new", "unknown")
        and one.result.status in (Status.FAILED, Status.TIMEOUT)
        and (one.case or one.result.file or one.result.example)
        for group in groups
        for one in group.failures
    )


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}… ({len(text) - most} more characters)"


def _shares_a_command(result: Result) -> bool:
    command = rerun_command_of(result)
    return bool(command and command.folder)


def _can_be_named(one: Failure) -> bool:
    """A suite's file may run tests that are defined in another."""
    if not one.case:
        return bool(one.result.file)
    return bool(one.case.test) and one.result.file in ("", file_of(one.case.test))
