"""What a spread lane says about sharing when it has ended."""

from collections.abc import Iterator, Sequence

from ci_toolkit.kinds.lanes.spread.room import Room
from ci_toolkit.kinds.lanes.spread.settings import Spread
from ci_toolkit.kinds.lanes.spread.throttle import Throttle
from ci_toolkit.kinds.lanes.spread.tracker import TestTracker
from ci_toolkit.model.result import Result
from ci_toolkit.model.test_ids import without_copy
from ci_toolkit.rules.verdict import some_of

#: A shorter run than this gains too little from more workers to speak of.
_LEAST_SECONDS = 10


def lines(
    spread: Spread, room: Room, throttle: Throttle, tests: TestTracker, results: Sequence[Result]
) -> Iterator[str]:
    placement = spread.placement
    if not placement.shares:
        seconds = [case.duration_s for result in results for case in result.cases]
        is_long = sum(seconds) > max(
            _LEAST_SECONDS * placement.workers, 4 * max(seconds, default=0)
        )
        if is_long and spread.could_gain(room.most_held):
            yield "add -n auto to let several workers share each device, which should be faster"
        return
    line = f"{tests.workers} workers shared the {placement.backend} device(s)"
    if throttle.fewest < placement.sharers:
        line += f", at times only {throttle.fewest} on each, since tests kept running short"
    peaks = room.peaks_read().items()
    fullest = [f"{used / 1024:.1f} of {total / 1024:.1f} GB on {id}" for id, (used, total) in peaks]
    yield line + (f"; the peak was {', '.join(fullest)}" if fullest else "")
    if alone := list(map(without_copy, tests.shortages)):
        yield f"{len(alone)} test(s) had to run again alone: {some_of(alone)}"
