"""Puts together the files that were split between parts, and finds lost tests. Pure."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from ci_toolkit.model.result import Cause, Counts, Result, Run, Status
from ci_toolkit.model.test_ids import file_of
from ci_toolkit.rules.verdict import some_of, verdict_of


def joined(pieces: Sequence[Result], is_whole: bool) -> Result | None:
    """One result for the pieces of a file. None if they are not pieces, or share a test."""
    times = Counter(test for piece in pieces for test in set(_tests_of(piece)) if "::" in test)
    if not all(piece.by_test for piece in pieces) or max(times.values(), default=1) > 1:
        return None
    # An error or a skip of the whole file is met by every part.
    cases = list(
        {
            (c.test, n if "::" in c.test else 0): c
            for n, c in enumerate(c for p in pieces for c in p.cases)
        }.values()
    )
    worst = min(pieces, key=lambda p: (p.status.green, not p.status.at_fault, not p.cases))
    is_told_by_cases = cases and (worst.status.green or worst.cause is Cause.TESTS_FAILED)
    return replace(
        worst,
        **(verdict_of(cases) if is_told_by_cases else worst.verdict)._asdict(),
        cases=tuple(cases),
        counts=Counts.of(cases),
        duration_s=round(sum(piece.duration_s for piece in pieces), 3),
        steps=tuple(step for piece in pieces for step in piece.steps),
        unrun=tuple(test for piece in pieces for test in piece.unrun),
        notes=tuple(dict.fromkeys(note for piece in pieces for note in piece.notes)),
        artifacts=tuple(path for piece in pieces for path in piece.artifacts),
        narrowed=not is_whole or any(piece.status is Status.REUSED for piece in pieces),
    )


def lost_tests(parts: Iterable[Run]) -> Iterator[str]:
    """The problem, if a part has collected a test that no part has run."""
    collected: dict[str, None] = {}
    accounted_for: set[str] = set()
    for run in parts:
        collected |= dict.fromkeys((run.pytest and run.pytest.collected) or ())
        for result in run.results:
            reused = result.status is Status.REUSED
            accounted_for.update([result.id] if reused else _tests_of(result))
    if lost := [test for test in collected if accounted_for.isdisjoint((test, file_of(test)))]:
        yield f"{len(lost)} collected test(s) ran in no part: {some_of(lost)}"


def _tests_of(result: Result) -> list[str]:
    return [*(case.test for case in result.cases if "::" in case.test), *result.unrun]
