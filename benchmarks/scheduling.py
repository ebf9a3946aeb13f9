"""Wall time over the lower bound on 8 devices. Files sleep in place of device work."""

import random
import shutil
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import (
    Rows,
    ctest,
    from_wheel,
    marker,
    medians,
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
    with from_wheel(scratch / "environment"):
        # What a file takes beside its sleep, which belongs to the bound.
        probe = write(scratch / "start-up", [0], [0], [1], costs=False)
        start_up = medians({"": lambda: run(probe, "python3", "test_000.py").seconds}, 21)[""]
        yield from one_width(scratch, start_up)
        yield from mixed_widths(scratch / "mixed", start_up)


def one_width(scratch: Path, start_up: float) -> Rows:
    real = real_suites()["base-b-test-1-gpu-large", "cuda"]
    sleeps, ones = scaled(real, [1] * len(real)), [1] * len(real)
    bound = lower_bound(sleeps, ones, start_up)
    true = write(scratch / "true", sleeps, sleeps, ones, costs=True)
    times = medians(
        {
            "ci-toolkit": lambda: first_run(true, "w1"),
            "ci-toolkit forked": lambda: first_run(true, "w1", *FORKED),
            "CTest with costs": lambda: ctest(true, DEVICES, DEVICES),
        }
    )
    times |= {
        "lit": lit(true),
        "lit's second run": lit(true),
        "xargs": xargs(true, DEVICES),
        "xdist": xdist(true, DEVICES),
    }
    yield f"{len(real)} files, true estimates (bound {bound:.1f} s)", ratios(times, bound)

    generator = random.Random(1)
    guesses = [seconds * 2 ** generator.uniform(-1, 1) for seconds in sleeps]
    wrong = write(scratch / "wrong", sleeps, guesses, ones, costs=False)
    for label in ("first", "second"):
        times = {
            "ci-toolkit": toolkit(wrong, "w1").seconds,
            "CTest, learning": ctest(wrong, DEVICES, DEVICES),
        }
        yield f"Estimates off by up to 2x, {label} run", ratios(times, bound)


def mixed_widths(folder: Path, start_up: float) -> Rows:
    suites = real_suites()
    mix = {
        1: suites["base-b-test-1-gpu-large", "cuda"],
        2: suites["base-b-test-2-gpu-large", "cuda"],
        4: suites["base-c-test-4-gpu-h100", "cuda"],
    }
    widths = [width for width, estimates in mix.items() for _ in estimates]
    sleeps = scaled([seconds for estimates in mix.values() for seconds in estimates], widths)
    write(folder, sleeps, sleeps, widths, costs=True)
    times = medians(
        {
            "ci-toolkit": lambda: first_run(folder, "w1", "w2", "w4"),
            "ci-toolkit forked": lambda: first_run(folder, "w1", "w2", "w4", *FORKED),
            "CTest with costs": lambda: ctest(folder, DEVICES, DEVICES),
        }
    )
    counts = "+".join(str(len(estimates)) for estimates in mix.values())
    bound = lower_bound(sleeps, widths, start_up)
    yield f"{counts} files of 1, 2 and 4 devices", ratios(times, bound)


def first_run(folder: Path, *arguments: str) -> float:
    shutil.rmtree(folder / ".ci-toolkit", ignore_errors=True)
    return toolkit(folder, *arguments).seconds


def lower_bound(sleeps: Sequence[float], widths: Sequence[int], start_up: float) -> float:
    return max(BOUND + start_up * sum(widths) / DEVICES, max(sleeps) + start_up)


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
    tests, python = [], shutil.which("python3")
    for number, (sleep, estimate, width) in enumerate(zip(sleeps, estimates, widths, strict=True)):
        name = f"test_{number:03}.py"
        (folder / name).write_text(
            f"# RUN: {python} %s\nimport time\n{marker(round(estimate, 3), f'w{width}')}"
            f"def test_it(): time.sleep({sleep})\nif __name__ == '__main__': test_it()\n"
        )
        cost = f"COST {estimate}" if costs else ""
        tests += [
            f"add_test({name} {python} {name})",
            f'set_tests_properties({name} PROPERTIES RESOURCE_GROUPS "{width},gpus:1" {cost})',
        ]
    (folder / "CTestTestfile.cmake").write_text("\n".join(tests))
    return folder
