"""Sleeping files on one stand-in GPU of 80 GB, packed by memory and by a fixed number."""

import json
import os
import random
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.harness import Rows, marker, ratios, repository
from tests.stand_ins import gpus

TOTAL, SHARERS = 81559, 8
#: How many files have a peak in each range of gigabytes.
PEAKS = [(46, 1, 6), (10, 6, 24), (4, 30, 70)]


def measure(scratch: Path) -> Rows:
    folder = repository(scratch / "repository")
    files = _write_files(folder, random.Random(int(os.environ.get("BENCHMARK_SEED", "1"))))
    tool = scratch / "nvidia-smi"
    tool.write_text(gpus.tool())
    tool.chmod(0o755)
    env = {**os.environ, **gpus.create(scratch / "gpus", count=1, total=TOTAL)}
    env["PATH"] = f"{scratch}{os.pathsep}{env['PATH']}"
    packed = f"pack_by_memory = true\njobs_per_device = {SHARERS}"
    contenders = {
        "first run": packed,
        "second run": packed,
        "third run": packed,
        "jobs_per_device = 4": "jobs_per_device = 4",
        "one at a time": "",
    }
    times, cpu = {}, {}
    for name, config in contenders.items():
        (folder / "ci.toml").write_text(f"[defaults]\ncontinue_on_error = true\n{config}")
        times[name], cpu[name] = _run(folder, env)
        results = json.loads((folder / "out/results.json").read_text())["results"]
        failed = sum(result["status"] != "passed" for result in results)
        again = sum(result["attempts"] > 1 for result in results)
        yield name, f"{times[name]:.1f} s, {failed} failed, {again} ran again alone"
    # The last run was one at a time, so it has each file's own time.
    bound = _bound([(mb, r["duration_s"]) for (mb, _), r in zip(files, results, strict=True)])
    yield f"over the bound of {bound:.1f} s", ratios(times, bound)
    yield "one at a time over the second run", f"{times['one at a time'] / times['second run']:.2f}"
    extra = (cpu["first run"] - cpu["one at a time"]) / times["first run"]
    yield "sampling: the toolkit's and the tool's extra CPU time", f"{extra:.2%} of a core"


def _write_files(folder: Path, chance: random.Random) -> list[tuple[int, float]]:
    peaks = [chance.uniform(low, high) for count, low, high in PEAKS for _ in range(count)]
    peaks[0], peaks[-1] = 1, 70
    chance.shuffle(peaks)
    files = [(round(1024 * peak), round(chance.uniform(2, 8), 1)) for peak in peaks]
    for number, (megabytes, seconds) in enumerate(files):
        body = f"import gpus, time\nheld = gpus.allocate({megabytes})\ntime.sleep({seconds})\n"
        (folder / f"test_{number:02}.py").write_text(marker(seconds) + body)
    return files


def _bound(files: list[tuple[int, float]]) -> float:
    by_memory = sum(megabytes * seconds for megabytes, seconds in files) / TOTAL
    return max(by_memory, sum(seconds for _, seconds in files) / SHARERS)


def _run(folder: Path, env: dict[str, str]) -> tuple[float, float]:
    """The wall time, and the CPU time of the toolkit's own process and of the sampling tool."""
    began, used = time.perf_counter(), {}
    command = ["ci-toolkit", "run", "s", "--out", "out"]
    with (folder / "log").open("w") as log:
        toolkit = psutil.Popen(command, cwd=folder, env=env, stdout=log)
    while True:
        try:
            toolkit.wait(1)
            return time.perf_counter() - began, sum(used.values())
        except psutil.TimeoutExpired:
            for process in (toolkit, *toolkit.children(recursive=True)):
                with suppress(psutil.Error):
                    if process == toolkit or "--loop-ms" in " ".join(process.cmdline()):
                        used[process.pid] = sum(process.cpu_times()[:2])
