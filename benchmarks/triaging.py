"""What triage costs apart from its experiments, for which it is given no time."""

from pathlib import Path

import msgspec

from benchmarks.harness import Cost, Rows, repository, run
from ci_toolkit.model.result import Case, Counts, Result, Run, Status

SIZES, TESTS_PER_FILE, FAILING_EVERY = (5_000, 50_000), 50, 25


def measure(scratch: Path) -> Rows:
    folder, costs, sizes = repository(scratch / "project", ""), list[Cost](), list[int]()
    for count in SIZES:
        sizes.append((path := scratch / f"{count}.json").write_bytes(_results(count)))
        rounds = (run(folder, "ci-toolkit", "triage", path, "--timeout", 1e-6) for _ in range(3))
        costs.append(cost := sorted(rounds)[1])
        name = f"{count} tests, of which {count // FAILING_EVERY} fail"
        yield name, f"{cost.seconds:.2f} s, {cost.megabytes:.0f} MB"
    seconds, megabytes = (large / small for small, large in zip(*costs, strict=True))
    growth = f"time {seconds:.1f}, memory {megabytes:.1f}"
    yield f"growth, where the results grow {sizes[1] / sizes[0]:.1f} times", growth


def _results(count: int) -> bytes:
    """One worker has run them all, so each failure has all earlier tests before it."""
    results = []
    for number in range(count // TESTS_PER_FILE):
        file = f"tests/models/test_architecture_{number}.py"
        cases = tuple(
            Case(test, "passed" if n % FAILING_EVERY else "failed", 0.1, test=test)
            for n, test in enumerate(f"{file}::test_forward[{n}]" for n in range(TESTS_PER_FILE))
        )
        results.append(
            Result(
                id=file,
                file=file,
                suite="pytest",
                status=Status.FAILED,
                start_s=number,
                rerun=f"ci-toolkit pytest -- {file}",
                cases=cases,
                counts=Counts.of(cases),
                by_test=True,
            )
        )
    whole = Run(name="pytest", kind="lane", run_id="1", started="", results=tuple(results))
    return msgspec.json.encode(whole)
