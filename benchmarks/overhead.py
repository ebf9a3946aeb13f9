"""What the toolkit itself costs: trivial files, and start-up."""

import os
import shutil
from pathlib import Path

from benchmarks.harness import (
    Rows,
    from_wheel,
    marker,
    medians,
    ratios,
    repository,
    run,
    toolkit,
    xargs,
    xdist,
)

FORK_LOOP = Path(__file__).with_name("fork_loop.py")
TRIVIAL = """import unittest
class Test(unittest.TestCase):
    def test_it(self): self.assertEqual(1 + 1, 2)
if __name__ == "__main__": unittest.main()
"""


def write(folder: Path, count: int, source: str = TRIVIAL) -> Path:
    repository(folder)
    for number in range(count):
        (folder / f"test_{number:05}.py").write_text(marker() + source)
    return folder


def without_bytecode(folder: Path) -> Path:
    """As after a checkout. Only pytest caches a test file's bytecode; `python FILE` never does."""
    shutil.rmtree(folder / "__pycache__", ignore_errors=True)
    return folder


def measure(scratch: Path) -> Rows:
    with from_wheel(scratch / "environment"):
        yield from _measure(scratch)


def _measure(scratch: Path) -> Rows:
    folder = write(scratch / "trivial", 300)
    width = os.cpu_count() or 2
    forked = ["--preload", "unittest", "--fast-exit"]
    times = medians(
        {
            "xargs": lambda: xargs(folder, width),
            "ci-toolkit": lambda: toolkit(folder, "s", devices=width).seconds,
            "ci-toolkit forked": lambda: toolkit(folder, "s", *forked, devices=width).seconds,
            "a bare fork loop": lambda: run(folder, "python3", FORK_LOOP, width).seconds,
            "xdist": lambda: xdist(without_bytecode(folder), width),
            "xdist with cached bytecode": lambda: xdist(folder, width),
        },
        rounds=11,
    )
    base = times.pop("xargs")
    yield f"300 trivial files, {width} wide, over xargs ({base:.1f} s)", ratios(times, base, 2)
    start = medians(
        {
            "help": lambda: run(folder, "ci-toolkit", "--help").seconds,
            "bare": lambda: run(folder, "python3", "-c", "pass").seconds,
        },
        rounds=21,
    )
    figure = f"{start['help'] * 1000:.0f} ms, {start['help'] / start['bare']:.1f}x a bare python"
    yield "`ci-toolkit --help`", figure
