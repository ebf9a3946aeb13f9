"""Says what earlier runs know about each failure. It explains, and changes no verdict. Pure."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from ci_toolkit.history import by_test
from ci_toolkit.history.outcomes import (
    FAILED,
    FLAKY,
    PASSED,
    REUSED,
    RunOfTests,
    name_of,
    summaries,
)
from ci_toolkit.history.single_tests import TestKey
from ci_toolkit.model.result import Case, Known, Result, Run
from ci_toolkit.rules.signature import signature_of

_MOST_PRESSING_FIRST: tuple[Known, ...] = ("new", "unknown", "base", "flaky")
#: So many runs before the merge base are looked at.
_MOST_RUNS = 50
_RAN = (PASSED, FAILED, FLAKY, REUSED)


class Base(NamedTuple):
    #: The merge base, and then the commits before it, nearest first.
    commits: Sequence[str]
    #: Whether a file is certain not to exist at the merge base.
    lacks: Callable[[str], bool]


def explained(run: Run, earlier: Sequence[RunOfTests], base: Base) -> Run:
    """`earlier` is newest first. What a part has already found out is kept."""
    own = list(summaries(run))
    others = [one for one in earlier if one.run_id not in {part.run_id for part in own}]
    flaky, distance = by_test.flaky([*own, *others]), {c: n for n, c in enumerate(base.commits)}
    at_base = (one for one in others if one.clean and not one.pull_request)
    nearest = sorted((r for r in at_base if r.commit in distance), key=lambda r: distance[r.commit])
    outcomes = cache(lambda number: nearest[number].outcomes())

    def known(result: Result, name: str, signature: str) -> Known:
        if TestKey(result.suite, name) in flaky:
            return "flaky"
        key = (result.suite, result.measured_on)
        numbers = [n for n, one in enumerate(nearest) if (one.suite, one.backend) == key]
        for number in numbers[:_MOST_RUNS]:
            failures = [f for f in nearest[number].failures if f.test in (name, result.id)]
            if any(
                (f.test, f.signature, f.is_excused) == (name, signature, False) for f in failures
            ):
                return "base"
            letter, of_job = (outcomes(number).get(one, "").lower() for one in (name, result.id))
            # Its whole file ran without it, unless that failed outside its tests.
            is_absent = not (letter or failures) and of_job in _RAN
            if letter in _RAN or is_absent:
                return "new"
        file = name.partition("::")[0]
        return "new" if numbers and file.endswith(".py") and base.lacks(file) else "unknown"

    def of_case(case: Case, result: Result) -> Case:
        if not case.failing or case.known not in (None, "unknown"):
            return case
        signature = signature_of(case.message)
        found = known(result, name_of(case, result), signature)
        return replace(case, signature=signature, known=found)

    def of_result(result: Result) -> Result:
        if result.status.succeeded or not (result.status.at_fault or result.counts.failed):
            return result
        cases = tuple(of_case(case, result) for case in result.cases)
        values = [case.known for case in cases if case.red]
        if result.status.at_fault and not values and result.known in (None, "unknown"):
            values = [known(result, result.id, signature_of(result.reason))]
        worst = next((one for one in _MOST_PRESSING_FIRST if one in values), result.known)
        return replace(result, cases=cases, known=worst)

    return replace(run, results=tuple(map(of_result, run.results)))
