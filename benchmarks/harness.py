"""Timing, memory and input data for the benchmarks."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

DATA = Path(os.environ.get("BENCHMARK_DATA", Path(__file__).parents[2] / "shared" / "data"))
Rows = Iterator[tuple[str, str]]

# A child starts with its parent's peak, so the command is measured from a small process.
_MEASURE = """
import os, sys, time
began = time.perf_counter()
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
pid = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet)
_, status, usage = os.wait4(pid, 0)
print(time.perf_counter() - began, usage.ru_maxrss, os.waitstatus_to_exitcode(status))
"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def run(folder: Path, *command: object, status: int = 0) -> Cost:
    """Time a command, which must end with `status`."""
    argv = [sys.executable, "-S", "-c", _MEASURE, *map(str, command)]
    seconds, peak, code = subprocess.check_output(argv, cwd=folder).split()
    if int(code) != status:
        raise SystemExit(f"{command} ended with {int(code)} in {folder}")
    return Cost(float(seconds), int(peak) / (2**20 if sys.platform == "darwin" else 2**10))


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def medians(contenders: Mapping[str, Callable[[], float]], rounds: int = 3) -> dict[str, float]:
    """The contenders take turns, so that a slow spell of the machine hits all alike."""
    times = [[contender() for contender in contenders.values()] for _ in range(rounds)]
    return dict(zip(contenders, map(statistics.median, zip(*times, strict=True)), strict=True))


def ratios(times: Mapping[str, float], base: float, digits: int = 3) -> str:
    return ", ".join(f"{name} {seconds / base:.{digits}f}" for name, seconds in times.items())


def lasting_caches(folder: Path) -> dict[str, str]:
    """The variables with which an expert keeps compiled code by hand."""
    return {
        "JAX_COMPILATION_CACHE_DIR": f"{folder}/jax",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "TRITON_CACHE_DIR": f"{folder}/triton",
        "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor",
    }


def data(name: str) -> Any:
    if not (DATA / name).exists():
        raise SystemExit(f"{DATA / name} is missing. docs/performance.md says where it comes from.")
    return json.loads((DATA / name).read_text())


def real_suites() -> dict[tuple[str, str], list[float]]:
    """The estimates of the enabled files, by (suite, backend)."""
    suites: dict[tuple[str, str], list[float]] = {}
    for project in ("sglang", "tokenspeed"):
        for entry in data(f"registrations/{project}.json")["registrations"]:
            if entry["disabled"] is None:
                suites.setdefault((entry["suite"], entry["backend"]), []).append(entry["est_time"])
    return suites


def repository(folder: Path, config: str = "[defaults]\ndevices = 1\n") -> Path:
    folder.mkdir(parents=True)
    subprocess.run(["git", "init", "-q"], cwd=folder, check=True)
    (folder / "ci.toml").write_text(config)
    return folder


@contextmanager
def from_wheel(folder: Path) -> Iterator[None]:
    """Commands and test files then run as for a user: from the wheel, in a new environment.

    A developer's environment starts Python more slowly, which would flatter our ratios.
    """
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    project = Path(__file__).parents[1]
    subprocess.run([folder / "bin/pip", "install", "-q", project, "pytest-xdist"], check=True)
    with patch.dict(os.environ, PATH=f"{folder}/bin{os.pathsep}{os.environ['PATH']}"):
        yield


def marker(est_time: float = 1, suite: str = "s") -> str:
    return f"from ci_toolkit import register_cuda_ci\nregister_cuda_ci({est_time}, {suite!r})\n"


def toolkit(folder: Path, *arguments: object, devices: int = 8) -> Cost:
    ids = ",".join(map(str, range(devices)))
    return run(folder, "ci-toolkit", "run", *arguments, "--devices", ids)


def xargs(folder: Path, width: int) -> float:
    return run(folder, "sh", "-c", f"ls test_*.py | xargs -P {width} -n 1 python3 2>&1").seconds


def xdist(folder: Path, width: int) -> float:
    flags = ["-q", "-p", "no:cacheprovider", "-n", width]
    return run(folder, "python3", "-m", "pytest", *flags).seconds


def ctest(folder: Path, width: int, devices: int) -> float:
    gpus = [{"id": str(number)} for number in range(devices)]
    spec = {"version": {"major": 1, "minor": 0}, "local": [{"gpus": gpus}]}
    (folder / "gpus.json").write_text(json.dumps(spec))
    return run(folder, "ctest", "-j", width, "--resource-spec-file", "gpus.json").seconds
