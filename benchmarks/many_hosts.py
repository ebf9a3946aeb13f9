"""Planning and merging at scale, and static parts against chunks on the real scheduler's clock."""

import heapq
import random
import statistics
from pathlib import Path

import msgspec

from benchmarks.harness import Rows, real_suites, run, timed
from ci_toolkit.model.job import Job, Pool, Step
from ci_toolkit.model.result import Result, Run, Status, StepResult
from ci_toolkit.partition import partition
from ci_toolkit.partition.plan import shrinking_chunks
from ci_toolkit.plan.order import longest_first, simulate
from ci_toolkit.services.slurm.state import WAVES

DEVICES_PER_HOST = 8
#: Assumed for each part and each chunk: queueing, checkout and start-up.
START_UP = 20


def measure(scratch: Path) -> Rows:
    real = [seconds for times in real_suites().values() for seconds in times if 0 < seconds <= 1800]
    generator = random.Random(0)
    estimates = {f"test/area_{n % 50}/test_{n}.py": generator.choice(real) for n in range(50_000)}
    yield (
        "Partition of 50,000 files into 256 parts",
        f"{timed(lambda: partition(estimates, 256)):.2f} s",
    )
    write_parts(scratch / "parts", estimates)
    cost = run(scratch, "ci-toolkit", "merge", "parts", "--out", "merged")
    plain = run(scratch, "ci-toolkit", "merge", "parts")
    yield "Merging them", f"{plain.seconds:.1f} s; {cost.seconds:.1f} s with the HTML report"
    for files in (len(real), 20_000):
        for devices in (8, 64, 512):
            trials = [compare(real, files, devices, random.Random(seed)) for seed in range(3)]
            static, chunked = map(statistics.fmean, zip(*trials, strict=True))
            yield (
                f"{files:,} files on {devices} devices",
                f"static parts {static:.3f}, chunks {chunked:.3f}",
            )


def compare(
    real: list[float], files: int, devices: int, generator: random.Random
) -> tuple[float, float]:
    """Each one's wall time over the lower bound, with estimates off by up to 2x."""
    true = {str(n): real[n % len(real)] for n in range(files)}
    guess = {id: seconds * 2 ** generator.uniform(-1, 1) for id, seconds in true.items()}

    def wall(ids: tuple[str, ...], width: int) -> float:
        pools = [Pool.of_slots("p", width)]
        steps = {
            id: Step(name="", argv=(), cwd="", timeout=1, pool="p", est_time=guess[id])
            for id in ids
        }
        jobs = longest_first([Job(id=id, est_time=0, steps=(steps[id],)) for id in ids], pools)
        return START_UP + simulate(jobs, pools, duration=lambda job, step: true[job.id])

    parts = partition(guess, devices // DEVICES_PER_HOST).parts.values()
    free_at = [0.0] * devices
    for chunk in shrinking_chunks(guess, {}, devices, WAVES):
        heapq.heapreplace(free_at, free_at[0] + wall(chunk, 1))
    bound = max(sum(true.values()) / devices, *true.values())
    return max(wall(ids, DEVICES_PER_HOST) for ids in parts) / bound, max(free_at) / bound


def write_parts(folder: Path, estimates: dict[str, float]) -> None:
    plan = partition(estimates, 256)
    for number, (part, ids) in enumerate(plan.parts.items()):
        results, now = [], 0.0
        for id in ids:
            facts = {
                "status": Status.PASSED,
                "start_s": now,
                "duration_s": estimates[id],
                "log": f"logs/{id}",
            }
            step = StepResult(
                name="test",
                attempt=1,
                reason="",
                exit_code=0,
                wait_s=0,
                pool="cuda",
                slots=("0",),
                **facts,
            )
            results.append(
                Result(id=id, file=id, est_time=estimates[id], attempts=1, steps=(step,), **facts)
            )
            now += estimates[id]
        header = {
            "name": "s",
            "run_id": str(number),
            "started": "2026-01-01T00:00:00Z",
            "duration_s": now,
        }
        report = Run(
            part=part,
            plan=plan.fingerprint,
            planned=plan.parts,
            finished=True,
            passed=True,
            results=tuple(results),
            **header,
        )
        (folder / str(number)).mkdir(parents=True)
        (folder / str(number) / "results.json").write_bytes(
            msgspec.json.format(msgspec.json.encode(report), indent=1)
        )
