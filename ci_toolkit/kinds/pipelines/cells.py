"""Lays out example x arch x mode, and picks among the cells. Pure."""

from collections.abc import Collection, Mapping, Sequence
from itertools import product
from typing import NamedTuple

from ci_toolkit.model.config import Example, Pipeline, PipelineStep
from ci_toolkit.model.errors import InputError, nearest
from ci_toolkit.partition import Plan, partition_linked


class LaidOutCell(NamedTuple):
    folder: str
    arch: str
    mode: str
    example: Example
    steps: tuple[PipelineStep, ...]
    skip: str | None

    @property
    def id(self) -> str:
        return self.sibling(self.folder)

    @property
    def after(self) -> tuple[str, ...]:
        return () if self.skip else tuple(map(self.sibling, self.example.after))

    def sibling(self, folder: str) -> str:
        return f"{folder}:{self.arch}:{self.mode}"


def lay_out(
    pipeline: Pipeline, examples: Mapping[str, Example], archs: Sequence[str], modes: Sequence[str]
) -> dict[str, LaidOutCell]:
    cells = {}
    for folder, arch, mode in product(
        examples, _narrowed("arch", archs, pipeline.archs), _narrowed("mode", modes, pipeline.modes)
    ):
        example = examples[folder]
        listed = pipeline.steps if example.steps is None else example.steps
        if not listed:
            raise InputError(
                f"{folder} has no steps. Give `steps` in the pipeline or in its own file."
            )
        applying = [step for step in listed if step.modes is None or mode in step.modes]
        steps = tuple(step for step in applying if step.kind != "skip")
        why_idle = next((s.command for s in applying if s.command), "it has no step to run")
        skip = _unsupported(example, arch, mode) or (None if steps else why_idle)
        cell = LaidOutCell(folder, arch, mode, example, steps, skip)
        cells[cell.id] = cell
    while stranded := [(c, id) for c in cells.values() for id in c.after if cells[id].skip]:
        for cell, needed in stranded:
            cells[cell.id] = cell._replace(skip=f"it needs {needed}, which is skipped")
    return cells


def with_needed(cells: Mapping[str, LaidOutCell], ids: Collection[str]) -> dict[str, LaidOutCell]:
    """Those cells, and the ones whose builds they wait for."""
    chosen, fresh = set(ids), set(ids)
    while fresh := {needed for id in fresh for needed in cells[id].after} - chosen:
        chosen |= fresh
    return {id: cell for id, cell in cells.items() if id in chosen}


def split(cells: Mapping[str, LaidOutCell], count: int) -> Plan:
    """Cells that wait for one another stay in one part."""
    estimates = {id: cell.example.est_time for id, cell in cells.items()}
    links = {id: cell.after for id, cell in cells.items()}
    return partition_linked(
        estimates, links, count, [id for id, cell in cells.items() if cell.skip]
    )


def _narrowed(what: str, wanted: Sequence[str], known: Sequence[str]) -> list[str]:
    for name in wanted:
        if name not in known:
            raise InputError(f"the pipeline has no {what} {name!r}. {nearest(name, known)}")
    return list(dict.fromkeys(wanted or known))


def _unsupported(example: Example, arch: str, mode: str) -> str | None:
    for what, name, supported in (("arch", arch, example.archs), ("mode", mode, example.modes)):
        if supported is not None and name not in supported:
            return f"{what} {name} is not supported (only: {', '.join(supported) or 'none'})"
    return None
