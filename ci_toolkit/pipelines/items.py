"""Lays out example x arch x mode as cells, and makes an item of each. Pure."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from ci_toolkit.model.config import Example, Pipeline, PipelineStep
from ci_toolkit.model.errors import InputError, nearest
from ci_toolkit.model.item import Item
from ci_toolkit.model.result import Cause, Reason
from ci_toolkit.pipelines.examples import find_examples
from ci_toolkit.repo.durations import read_step_times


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
    name: str, pipeline: Pipeline, root: Path, archs: Sequence[str] = (), modes: Sequence[str] = ()
) -> dict[str, LaidOutCell]:
    cells, examples = {}, find_examples(name, pipeline, root)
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


def cell_items(
    name: str, pipeline: Pipeline, root: Path, cells: dict[str, LaidOutCell], skip: Reason | None
) -> list[Item]:
    """`skip` says why the whole pipeline need not run."""
    durations = read_step_times(root / pipeline.durations) if pipeline.durations else {}

    def item(cell: LaidOutCell) -> Item:
        times, estimate = tuple(durations.get(cell.id, ())), cell.example.est_time
        # Times that were stored before a step was added or removed do not count.
        measured = bool(times) and len(times) == len(cell.steps)
        return Item(
            id=cell.id,
            path=cell.folder,
            est_time=round(sum(times), 3) if measured else estimate,
            suite=name,
            backend=cell.mode,
            step_times=times if measured else tuple(estimate / len(cell.steps) for _ in cell.steps),
            measured=measured,
            after=cell.after,
            skip=skip or (Reason(Cause.UNSUPPORTED, cell.skip) if cell.skip else None),
            weightless=bool(cell.skip),
        )

    return [item(cell) for cell in cells.values()]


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
