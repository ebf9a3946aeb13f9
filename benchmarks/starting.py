"""What it costs to start and end workers, on a real project, beside pytest and xdist.

BENCHMARK_PROJECT names a checkout, and BENCHMARK_ARGUMENTS its tests. BENCHMARK_PYTHON is an
interpreter that can run them. The compile cache is off, so that only the workers differ.
"""

import os
import shutil
import statistics
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import psutil

from benchmarks.harness import Rows, medians, ratios
from benchmarks.pytest_runs import Runs, of_real_project

ROUNDS = int(os.environ.get("BENCHMARK_ROUNDS", "5"))
#: Notes when things happen. With CRASH, one worker ends in its third test, and the others wait.
_PLUGIN = """
import os, time
FOLDER, count = os.environ["BENCHMARK_NOTES"], 0
def note(name):
    with open(f"{FOLDER}/{name}", "a") as file:
        print(time.time(), file=file)
def pytest_sessionstart(session):
    if not hasattr(session.config, "workerinput"):
        note(f"controller-{os.getpid()}")
def pytest_collection_finish():
    note("replaced" if os.environ.get("PYTEST_XDIST_WORKER") == "gw2" else "collected")
def pytest_runtest_setup():
    global count
    count += 1
    if count == 1:
        note("began")
    while os.environ.get("CRASH") and count == 3 and not os.path.exists(f"{FOLDER}/replaced"):
        if os.environ["PYTEST_XDIST_WORKER"] == "gw1":
            time.sleep(3)
            note("crashed")
            os._exit(1)
        time.sleep(0.05)
def pytest_runtest_teardown():
    note("ended")
"""
_OURS = ("--no-compile-cache", "-n")


def measure(scratch: Path) -> Rows:
    if not (runs := of_real_project(scratch)):
        yield "a real project", "not measured: set BENCHMARK_PROJECT"
        return
    runs.compile_bytecode()
    (scratch / "benchmark_notes.py").write_text(_PLUGIN)
    noting = {
        "PYTHONPATH": str(scratch),
        "PYTEST_PLUGINS": "benchmark_notes",
        "BENCHMARK_NOTES": str(scratch / "notes"),
    }
    for name in os.environ.get("BENCHMARK_PARTS", "eight,crash,auto").split(","):
        with patch.dict(os.environ, noting):
            yield from {"eight": _eight, "crash": _crash, "auto": _auto}[name](runs)


def _fresh(runs: Runs, contender: Callable[[], object]) -> dict[str, list[float]]:
    """Runs it with no history. Returns the times of its notes and of its end, from its start."""
    notes = Path(os.environ["BENCHMARK_NOTES"])
    for folder in (notes, runs.folder / ".ci-toolkit"):
        shutil.rmtree(folder, ignore_errors=True)
    notes.mkdir()
    began = time.time()
    contender()
    end = {"exited": [time.time() - began]}
    return end | {
        f.name: [float(t) - began for t in f.read_text().split()] for f in notes.iterdir()
    }


def _eight(runs: Runs) -> Rows:
    contenders = {"xdist": runs.plain("-n", "8"), "ci-toolkit": runs.ours(*_OURS, "8")}
    first = {n: (lambda c=c: min(_fresh(runs, c)["began"])) for n, c in contenders.items()}
    times = medians(first, ROUNDS)
    yield f"-n 8: the first test, over {times['xdist']:.1f} s", ratios(times, times["xdist"], 2)
    # Reading the memory takes time, so it has runs of its own.
    peaks = [{name: _peaks_mb(runs, c) for name, c in contenders.items()} for _ in range(ROUNDS)]
    for number, title in enumerate(("workers, up to the last test", "workers", "all processes")):
        sizes = {n: statistics.median(one[n][number] for one in peaks) for n in contenders}
        yield (
            f"-n 8: PSS of {title}, over {sizes['xdist']:.0f} MB",
            ratios(sizes, sizes["xdist"], 2),
        )


def _peaks_mb(runs: Runs, contender: Callable[[], float]) -> tuple[float, float, float]:
    """Every process but the controller counts as a worker, so our warm parent does too."""
    samples, is_over, began = dict[float, dict[int, int]](), threading.Event(), time.time()

    def watch() -> None:
        while not is_over.wait(0.3):
            sizes = samples[time.time() - began] = {}
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    sizes[process.pid] = process.memory_full_info().pss

    (watcher := threading.Thread(target=watch)).start()
    try:
        notes = _fresh(runs, contender)
    finally:
        is_over.set()
        watcher.join()
    workers = {
        at: sum(size for pid, size in sizes.items() if f"controller-{pid}" not in notes)
        for at, sizes in samples.items()
    }
    during = max(size for at, size in workers.items() if at <= max(notes["ended"]))
    whole = max(sum(sizes.values()) for sizes in samples.values())
    return during / 2**20, max(workers.values()) / 2**20, whole / 2**20


def _crash(runs: Runs) -> Rows:
    def replacement(setting: str) -> float:
        with (config := runs.folder / "ci.toml").open("x") as file:
            file.write(f"[lanes.pytest]\nspread = true\n{setting}")
        try:
            with patch.dict(os.environ, CRASH="1"):
                notes = _fresh(runs, runs.ours(*_OURS, "2", status=1))
        finally:
            config.unlink()
        return notes["replaced"][0] - notes["crashed"][0]

    contenders = {"cold": lambda: replacement("preload = []"), "forked": lambda: replacement("")}
    times = medians(contenders, ROUNDS)
    yield f"replacing a worker, over {times['cold']:.1f} s", ratios(times, times["cold"], 2)


def _auto(runs: Runs) -> Rows:
    contenders = {
        "pytest": runs.plain(),
        "xdist": runs.plain("-n", "auto"),
        "ci-toolkit": runs.ours(*_OURS, "auto"),
    }
    rounds = [{name: _fresh(runs, one) for name, one in contenders.items()} for _ in range(ROUNDS)]
    times = {n: statistics.median(one[n]["exited"][0] for one in rounds) for n in contenders}
    yield (
        f"{runs.title()}, over pytest's {times['pytest']:.1f} s",
        ratios(times, times["pytest"], 2),
    )
    ends = {
        n: statistics.median(one[n]["exited"][0] - max(one[n]["ended"]) for one in rounds)
        for n in contenders
    }
    yield "from the last test to the exit", ", ".join(f"{n} {s:.1f} s" for n, s in ends.items())
