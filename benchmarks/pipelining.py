"""200 cells with skewed stage times on 8 build slots and 2 devices. Each step sleeps."""

import json
import random
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.harness import Rows, medians, ratios, repository, run, timed

BUILD_SLOTS, DEVICES = 8, 2
#: The mean seconds of a build, a run and a check; so both pools are about equally loaded.
MEANS = (1.05, 0.3, 0.1)
Times = list[list[float]]


def measure(scratch: Path) -> Rows:
    generator = random.Random(0)
    cells = [
        [round(mean * generator.lognormvariate(-0.5, 1), 3) for mean in MEANS] for _ in range(200)
    ]
    folder = write(scratch / "cells", cells)
    # A step's own time includes the start of its shell.
    shell = medians({"": lambda: timed(lambda: sleep(0))}, 101)[""]
    own = [[seconds + shell for seconds in cell] for cell in cells]
    builds, runs, checks = (list(stage) for stage in zip(*own, strict=True))
    bound = max((sum(builds) + sum(checks)) / BUILD_SLOTS, sum(runs) / DEVICES, *map(sum, own))
    ctest = ["ctest", "-j", BUILD_SLOTS + DEVICES, "--resource-spec-file", "slots.json"]

    def first_run() -> float:
        (folder / "durations.json").unlink(missing_ok=True)
        return without_history(folder, "--store-durations")

    times = medians(
        {
            "ci-toolkit with no times": first_run,
            "with a durations file": lambda: without_history(folder),
            "three first-come queues": lambda: timed(lambda: three_queues(cells)),
        }
    )
    times["CTest's first run"] = run(folder, *ctest).seconds
    times["CTest's second"] = run(folder, *ctest).seconds
    yield f"200 cells over the lower bound ({bound:.1f} s)", ratios(times, bound)


def without_history(folder: Path, *flags: str) -> float:
    shutil.rmtree(folder / ".ci-toolkit", ignore_errors=True)
    pools = ["--jobs", BUILD_SLOTS, "--npu-slots", DEVICES]
    return run(folder, "ci-toolkit", "pipeline", "p", *pools, *flags).seconds


def sleep(seconds: float) -> None:
    subprocess.run(["sh", "-c", f"sleep {seconds}"], check=True)


def three_queues(cells: Times) -> None:
    cores = threading.Semaphore(BUILD_SLOTS)
    stages = [ThreadPoolExecutor(width) for width in (BUILD_SLOTS, DEVICES, BUILD_SLOTS)]

    def step(cell: list[float], stage: int) -> None:
        if stage == 1:
            sleep(cell[stage])
        else:
            with cores:
                sleep(cell[stage])
        if stage < 2:
            stages[stage + 1].submit(step, cell, stage + 1)

    for cell in cells:
        stages[0].submit(step, cell, 0)
    for stage in stages:
        stage.shutdown()


def write(folder: Path, cells: Times) -> Path:
    keys = "examples = ['e*']\nmodes = ['npu']\ndurations = 'durations.json'\n"
    repository(folder, f"[pipelines.p]\n{keys}")
    tests = []
    for number, cell in enumerate(cells):
        (folder / f"e{number:03}").mkdir()  # So that every contender meets them in one order.
        kinds = list(zip(("make", "run", "verify"), cell, strict=True))
        steps = ", ".join(f"{{kind = '{kind}', command = 'sleep {time}'}}" for kind, time in kinds)
        (folder / f"e{number:03}/example.toml").write_text(f"steps = [{steps}]")
        for stage, (kind, time) in enumerate(kinds):
            name = f"{kind}{number}"
            needs = f"FIXTURES_REQUIRED {kinds[stage - 1][0]}{number}" if stage else ""
            holds = f'RESOURCE_GROUPS "{"npus" if kind == "run" else "cores"}:1"'
            tests.append(f'add_test({name} sh -c "sleep {time}")')
            tests.append(
                f"set_tests_properties({name} PROPERTIES FIXTURES_SETUP {name} {needs} {holds})"
            )
    (folder / "CTestTestfile.cmake").write_text("\n".join(tests))
    slots = {"cores": [{"id": "0", "slots": BUILD_SLOTS}], "npus": [{"id": "0", "slots": DEVICES}]}
    spec = {"version": {"major": 1, "minor": 0}, "local": [slots]}
    (folder / "slots.json").write_text(json.dumps(spec))
    return folder
