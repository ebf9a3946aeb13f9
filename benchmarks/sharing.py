"""Many pytest workers on one GPU, beside pytest and pytest-xdist, and marks for several devices.

The card and torch are the tests' stand-ins. The tests sleep, so the contenders overlap, each on a
card of its own. BENCHMARK_PROJECT names a real project instead, for a host with a real GPU.
"""

import json
import os
import random
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from benchmarks.harness import Rows, repository

GB, CARD_MB, CONTEXT_MB, WORKERS = 1024, 81_559, 600, 8
SEEDS = (1, 2, 3)
#: Each contender starts this many seconds after the last, so that their imports do not compete.
_APART = 6
#: A test's megabytes, seconds and devices.
Test = tuple[int, float, int]


class Outcome(NamedTuple):
    seconds: float
    failures: int

    def over(self, base: float) -> str:
        return f"{self.seconds / base:.2f}" + (
            f" ({self.failures} failed)" if self.failures else ""
        )


def measure(scratch: Path) -> Rows:
    if project := os.environ.get("BENCHMARK_PROJECT"):
        yield from _real(Path(project), scratch)
        return
    ours, peers = ["ci-toolkit", "pytest", "-n", str(WORKERS)], _peers((2, 4, 8))
    suites = {f"seed {seed}": _mixed(random.Random(seed)) for seed in SEEDS}
    chance = random.Random(1)
    suites["60 GB"] = [(60 * GB, chance.uniform(1, 4), 1) for _ in range(400)]
    wide = [(0, chance.uniform(2, 6), chance.choice([1, 1, 2, 4])) for _ in range(132)]
    runs: dict[tuple[str, str], Callable[[], list[Outcome]]] = {}
    # The longest go first.
    for name, command in [*peers.items(), ("ours", ours)]:
        for suite, tests in suites.items():
            if suite != "60 GB" or name in ("pytest", "ours"):
                times = 2 if name == "ours" and suite != "60 GB" else 1
                runs[suite, name] = _prepared(scratch / f"{suite} {name}", tests, command, times)
    runs["marks", "ours"] = _prepared(scratch / "marks", wide, ours[:2], 1, cards=8)
    order = sorted(runs, key=lambda key: key != ("60 GB", "ours"))
    with ThreadPoolExecutor(len(runs)) as pool:
        futures = {}
        for key in order:
            futures[key] = pool.submit(runs[key])
            time.sleep(_APART * (10 if key[1] == "ours" and key[0] != "60 GB" else 1))
    done = {key: future.result() for key, future in futures.items()}
    for suite, tests in suites.items():
        plain, own = done[suite, "pytest"][0], done[suite, "ours"]
        others = [
            f"{n} {done[suite, n][0].over(plain.seconds)}" for n in peers if (suite, n) in done
        ]
        mine = [f"our run {n + 1} {one.over(plain.seconds)}" for n, one in enumerate(own)]
        yield f"{suite}, over pytest's {plain.seconds:.0f} s", ", ".join([*others, *mine])
        yield f"our last run, over the bound of {_bound(tests):.0f} s", own[-1].over(_bound(tests))
    bound = sum(seconds * devices for _, seconds, devices in wide) / 8
    title = f"marks of 1, 2 and 4 devices on 8, over the bound of {bound:.0f} s"
    yield title, done["marks", "ours"][0].over(bound)


def _peers(counts: Sequence[int]) -> dict[str, list[str]]:
    return {"pytest": ["pytest"]} | {f"xdist {n}": ["pytest", "-n", str(n)] for n in counts}


def _mixed(chance: random.Random) -> list[Test]:
    sizes = [chance.randint(30 * GB, 70 * GB) for _ in range(20)]
    sizes += (chance.randint(100, 2 * GB - 1) for _ in range(380))
    chance.shuffle(sizes)
    return [(size, chance.uniform(1, 4), 1) for size in sizes]


def _bound(tests: Sequence[Test]) -> float:
    """The longest of the workers' time, the card's, and that of tests that exclude each other."""
    return max(
        sum(seconds for _, seconds, _ in tests) / WORKERS,
        sum((size + CONTEXT_MB) * seconds for size, seconds, _ in tests) / CARD_MB,
        sum(seconds for size, seconds, _ in tests if size + CONTEXT_MB > CARD_MB / 2),
    )


def _prepared(
    folder: Path, tests: Sequence[Test], command: list[str], times: int, cards: int = 1
) -> Callable[[], list[Outcome]]:
    gpus = import_module("tests.stand_ins.gpus")
    project = repository(folder / "project", "")
    files: dict[str, list[Test]] = {f"test_{n:02}.py": list(tests[n::20]) for n in range(20)}
    for name, own in files.items():
        bodies = (
            f"{f'@pytest.mark.devices({devices})' if devices > 1 else ''}\n"
            f"def test_{n}():\n    held = torch.empty({size})\n    time.sleep({seconds})\n"
            f"    assert torch.cuda.device_count() >= {devices}\n"
            for n, (size, seconds, devices) in enumerate(own)
        )
        (project / name).write_text("import pytest, time, torch\n" + "".join(bodies))
    if cards > 1:
        known = {name: sum(seconds for _, seconds, _ in own) for name, own in files.items()}
        (project / ".test_durations").write_text(json.dumps({"format": 1, "files": known}))
    (folder / "nvidia-smi").write_text(gpus.tool())
    (folder / "nvidia-smi").chmod(0o755)
    env = gpus.create(folder / "gpus", count=cards, total=CARD_MB) | {
        "PATH": f"{folder}:{os.environ['PATH']}",
        "CI_TOOLKIT_LEASE_DIR": str(folder / "leases"),
    }
    return lambda: [_timed(project, command, env, folder / "junit.xml") for _ in range(times)]


def _real(project: Path, scratch: Path) -> Rows:
    arguments, report = os.environ.get("BENCHMARK_ARGUMENTS", "").split(), scratch / "junit.xml"
    env = {"CI_TOOLKIT_HISTORY": str(scratch / "history.sqlite")}
    ours = {f"our run {n}": ["ci-toolkit", "pytest", "-n", "auto"] for n in (1, 2)}
    _timed(project, ["pytest", *arguments], env, report)  # This fills the compile caches for all.
    done = {
        name: _timed(project, [*command, *arguments], env, report)
        for name, command in (_peers((2, 4, 8)) | ours).items()
    }
    base = done["pytest"].seconds
    figures = (f"{name} {outcome.over(base)}" for name, outcome in done.items())
    yield f"{project.name}, over pytest's {base:.0f} s", ", ".join(figures)


def _timed(folder: Path, command: list[str], env: Mapping[str, str], report: Path) -> Outcome:
    report.unlink(missing_ok=True)
    began = time.perf_counter()
    words = [*command, "-q", "-p", "no:cacheprovider", f"--junitxml={report}"]
    done = subprocess.run(words, cwd=folder, env=os.environ | env, stdout=subprocess.DEVNULL)
    seconds, cases = time.perf_counter() - began, ElementTree.parse(report).iter("testcase")
    failures = sum(any(part.tag in ("failure", "error") for part in case) for case in cases)
    return Outcome(seconds, failures or int(bool(done.returncode)))
