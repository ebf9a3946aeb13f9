"""All that the coordinator of a spread lane is told."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from ci_toolkit.kinds.lanes.spread.worker import WorkerRequirements
from ci_toolkit.model.config import Lane
from ci_toolkit.model.item import Item
from ci_toolkit.model.job import Job
from ci_toolkit.model.test_ids import file_of
from ci_toolkit.plan import PlanRequest
from ci_toolkit.runner.mask import Mask
from ci_toolkit.runner.probe_report import RootNames


class Spread(Struct, frozen=True, kw_only=True):
    lane: Lane
    #: Stands for the lane in the plan. Its result appears only if no file can tell what happened.
    planned: Job
    workers: int
    #: The whole pool is more than one worker has.
    widens: bool
    #: Makes a job from a worker's id, kind, unusual width and pipes, and the files not to import.
    worker_job: Callable[[str, WorkerRequirements, int | None, Path, Collection[str]], Job]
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
    #: Selects among the tests that are collected, by --failed and by reuse.
    request: PlanRequest
    #: The arguments leave some tests out, of any file.
    narrowed: bool = False

    def items(self, tests: Iterable[str]) -> list[Item]:
        """An item for each file that has some of these tests."""
        by_file: dict[str, list[str]] = {}
        for test in tests:
            by_file.setdefault(file_of(test), []).append(test)
        suite, backend = self.planned.suite, self.planned.backend
        return [
            Item(id=file, path=file, est_time=0, suite=suite, backend=backend, tests=tuple(listed))
            for file, listed in by_file.items()
        ]

    @property
    def interactive(self) -> bool:
        return self.planned.steps[0].interactive
