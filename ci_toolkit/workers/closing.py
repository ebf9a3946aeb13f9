"""What a spread lane says about sharing when it has ended."""

from collections.abc import Iterator, Sequence

from ci_toolkit.inside.frameworks import DEVICE_COUNT, FREE_MEMORY
from ci_toolkit.model.result import Result
from ci_toolkit.model.test_ids import without_copy
from ci_toolkit.rules.verdict import some_of
from ci_toolkit.workers.memory import DeviceMemory
from ci_toolkit.workers.settings import Spread
from ci_toolkit.workers.tracker import TestTracker

#: A shorter run than this gains too little from more workers to speak of.
_LEAST_SECONDS = 10


def lines(
    spread: Spread, memory: DeviceMemory, tests: TestTracker, workers: int, files: Sequence[Result]
) -> Iterator[str]:
    placement, throttle = spread.placement, memory.throttle
    yield from _about_askers(tests, sum(len(result.cases) for result in files))
    if not placement.shares:
        seconds = [case.duration_s for result in files for case in result.cases]
        is_long = sum(seconds) > max(
            _LEAST_SECONDS * placement.workers, 4 * max(seconds, default=0)
        )
        if is_long and spread.could_gain(memory.most_held):
            yield "add -n auto to let several workers share each device, which should be faster"
        return
    line = f"{workers} workers shared the {placement.backend} device(s)"
    if throttle.fewest < placement.sharers:
        line += f", at times only {throttle.fewest} on each, since tests kept running short"
    peaks = memory.peaks_read().items()
    fullest = [f"{used / 1024:.1f} of {total / 1024:.1f} GB on {id}" for id, (used, total) in peaks]
    yield line + (f"; the peak was {', '.join(fullest)}" if fullest else "")
    if alone := list(map(without_copy, tests.shortages)):
        yield f"{len(alone)} test(s) had to run again alone: {some_of(alone)}"


def _about_askers(tests: TestTracker, total: int) -> Iterator[str]:
    def asking(question: str) -> list[str]:
        return [without_copy(test) for test, asked in tests.askers.items() if asked == question]

    if counting := asking(DEVICE_COUNT):
        line = f"{len(counting)} test(s) ask for the number of devices, so they had all of them"
        advice = ". To run them side by side on fewer, set --devices-per-worker"
        yield line + (advice if 2 * len(counting) > total else f": {some_of(counting)}")
    if sizing := asking(FREE_MEMORY):
        yield f"{len(sizing)} test(s) ask for the free memory, so they ran alone: {some_of(sizing)}"
