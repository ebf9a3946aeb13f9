"""Estimates from the history what packing saves, by trying it out on the scheduler."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ci_toolkit.history import Key, Records
from ci_toolkit.model.config import Settings
from ci_toolkit.model.job import Device, Job, Pool, Step
from ci_toolkit.model.memory import MemoryProfile, Packing
from ci_toolkit.plan.order import longest_first, simulate
from ci_toolkit.suites.packing import most_sharers


class Saving(NamedTuple):
    suite: str
    model: str
    files: int
    alone_s: float
    packed_s: float


def packing_savings(
    figures: Mapping[Key, Sequence[MemoryProfile]],
    records: Records,
    shared: Container[tuple[Key, str]],
    settings: Settings,
) -> list[Saving]:
    """Each file counts with its newest pass alone, or else with its newest pass."""
    groups: dict[tuple[str, str], list[tuple[float, MemoryProfile]]] = {}
    for key, own in figures.items():
        passes = [record for record in records.get(key, ()) if record.status.succeeded]
        passes.sort(key=lambda record: (key, record.run_id) in shared)
        for figure in own if passes else ():
            groups.setdefault((key.suite, figure.model), []).append((passes[0].duration_s, figure))
    savings = []
    for (suite, model), files in sorted(groups.items()):
        packed = _packed_time(files, most_sharers(settings.suite(suite)))
        savings.append(Saving(suite, model, len(files), sum(s for s, _ in files), packed))
    return savings


def _packed_time(files: Sequence[tuple[float, MemoryProfile]], sharers: int) -> float:
    """The wall time of these files, each with its seconds, on one device of their model."""
    model, total = files[0][1].model, max(figure.device_mb for _, figure in files)
    pool = Pool("gpu", (Device("0", "0", model=model, memory_mb=total),))
    step = Step(name="", argv=(), cwd="", timeout=0, pool=pool.name)
    steps = (
        replace(step, est_time=seconds, packing=Packing(sharers=sharers, figures={model: figure}))
        for seconds, figure in files
    )
    jobs = [Job(id=str(n), est_time=own.est_time, steps=(own,)) for n, own in enumerate(steps)]
    return simulate(longest_first(jobs, [pool]), [pool])
