"""Wall time over the lower bound on 8 devices. Files sleep in place of device work."""

import random
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import (
    Rows,
    ctest,
    marker,
    ratios,
    real_suites,
    repository,
    run,
    toolkit,
    xargs,
    xdist,
)

DEVICES = 8
#: The estimates are scaled so that the lower bound is about this many seconds.
BOUND = 30
LIT = """import lit.formats
config.name, config.suffixes, config.test_format = "s", [".py"], lit.formats.ShTest()
"""
FORKED = ("--preload", "time", "--fast-exit")
WIDTHS = "".join(f"[suites.w{width}]\ndevices = {width}\n" for width in (1, 2, 4))


def measure(scratch: Path) -> Rows:
    suites = real_suites()
    real = suites["base-b-test-1-gpu-large", "cuda"]
    sleeps, ones = scaled(real, [1] * len(real)), [1] * len(real)
    true = write(scratch / "true", sleeps, sleeps, ones, costs=True)
    # A folder of its own, so that it gets no history from the cold run.
    true_forked = write(scratch / "true-forked", sleeps, sleeps, ones, costs=True)
    own = [run(true, "python3", path.name).seconds for path in sorted(true.glob("test_*.py"))]
    bound = max(sum(own) / DEVICES, *own)
    times = {
        "ci-toolkit": toolkit(true, "w1").seconds,
        "ci-toolkit forked": toolkit(true_forked, "w1", *FORKED).seconds,
        "CTest with costs": ctest(true, DEVICES, DEVICES),
        "lit": lit(true),
        "lit's second run": lit(true),
        "xargs": xargs(true, DEVICES),
        "xdist": xdist(true, DEVICES),
        "one at a time": sum(own),
    }
    yield f"{len(real)} files, true estimates (bound {bound:.1f} s)", ratios(times, bound)

    generator = random.Random(1)
    guesses = [seconds * 2 ** generator.uniform(-1, 1) for seconds in sleeps]
    wrong = write(scratch / "wrong", sleeps, guesses, ones, costs=False)
    wrong_forked = write(scratch / "wrong-forked", sleeps, guesses, ones, costs=False)
    for label in ("first", "second"):
        times = {
            "ci-toolkit": toolkit(wrong, "w1").seconds,
            "ci-toolkit forked": toolkit(wrong_forked, "w1", *FORKED).seconds,
            "CTest, learning": ctest(wrong, DEVICES, DEVICES),
            "lit": lit(wrong),
        }
        yield f"Estimates off by up to 2x, {label} run", ratios(times, bound)

    start_up = (sum(own) - sum(sleeps)) / len(own)
    mix = {
        1: real,
        2: suites["base-b-test-2-gpu-large", "cuda"],
        4: suites["base-c-test-4-gpu-h100", "cuda"],
    }
    widths = [width for width, estimates in mix.items() for _ in estimates]
    sleeps = scaled([seconds for estimates in mix.values() for seconds in estimates], widths)
    mixed = write(scratch / "mixed", sleeps, sleeps, widths, costs=True)
    mixed_forked = write(scratch / "mixed-forked", sleeps, sleeps, widths, costs=True)
    bound = max(BOUND + start_up * sum(widths) / DEVICES, max(sleeps) + start_up)
    times = {
        "ci-toolkit": toolkit(mixed, "w1", "w2", "w4").seconds,
        "ci-toolkit forked": toolkit(mixed_forked, "w1", "w2", "w4", *FORKED).seconds,
        "CTest with costs": ctest(mixed, DEVICES, DEVICES),
    }
    counts = "+".join(str(len(estimates)) for estimates in mix.values())
    yield f"{counts} files of 1, 2 and 4 devices", ratios(times, bound)


def scaled(estimates: Sequence[float], widths: Sequence[int]) -> list[float]:
    work = sum(seconds * width for seconds, width in zip(estimates, widths, strict=True))
    return [seconds * BOUND * DEVICES / work for seconds in estimates]


def lit(folder: Path) -> float:
    return run(folder, "lit", "-q", "-j", DEVICES, ".").seconds


def write(
    folder: Path,
    sleeps: Sequence[float],
    estimates: Sequence[float],
    widths: Sequence[int],
    costs: bool,
) -> Path:
    repository(folder, WIDTHS)
    (folder / "lit.cfg").write_text(LIT)
    tests = []
    for number, (sleep, estimate, width) in enumerate(zip(sleeps, estimates, widths, strict=True)):
        name = f"test_{number:03}.py"
        (folder / name).write_text(
            f"# RUN: {sys.executable} %s\nimport time\n{marker(round(estimate, 3), f'w{width}')}"
            f"def test_it(): time.sleep({sleep})\nif __name__ == '__main__': test_it()\n"
        )
        cost = f"COST {estimate}" if costs else ""
        tests += [
            f"add_test({name} {sys.executable} {name})",
            f'set_tests_properties({name} PROPERTIES RESOURCE_GROUPS "{width},gpus:1" {cost})',
        ]
    (folder / "CTestTestfile.cmake").write_text("\n".join(tests))
    return folder
