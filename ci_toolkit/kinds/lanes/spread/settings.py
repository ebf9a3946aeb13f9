"""All that the coordinator of a spread lane is told."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from ci_toolkit.kinds.lanes.spread.outcomes import Needs
from ci_toolkit.model.config import Lane
from ci_toolkit.model.item import Decision
from ci_toolkit.model.job import Job
from ci_toolkit.runner.mask import Mask
from ci_toolkit.runner.probe_report import RootNames


class Spread(Struct, frozen=True, kw_only=True):
    lane: Lane
    #: Stands for the lane in the plan. Its result appears only if no file can tell what happened.
    planned: Job
    workers: int
    #: The whole pool is more than one worker has.
    widens: bool
    #: Makes a job from a worker's id, needs, unusual width and pipes, and the files not to import.
    worker_job: Callable[[str, Needs, int | None, Path, Collection[str]], Job]
    #: Where the pipes must be, if not in the usual temporary folder.
    pipes_under: Path | None
    names: RootNames
    mask: Mask
    #: Given the tests by file, it has the seconds of those files and tests that have a known time.
    estimates: Callable[[Mapping[str, Sequence[str]]], dict[str, float]]
    #: Lets workers that need locks start before anything has been collected.
    expected_files: Sequence[str]
    quarantine: tuple[str, ...]
    rerun: Callable[[Sequence[str]], str]
    #: The tests to run, if not all.
    only: Collection[str] | None = None
    #: Says whether a stored pass holds for a file. None from it means that reuse is off.
    decide: Callable[[str], Decision | None] = lambda file: None
    #: The arguments leave some tests out, of any file.
    narrowed: bool = False

    @property
    def interactive(self) -> bool:
        return self.planned.steps[0].interactive
