"""Stores a pipeline's measured times in its file of durations."""

from pathlib import Path

from ci_toolkit.model.config import Pipeline
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.result import Run, Status
from ci_toolkit.partition import Part
from ci_toolkit.pipelines.items import lay_out
from ci_toolkit.repo.durations import read_step_times, with_step_times
from ci_toolkit.repo.paths import shown
from ci_toolkit.repo.writing import write_whole


def check_can_store(name: str, pipeline: Pipeline, root: Path, part: Part) -> None:
    """Refuses --store-durations before the run, and not after it."""
    _durations_path(name, pipeline, root)
    if part.count > 1:
        raise InputError(
            "the durations file decides the parts, so one part must not change it. "
            "Run all the parts, and then `ci-toolkit merge --store-durations`."
        )


def _durations_path(name: str, pipeline: Pipeline, root: Path) -> Path:
    if not pipeline.durations:
        raise InputError(
            f"pipeline {name} names no file to store its times in. "
            f'Add durations = "{name}.durations.json" to its table.'
        )
    return root / pipeline.durations


def store_step_times(pipeline: Pipeline, root: Path, run: Run) -> str:
    """Returns what was done. Cells that did not pass keep their times, unless they are gone."""
    path = _durations_path(run.name, pipeline, root)
    # The times of a run on the CPU fill gaps, and replace none that a device gave.
    stored = read_step_times(path)
    times = {
        result.id: [step.duration_s for step in result.steps]
        for result in run.results
        if result.status is Status.PASSED and not (result.lacked_devices and result.id in stored)
    }
    cells = lay_out(run.name, pipeline, root)
    write_whole(path, with_step_times(path, times, only=cells))
    return f"durations: {shown(path, root)}"
