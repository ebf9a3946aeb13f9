"""Decides how many workers a spread lane has, and whether they share devices."""

import os
from typing import NamedTuple

from ci_toolkit.devices.discovery import ToolFailure
from ci_toolkit.devices.host_limits import available_mb, cpu_count
from ci_toolkit.devices.pools import DevicePools
from ci_toolkit.lanes.commands import given_paths, last_value, workers_asked
from ci_toolkit.lanes.steps import LaneRun, backend_of
from ci_toolkit.model.config import Config
from ci_toolkit.model.job import Pool
from ci_toolkit.model.memory import CONTEXT_MB, RESERVE_MB
from ci_toolkit.model.test_ids import file_of

#: What `-n auto` expects a worker to need of the host, with a device and without, and of a device.
_HOST_MB_WITH_A_DEVICE, _HOST_MB, _DEVICE_MB = 2048, 512, CONTEXT_MB + 1024
#: The size of a device that does not tell its own, on which no test ever waits for room.
_UNLIMITED_MB = 1e9
_UNREAD = "workers share there without knowing whether their tests fit"


class Placement(NamedTuple):
    backend: str
    #: None if the workers run on the cores.
    pool: Pool | None
    #: The usual devices of each worker, and the number of workers.
    width: int
    workers: int
    #: The most workers on one device.
    sharers: int = 1
    #: The numbers of devices that one process can have, in ascending order.
    widths: tuple[int, ...] = (1,)
    #: Whether the user has said how many workers there are to be.
    was_asked: bool = False
    #: Why there are fewer than that.
    why_fewer: str = ""
    #: With `-n auto`, `workers` is the most, and they are started as they pay.
    grows: bool = False
    #: Each file is traced in a process of its own.
    isolates: bool = False

    @property
    def is_single(self) -> bool:
        """The one worker is then a plain pytest session, and needs no controller."""
        return self.workers == 1 and not self.isolates

    @property
    def shares(self) -> bool:
        return self.sharers > 1

    @property
    def fewest(self) -> int:
        """How many workers start in any case: one for each device, if they grow."""
        return self.workers_of(self.width) if self.grows else self.workers

    @property
    def needs_whole_pool_worker(self) -> bool:
        """Whether a last worker with the whole pool would have more than the others had."""
        return self.shares or self.widths[-1] > self.width

    def workers_of(self, width: int) -> int:
        """How many workers can have this many devices to themselves at once."""
        return min(len(self.pool.devices) // width, self.workers) if self.pool else 1

    def describe(self) -> str:
        where = f"with {self.width} {self.backend} device(s){'' if self.is_single else ' each'}"
        if not self.pool:
            where = "on the cores, with no accelerator"
        elif self.shares:
            where = f"sharing {len(self.pool.devices)} {self.backend} device(s)"
        who = "1 pytest process" if self.is_single else f"{self.workers} pytest worker(s)"
        who = f"up to {who}" if self.fewest < self.workers else who
        return f"{who} {where}" + (self.why_fewer and f", {self.why_fewer}")


def place(run: LaneRun, config: Config, pools: DevicePools) -> Placement:
    lane, backend, width = run.lane, backend_of(run.lane, config, pools), run.lane.width
    takes_all = not lane.spread and lane.devices == "all"
    pool = pools.devices(backend, None if takes_all else width, lane.allow_cpu, f"lane {run.name}")
    if not lane.spread:
        width = (len(pool.devices) if takes_all else width) if pool else 1
        return Placement(backend, pool, width, 1, widths=(width,), was_asked=True)
    words = [*lane.args, *run.pytest_args]
    asked = workers_asked(words)
    asked = 1 if asked == 0 else asked or ("auto" if lane.pack_by_memory else None)
    most = 1 if run.is_replay else lane.jobs or 4096
    if asked and (cap := last_value(words, "--maxprocesses") or "").isdecimal():
        most = min(most, int(cap) or most)
    wanted = asked if isinstance(asked, int) else 0
    grows = False
    if asked == "auto":
        given = {**os.environ, **lane.env}.get("PYTEST_XDIST_AUTO_NUM_WORKERS", "")
        room = int(available_mb() // (_HOST_MB_WITH_A_DEVICE if pool else _HOST_MB))
        wanted = max(int(given) if given.isdecimal() else min(cpu_count(), room), 1)
        grows = not given.isdecimal()
    if not pool:
        usual = 1 if _names_one_file(run, config) else cpu_count()
        workers = min(wanted if asked else lane.jobs or usual, most)
        return Placement(backend, None, 1, workers, was_asked=bool(asked), grows=grows)
    places, vendor = len(pool.devices) // width, pools.vendor(backend)
    # A process can use only one MIG instance.
    widest = width if pool.devices[-1].id.startswith("MIG-") else len(pool.devices)
    widths = tuple(n for n in range(width, widest) if n in (vendor.block_sizes or [n]))
    if 1 in (asked, lane.jobs) and not isinstance(lane.devices, int):  # As plain pytest would.
        return Placement(backend, pool, widest, 1, widths=(widest,), was_asked=True)
    wanted = min(wanted if isinstance(asked, int) else max(wanted, places), most)
    alone = Placement(backend, pool, width, min(wanted, places), 1, (*widths, widest), bool(asked))
    if wanted <= places:
        return alone
    if why_not := why_not_shared(alone, run, pools):
        return alone._replace(why_fewer=f"since {why_not}")
    pool = pools.with_sizes(backend, _UNLIMITED_MB, _UNREAD)
    usable = min(device.memory_mb for device in pool.devices) - RESERVE_MB
    fitting = max(int(usable // (_DEVICE_MB if asked == "auto" else CONTEXT_MB)), 1)
    needed = -(-wanted // places)
    sharers = min(needed, fitting, lane.jobs_per_device or needed)
    why_fewer = "as no more fit in the device's memory" if sharers == fitting < needed else ""
    workers = min(wanted, sharers * places)
    return alone._replace(
        pool=pool, workers=workers, sharers=sharers, why_fewer=why_fewer, grows=grows
    )


def _names_one_file(run: LaneRun, config: Config) -> bool:
    """Whoever runs one file, and asks for no workers, expects what plain pytest does with it."""
    folder = config.root / run.lane.cwd
    files = set(map(file_of, given_paths(run.pytest_args, str(folder))))
    return len(files) == 1 and not run.lane.tests and (folder / files.pop()).is_file()


def why_not_shared(placement: Placement, run: LaneRun, pools: DevicePools) -> str:
    """The empty string if several workers could use each device."""
    backend, vendor = placement.backend, pools.vendor(placement.backend)
    if not (placement.pool and vendor.can_share(placement.pool.devices)):
        mode = "" if vendor.block_sizes else " in exclusive compute mode"
        return f"a {backend} device{mode} takes only one process"
    if run.lane.container and vendor.node and not vendor.opens_all_nodes:
        return f"a {backend} device takes only one container"
    return ""


def could_gain(placement: Placement, run: LaneRun, pools: DevicePools, peak_mb: float) -> bool:
    """Whether `-n auto` would start more workers, for tests that need this much at most."""
    if placement.was_asked or run.lane.jobs or not placement.pool:
        return False
    if cpu_count() < 2 * placement.workers or why_not_shared(placement, run, pools):
        return False
    try:
        sizes = pools.vendor(placement.backend).sizes().values()
    except ToolFailure:
        return False
    return all(peak_mb < size.memory_mb / 2 for size in sizes if size.memory_mb)
