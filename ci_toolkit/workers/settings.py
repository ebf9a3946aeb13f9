"""All that the coordinator of a spread lane is told."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from ci_toolkit.inside.masking.mask import Mask
from ci_toolkit.lanes.steps import LaneRun
from ci_toolkit.model.job import Job
from ci_toolkit.partition import Part
from ci_toolkit.plan import PlanRequest
from ci_toolkit.runner.probe_report import RootNames
from ci_toolkit.workers.jobs import ProcessJobs
from ci_toolkit.workers.placement import Placement
from ci_toolkit.workers.rerun import RerunLines

if TYPE_CHECKING:
    from ci_toolkit.reuse.session import ReuseSession

#: The first import of a large library can take far longer than any one test.
_LEAST_IMPORT_LIMIT = 30
#: Given the tests by file, it has the seconds of those files and tests that have a known time.
Times = Callable[[Mapping[str, Sequence[str]]], dict[str, float]]


class Spread(Struct, frozen=True, kw_only=True):
    run: LaneRun
    #: Stands for the lane in the plan. Its result appears only if no file can tell what happened.
    planned: Job
    placement: Placement
    processes: ProcessJobs
    #: Where the pipes must be, if not in the usual temporary folder.
    pipes_under: Path | None
    #: Where the reports go that the controller writes in a container.
    reports_to: Path | None = None
    names: RootNames
    mask: Mask
    estimates: Times
    #: The times in the checkout, which alone may decide the parts.
    durations: Times
    #: Lets workers that need locks start before anything has been collected.
    expected_files: Sequence[str]
    quarantine: tuple[str, ...]
    rerun: RerunLines
    #: Selects among the tests that are collected, by --failed and by reuse.
    request: PlanRequest
    #: Takes the files' traces, and learns which files run only in part.
    passes: "ReuseSession | None" = None
    #: Other parts or Slurm tasks run some of the lane's tests.
    is_part: bool = False
    #: With `split_files`, the part and then the chunk to take from what is collected.
    cuts: tuple[Part, ...] = ()
    #: What selects tests beside pytest's own options, which all parts must agree on.
    selection: str = ""
    #: The device memory of the tests that are known to be large, in megabytes.
    peaks: Mapping[str, float] = {}
    #: Says whether `-n auto` would help, given the most memory that a worker has held.
    could_gain: Callable[[float], bool] = lambda megabytes: False
    #: Says whether a test's file is still there, and still has its name.
    is_defined: Callable[[str], bool] = lambda test: True
    #: Gives the processor time of the containers that have this folder of pipes, if there are any.
    container_cpu: Callable[[Path], float | None] | None = None

    @property
    def forks(self) -> bool:
        return self.processes.forks

    @property
    def import_limit(self) -> float | None:
        limit = self.run.lane.test_timeout
        return limit and max(limit, _LEAST_IMPORT_LIMIT)

    @property
    def tries_devices(self) -> bool:
        """Whether a device on which tests keep failing can be compared with another."""
        pool, run = self.placement.pool, self.run
        can_compare = pool and len(pool.devices) >= 2 * self.placement.width
        return bool(can_compare and run.lane.spread and not run.is_replay)

    @property
    def may_run_again(self) -> bool:
        """Whether a test that has failed by itself, and not by a crash, may get another attempt."""
        has_more = self.placement.needs_whole_pool_worker or self.tries_devices
        return self.run.lane.enable_retry or has_more

    @property
    def selects(self) -> bool:
        """Whether some of the tests that pytest has selected may be left out."""
        return bool(self.cuts or self.request.failed_tests or self.request.decide)
