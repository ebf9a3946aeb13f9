"""What deciding costs, and how much sooner a changed file makes a run red."""

import os
import random
import shutil
import statistics
import subprocess
from pathlib import Path

from msgspec.structs import replace

from benchmarks.harness import Rows, marker, medians, real_suites, repository, run, toolkit
from ci_toolkit.model.item import Item
from ci_toolkit.model.job import Job, Pool, Step
from ci_toolkit.plan import PlanRequest, plan
from ci_toolkit.plan.order import simulate
from ci_toolkit.reuse.store import Pass, Store, stamp

#: An interpreter from 3.12 on.
PYTHON = os.environ.get("BENCHMARK_PYTHON", "python3")
MODULES, FILES, IMPORTED = 6000, 2000, 1000


def measure(scratch: Path) -> Rows:
    parts = {"deciding": deciding, "sooner": sooner}
    for name in os.environ.get("BENCHMARK_PARTS", ",".join(parts)).split(","):
        yield from parts[name](scratch / name)


def deciding(folder: Path) -> Rows:
    """One file really runs. The others get copies of its pass, as if they had used as much."""
    if subprocess.run([PYTHON, "-c", "import sys; sys.monitoring"], capture_output=True).returncode:
        yield "deciding", "not measured: set BENCHMARK_PYTHON to an interpreter from 3.12 on"
        return
    repository(folder, f"[defaults]\nreuse = 'traced'\npython = '{PYTHON}'\nenv.PYTHONPATH = '.'")
    (folder / ".gitignore").write_text("__pycache__\n")
    source = "".join(f"def f{n}(x):\n    return x + {n}  # {'x' * 400}\n" for n in range(20))
    for n in range(MODULES):
        (folder / f"p{n // 100}").mkdir(exist_ok=True)
        (folder / f"p{n // 100}/m{n}.py").write_text(f"{source}N = {n}\n")
    uses = f"for n in range({IMPORTED}):\n"
    uses += "    __import__(f'p{n // 100}.m{n}', fromlist='f').f0(1)\n"
    for n in range(FILES):
        (folder / f"test_{n}.py").write_text(
            "def register_cpu_ci(*a): pass\nregister_cpu_ci(1, 's')\n" + uses
        )
    _commit(folder)
    run(folder, "ci-toolkit", "run", "test_0.py")
    store = Store(folder / ".ci-toolkit/passes", 3600)
    (found,) = store.passes(name := "suite\ns\ncpu\ntest_0.py")
    assert isinstance(found, Pass) and found.trace
    for n in range(1, FILES):
        store.add(replace(found, job=name.replace("_0", f"_{n}")), stamp())
    for n in random.Random(1).sample(range(2 * IMPORTED), 20):
        path = folder / f"p{n // 100}/m{n}.py"
        path.write_text(path.read_text().replace("x + 7", "x - 7"))
    command = ("ci-toolkit", "run", "s", "--dry-run")
    assert f"{FILES} reused" in subprocess.check_output(command, cwd=folder, text=True)
    times = medians(
        {m: lambda m=m: run(folder, *command, "--reuse", m).seconds for m in ("traced", "off")}, 5
    )
    title = (
        f"a dry run of {FILES} files that import {IMPORTED} of {MODULES + FILES}, after 20 edits"
    )
    yield title, f"{times['traced']:.2f} s ({times['off']:.2f} s with reuse off)"


def sooner(folder: Path) -> Rows:
    estimates = real_suites()["base-b-test-1-gpu-large", "cuda"]
    items = [
        Item(id=f"test_{n}.py", path=f"test_{n}.py", est_time=s) for n, s in enumerate(estimates)
    ]

    def order(*edited: str) -> list[Item]:
        by_length = [item.id for item in sorted(items, key=lambda item: -item.est_time)]
        return list(plan(items, PlanRequest(edited=edited), order=lambda _: by_length).items)

    def until_red(listed: list[Item], failing: Item) -> float:
        return sum(item.est_time for item in listed[: [i.id for i in listed].index(failing.id) + 1])

    def wall(listed: list[Item]) -> float:
        step = Step(name="", argv=(), cwd="", timeout=0, pool="gpu")
        jobs = [
            Job(id=i.id, est_time=0, steps=(replace(step, est_time=i.est_time),)) for i in listed
        ]
        return simulate(jobs, [Pool.of_slots("gpu", 8)])

    usual = statistics.mean(until_red(order(), item) for item in items)
    ours = statistics.mean(until_red(order(item.path), item) for item in items)
    worst = max(wall(order(item.path)) for item in items) / wall(order())
    yield (
        f"simulated, with each of {len(items)} files as the changed one",
        (f"red comes {usual / ours:.0f} times sooner; a green run takes at most {worst:.3f}"),
    )
    repository(folder)
    scale, middle = 8 * 20 / sum(estimates), order()[len(items) // 2]
    for item in items:
        fails = "assert not os.environ.get('BREAK')\n" * (item.id == middle.id)
        seconds = round(item.est_time * scale, 3)
        (folder / item.path).write_text(
            f"{marker(seconds)}import os, time\ntime.sleep({seconds})\n{fails}"
        )
    _commit(folder), _commit(folder)

    def red_and_green() -> tuple[float, float]:
        shutil.rmtree(folder / ".ci-toolkit", ignore_errors=True)
        red = run(folder, "env", "BREAK=1", "ci-toolkit", "run", "s", "--devices", "0", status=1)
        shutil.rmtree(folder / ".ci-toolkit")
        return red.seconds, toolkit(folder, "s").seconds

    before = red_and_green()
    (folder / middle.path).write_text((folder / middle.path).read_text() + "x = 1\n")
    after = red_and_green()
    yield (
        "run, with the file of median length",
        (f"red {before[0] / after[0]:.0f} times sooner; green in {after[1] / before[1]:.3f}"),
    )


def _commit(folder: Path) -> None:
    who = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@example.invalid"]
    for words in (["add", "-A"], ["commit", "-q", "--allow-empty", "-m", "files"]):
        subprocess.run(["git", *who, *words], cwd=folder, check=True)
