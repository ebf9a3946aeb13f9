"""Ten times the files."""

from pathlib import Path

from benchmarks import overhead, scanning
from benchmarks.harness import Cost, Rows, run, toolkit


def measure(scratch: Path) -> Rows:
    listing = ["ci-toolkit", "list", "--json"]
    trees = (scanning.write(scratch / f"scan{count}", count) for count in (5000, 50_000))
    yield (
        "5,000 to 50,000 files scanned",
        growth(*(min(run(t, *listing) for _ in range(3)) for t in trees)),
    )
    trees = (overhead.write(scratch / f"run{count}", count) for count in (500, 5000))
    forked = ["s", "--preload", "unittest", "--fast-exit"]
    yield "500 to 5,000 files run, forked", growth(*(toolkit(t, *forked, devices=2) for t in trees))


def growth(small: Cost, large: Cost) -> str:
    ratio = large.seconds / small.seconds
    return f"{ratio:.1f}x the time ({large.seconds:.1f} s), {large.megabytes:.0f} MB"
