"""The history of 200 runs of 10,000 tests."""

import random
from pathlib import Path

import msgspec

from benchmarks.harness import Rows, medians, repository, run, timed
from ci_toolkit.history import History
from ci_toolkit.model.result import Case, Counts, Result, Run, Status

RUNS, FILES, TESTS = 200, 200, 50


def measure(scratch: Path) -> Rows:
    folder, chance = repository(scratch / "project", ""), random.Random(1)
    for number in range(RUNS):
        (scratch / f"runs/{number}").mkdir(parents=True)
        last = _run(number, chance)
        (scratch / f"runs/{number}/results.json").write_bytes(msgspec.json.encode(last))
    command = ("ci-toolkit", "history", "--from", scratch / "runs")
    first = run(folder, *command)
    yield (
        f"reading {RUNS} runs of {FILES * TESTS} tests",
        f"{first.seconds:.1f} s, {first.megabytes:.0f} MB",
    )
    again = medians({"history": lambda: run(folder, *command).seconds})["history"]
    yield "an answer once they are read", f"{again:.2f} s, {run(folder, *command).megabytes:.0f} MB"
    history = History(next((folder / ".ci-toolkit").glob("*.sqlite")))
    more = iter([_run(RUNS + n, chance) for n in range(3)])
    yield (
        "recording one more",
        f"{medians({'add': lambda: timed(lambda: history.add(next(more)))})['add']:.2f} s",
    )


def _run(number: int, chance: random.Random) -> Run:
    """Each commit has two runs, one test in 1,000 fails, and one in 50 always skips."""
    results = []
    for file in (f"tests/models/test_architecture_{n}.py" for n in range(FILES)):
        cases = []
        for n, test in enumerate(
            f"{file}::TestModel::test_forward[float16-{n}]" for n in range(TESTS)
        ):
            if chance.random() < 0.001 and n:
                cases.append(Case(test, "failed", 1, "AssertionError: 1 != 2", file, 1, test))
            else:
                cases.append(
                    Case(test, "passed" if n else "skipped", chance.random(), "", file, 1, test)
                )
        status = Status.FAILED if any(case.failing for case in cases) else Status.PASSED
        facts = {"id": file, "file": file, "suite": "pytest", "backend": "cpu", "status": status}
        results.append(
            Result(**facts, cases=tuple(cases), counts=Counts.of(cases), attempts=1, by_test=True)
        )
    return Run(
        name="pytest",
        run_id=f"20260101T{number:06}",
        started=f"2026-01-01T{number // 60:02}:{number % 60:02}:00.000Z",
        commit=f"{number // 2:040}",
        clean=True,
        results=tuple(results),
    )
