"""Says what earlier runs know about each failure. It explains, and changes no verdict. Pure."""

from collections.abc import Callable, Sequence
from functools import cache, partial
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
from ci_toolkit.model.grouping import grouped
from ci_toolkit.model.result import MOST_PRESSING_FIRST, Case, Known, Result, Run
from ci_toolkit.rules.signature import is_same_signature, signature_of, signature_of_case

#: So many runs before the merge base are looked at.
_MOST_RUNS = 50
_RAN = (PASSED, FAILED, FLAKY, REUSED)


class Base(NamedTuple):
    #: The merge base, and then the commits before it, nearest first.
    commits: Sequence[str]
    #: Whether a test does not exist at the merge base. None if git cannot tell.
    lacks: Callable[[str], bool | None]


def explained(run: Run, earlier: Sequence[RunOfTests], base: Base) -> Run:
    """`earlier` is newest first. What a part has already found out is kept."""
    own = list(summaries(run))
    others = [one for one in earlier if one.run_id not in {part.run_id for part in own}]
    flakes, distance = by_test.flakes([*own, *others]), {c: n for n, c in enumerate(base.commits)}
    at_base = (one for one in others if one.clean and not one.pull_request)
    nearest = sorted((r for r in at_base if r.commit in distance), key=lambda r: distance[r.commit])
    outcomes = cache(lambda number: nearest[number].outcomes())
    failures_in = cache(lambda number: grouped(nearest[number].failures, lambda one: one.test))
    summary_of = {(one.suite, one.backend): one for one in own}

    @cache
    def comparable(key: tuple[str, str]) -> list[int]:
        alike, runs = (None, summary_of[key].conditions), enumerate(nearest)
        return [n for n, r in runs if (r.suite, r.backend) == key and r.conditions in alike]

    def known(result: Result, name: str, signature: str) -> Known:
        is_alike, key = partial(is_same_signature, signature), (result.suite, result.measured_on)
        if any(map(is_alike, flakes.get(TestKey(result.suite, name), ()))):
            return "flaky"
        numbers, was_absent = comparable(key)[:_MOST_RUNS], False
        for number in numbers:
            failures = failures_in(number)
            if any(is_alike(f.signature) and not f.is_excused for f in failures.get(name, ())):
                return "base"
            letter, of_job = (outcomes(number).get(one, "").lower() for one in (name, result.id))
            if letter in _RAN:
                return "new"
            # Its whole file ran without it, unless that failed outside its tests.
            if not (letter or name in failures or result.id in failures) and of_job in _RAN:
                was_absent |= nearest[number].markers == summary_of[key].markers
        lacks = base.lacks(name) if numbers else False
        return "new" if lacks or (lacks is None and was_absent) else "unknown"

    def of_case(case: Case, result: Result) -> Case:
        if not case.failing or case.known not in (None, "unknown"):
            return case
        signature = signature_of_case(case)
        found = known(result, name_of(case, result), signature)
        return replace(case, signature=signature, known=found)

    def of_result(result: Result) -> Result:
        if result.status.succeeded or not (result.status.at_fault or result.counts.failed):
            return result
        cases = tuple(of_case(case, result) for case in result.cases)
        values = [case.known for case in cases if case.red]
        if result.status.at_fault and not values and result.known in (None, "unknown"):
            values = [known(result, result.id, signature_of(result.reason))]
        worst = next((one for one in MOST_PRESSING_FIRST if one in values), result.known)
        return replace(result, cases=cases, known=worst)

    return replace(run, results=tuple(map(of_result, run.results)))
