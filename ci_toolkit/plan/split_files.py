"""Makes parts from single tests, so that a file that is longer than a part is cut. Pure."""

import math
import statistics
from collections.abc import Mapping, Sequence

from ci_toolkit.model.grouping import grouped
from ci_toolkit.model.test_ids import file_of, without_copy
from ci_toolkit.partition import Part, partition

#: The weights are scaled to this sum, since the partition counts whole milliseconds.
_TOTAL = 1e6


def tests_of_part(
    tests: Sequence[str], groups: Mapping[str, str], seconds: Mapping[str, float], part: Part
) -> list[str]:
    """`seconds` has the times of files and tests. The tests of one group stay in one part."""
    weights = _weights(tests, seconds)
    scale = _TOTAL / (sum(weights.values()) or 1)
    units = grouped(tests, lambda test: groups.get(test) or test)
    by_file = grouped(units.values(), lambda unit: file_of(unit[0]))
    pieces: dict[str, list[str]] = {}
    for file, listed in by_file.items():
        sizes = [scale * sum(map(weights.__getitem__, unit)) for unit in listed]
        whole, before = sum(sizes), 0.0
        count = math.ceil(whole * part.count / _TOTAL - 1e-6)
        for unit, size in zip(listed, sizes, strict=True):
            number = int((before + size / 2) * count / whole)
            pieces.setdefault(f"{file} {number}", []).extend(unit)
            before += size
    estimates = {name: scale * sum(map(weights.__getitem__, own)) for name, own in pieces.items()}
    chosen = {t for name in partition(estimates, part.count).parts[str(part)] for t in pieces[name]}
    return [test for test in tests if test in chosen]


def _weights(tests: Sequence[str], seconds: Mapping[str, float]) -> dict[str, float]:
    """A test with no time counts as an average one of its file, or else of all."""
    files = grouped(tests, file_of)
    known: dict[str, float] = {}
    for file, listed in ((file, listed) for file, listed in files.items() if file in seconds):
        timed = [seconds[test] for test in listed if test in seconds]
        usual = statistics.fmean(timed) if timed else seconds[file] / len(listed)
        known |= {test: max(seconds.get(without_copy(test), usual), 1e-4) for test in listed}
    usual = statistics.fmean(known.values()) if known else 1.0
    return {test: known.get(test, usual) for test in tests}
