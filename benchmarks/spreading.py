"""`ci-toolkit pytest` beside pytest-xdist, in its default mode and with --dist loadfile."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from benchmarks.harness import Rows, medians, ratios, repository, run

DEVICES = 8
#: The sleeping tests are scaled so that the lower bound is this many seconds.
BOUND = 120
#: A checkout of a real project, whose environment is active and has ci-toolkit and pytest-xdist.
REAL = os.environ.get("BENCHMARK_PROJECT")
_QUIET = ("-q", "-p", "no:cacheprovider")


def measure(scratch: Path) -> Rows:
    parts = {"sleeping": sleeping, "trivial": trivial, "alone": alone, "loud": loud, "real": real}
    for name in os.environ.get("BENCHMARK_PARTS", ",".join(parts)).split(","):
        yield from parts[name](scratch / name)


def sleeping(folder: Path) -> Rows:
    repository(folder, "")
    chance = random.Random(1)
    files = {
        f"test_{n:02}.py": [chance.uniform(1, 3) for _ in range(chance.randint(2, 8))]
        for n in range(24)
    }
    files["test_12.py"] = [chance.uniform(1, 3) for _ in range(120)]
    durations = {}
    others = sum(map(sum, files.values())) - sum(files["test_12.py"])
    for name, own in files.items():
        scale = BOUND * DEVICES / 2 / (sum(own) if name == "test_12.py" else others)
        tests = (f"def test_{n}(): time.sleep({s * scale})\n" for n, s in enumerate(own))
        (folder / name).write_text("import time\n" + "".join(tests))
        durations[name] = sum(own) * scale
    ours = _ours(folder, "--devices", ",".join(map(str, range(DEVICES))))
    times = {"first run": ours()}
    (folder / ".test_durations").write_text(json.dumps({"format": 1, "files": durations}))
    times["with durations"] = ours()
    times |= {name: peer() for name, peer in _peers(folder, DEVICES).items()}
    yield f"sleeping tests on 8 devices, half in one file (bound {BOUND} s)", ratios(times, BOUND)


def trivial(folder: Path) -> Rows:
    _write_trivial(folder, files=500)
    peak = _own_peak(folder)  # This also compiles the files for all three.
    contenders = {"ci-toolkit": _ours(folder), **_peers(folder, os.cpu_count() or 1)}
    times = medians(contenders, rounds=5)
    yield f"50,000 trivial tests (ours {times['ci-toolkit']:.0f} s)", _against_xdist(times)
    yield "our own process then", f"{peak:.0f} MB"


def alone(folder: Path) -> Rows:
    """One worker beside plain pytest."""
    _write_trivial(folder, files=500)
    run(folder, "pytest", *_QUIET, "--collect-only")  # This compiles the files.

    def beside_pytest(*tests: str) -> tuple[float, float]:
        contenders = {
            "ours": _ours(folder, "-n", "0", *tests),
            "plain": lambda: run(folder, "pytest", *_QUIET, *tests).seconds,
        }
        times = medians(contenders, rounds=5)
        return times["ours"], times["plain"]

    ours, plain = beside_pytest()
    yield f"50,000 trivial tests on one worker (pytest {plain:.0f} s)", f"{ours / plain:.2f}"
    for title, conftest in {"one test": "", "with torch in the conftest": "import torch"}.items():
        (folder / "conftest.py").write_text(conftest)
        ours, plain = beside_pytest("test_000.py::test_0")
        yield f"{title} (pytest {plain:.2f} s)", f"{ours - plain:.2f} s more"


def loud(folder: Path) -> Rows:
    repository(folder, "")
    commands = {"ci-toolkit": ["ci-toolkit", "pytest"], "xdist": ["pytest", "-n", "2"]}
    for ending, status in (("passes", 0), ("fails", 1)):
        prints = "for _ in range(200_000): print('x' * 999)"
        (folder / "test_loud.py").write_text(
            f"def test_it():\n    {prints}\n    assert {1 - status}"
        )
        peaks = {
            name: partial(_largest_process, folder, [*command, *_QUIET], status)
            for name, command in commands.items()
        }
        largest = medians(peaks, rounds=5)
        title = f"the largest process, if a test prints 200 MB and {ending}"
        yield f"{title} (ours {largest['ci-toolkit']:.0f} MB)", ratios(largest, largest["xdist"], 2)


def _write_trivial(folder: Path, files: int) -> None:
    repository(folder, "")
    for number in range(files):
        tests = (f"def test_{n}(): pass\n" for n in range(100))
        (folder / f"test_{number:03}.py").write_text("".join(tests))


def real(_: Path) -> Rows:
    if not REAL:
        yield "a real project", "not measured: set BENCHMARK_PROJECT"
        return
    folder, arguments = Path(REAL), os.environ.get("BENCHMARK_ARGUMENTS", "").split()
    warm_up = ["pytest", *_QUIET, *arguments, "-n", "auto"]
    status = subprocess.run(warm_up, cwd=folder, capture_output=True).returncode
    contenders = {
        "first run": _ours(folder, "--no-compile-cache", *arguments, status=status),
        **_peers(folder, os.cpu_count() or 1, *arguments, status=status),
    }
    times = medians(contenders, rounds=5)
    yield f"{folder.name} (ours {times['first run']:.0f} s)", _against_xdist(times)


def _ours(folder: Path, *flags: str, status: int = 0) -> Callable[[], float]:
    def once() -> float:
        shutil.rmtree(folder / ".ci-toolkit", ignore_errors=True)
        return run(folder, "ci-toolkit", "pytest", *_QUIET, *flags, status=status).seconds

    return once


def _peers(
    folder: Path, workers: int, *flags: str, status: int = 0
) -> dict[str, Callable[[], float]]:
    def xdist(mode: str) -> Callable[[], float]:
        command = ("pytest", *_QUIET, *flags, "-n", workers, "--dist", mode)
        return lambda: run(folder, *command, status=status).seconds

    return {"xdist": xdist("load"), "xdist loadfile": xdist("loadfile")}


def _against_xdist(times: dict[str, float]) -> str:
    return ratios(times, min(times["xdist"], times["xdist loadfile"]), digits=2)


def _largest_process(folder: Path, command: list[str], status: int) -> float:
    """The kernel's own peak of each process in the tree, as last seen. It needs Linux."""
    process, peak = psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        with suppress(psutil.Error, OSError):
            for one in (process, *process.children(recursive=True)):
                found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{one.pid}/status").read_text())
                peak = max(peak, int(found[1]) if found else 0)
        time.sleep(0.01)
    if process.returncode != status:
        raise SystemExit(f"{command} ended with {process.returncode} in {folder}")
    return peak / 2**10


def _own_peak(folder: Path) -> float:
    """The toolkit's process alone. The usage that `wait` reports would include the workers."""
    command = [sys.executable, "-m", "ci_toolkit", "pytest", *_QUIET, "--out", "out"]
    process, peak = psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.02)
    return peak / 2**20
