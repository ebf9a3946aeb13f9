"""A pipeline's committed file of durations, which has the seconds of each step of each cell."""

from pathlib import Path
from typing import Annotated

import msgspec

from ci_toolkit.kinds.pipelines.examples import find_examples
from ci_toolkit.kinds.pipelines.items import lay_out
from ci_toolkit.model.config import Pipeline, Seconds
from ci_toolkit.model.errors import InputError, UnknownFormat
from ci_toolkit.model.result import Run, Status
from ci_toolkit.partition import Part
from ci_toolkit.repo.paths import shown
from ci_toolkit.repo.reading import read_text
from ci_toolkit.repo.writing import write_whole

FORMAT = 1


class _Versioned(msgspec.Struct):
    format: int


class _Durations(_Versioned):
    steps: dict[str, Annotated[list[Seconds], msgspec.Meta(max_length=1000)]]


def read_step_times(pipeline: Pipeline, root: Path) -> dict[str, list[float]]:
    if not pipeline.durations or not (path := root / pipeline.durations).exists():
        return {}
    text = read_text(path)
    try:
        if (found := msgspec.json.decode(text, type=_Versioned).format) != FORMAT:
            raise UnknownFormat(path, found)
        return msgspec.json.decode(text, type=_Durations).steps
    except msgspec.DecodeError as error:
        raise InputError(
            f"{path} is not a pipeline's durations file: {error}. Name a file that only this "
            "pipeline uses, or delete it and write it again with --store-durations."
        ) from error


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
    times = read_step_times(pipeline, root) | {
        result.id: [step.duration_s for step in result.steps]
        for result in run.results
        if result.status is Status.PASSED
    }
    cells = lay_out(pipeline, find_examples(run.name, pipeline, root), (), ())
    content = _Durations(FORMAT, {id: times[id] for id in sorted(cells) if id in times})
    write_whole(path, msgspec.json.format(msgspec.json.encode(content), indent=1) + b"\n")
    return f"durations: {shown(path, root)}"
