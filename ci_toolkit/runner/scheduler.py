"""Picks the next step and its devices. Pure: no process, no lock file, no clock of its own.

Steps start in rank order. The first that waits for more devices than are free has those
reserved that will be free soonest. Another step may use a reserved device only if it is
expected to be done by then.
"""

import heapq
import math
from bisect import insort
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from ci_toolkit.model.job import Device, Job, Pool, Step

HOST = "host"
ANY_NUMBER = 0


class Claim(NamedTuple):
    """A hold on a named thing, which `seats` holders may share."""

    name: str
    seats: int


class Ready(NamedTuple):
    """A step whose predecessors have passed. No two have the same rank."""

    rank: float
    job: Job
    position: int

    @property
    def step(self) -> Step:
        return self.job.steps[self.position]


class Start(NamedTuple):
    ready: Ready
    devices: tuple[Device, ...]

    @property
    def device_claims(self) -> list[Claim]:
        return [Claim(device.key, self.ready.step.seats) for device in self.devices]


class _Hold(NamedTuple):
    job_id: str
    seats: int
    until: float


class _Reservation(NamedTuple):
    keys: Collection[str]
    at: float


def host_claim(job: Job) -> Claim:
    return Claim(HOST, 1 if job.exclusive else ANY_NUMBER)


def lock_claims(job: Job) -> list[Claim]:
    return [Claim(f"lock {name}", 1) for name in job.locks]


class Scheduler:
    def __init__(self, pools: Iterable[Pool], limit: int | None = None) -> None:
        self._pools = {pool.name: pool for pool in pools}
        self._usable = {name: list(pool.devices) for name, pool in self._pools.items()}
        self._limit = limit or math.inf
        self._ready: dict[str, list[Ready]] = {name: [] for name in self._pools}
        self._holds: dict[str, list[_Hold]] = {HOST: []}
        self._locked: dict[str, str] = {}
        self._postponed = 0
        self._built: set[str] = set()
        #: For each mode, the cells that have begun and have yet to run.
        self._ahead: dict[str, set[str]] = {}

    def submit(self, ready: Ready) -> None:
        if ready.position >= ready.job.build_steps:
            self._built.add(ready.job.id)
        insort(self._ready[ready.step.pool], ready, key=lambda other: other.rank)

    def waiting(self) -> Iterator[Ready]:
        return heapq.merge(*self._ready.values(), key=lambda ready: ready.rank)

    def withdraw(self, ready: Ready) -> None:
        queue = self._ready[ready.step.pool]
        del queue[next(n for n, other in enumerate(queue) if other is ready)]

    def postpone(self, ready: Ready) -> None:
        """Send a step to the back, where nothing is kept idle for it."""
        self.withdraw(ready)
        self._postponed += 1
        self.submit(ready._replace(rank=1e9 + self._postponed))

    def retire(self, key: str) -> None:
        for name, devices in self._usable.items():
            self._usable[name] = [device for device in devices if device.key != key]

    def fits(self, step: Step) -> bool:
        """Whether the step could start on an idle host."""
        return _pick(self._pools[step.pool], self._usable[step.pool], step.width) is not None

    def next(self, now: float, refused: Collection[Claim] = ()) -> Start | None:
        """What should start now. `refused` are the claims that the host has turned down."""
        running = self._holds[HOST]
        head = next(self.waiting(), None)
        if head is None or len(running) >= self._limit:
            return None
        horizon = math.inf
        if head.job.exclusive and running:
            horizon = max(hold.until for hold in running)
        starts = (self._next_in(pool, now, horizon, refused) for pool in self._pools.values())
        return min(filter(None, starts), key=lambda start: start.ready.rank, default=None)

    def started(self, start: Start, now: float) -> None:
        job = start.ready.job
        self.withdraw(start.ready)
        for claim in (host_claim(job), *start.device_claims):
            hold = _Hold(job.id, claim.seats, now + start.ready.step.est_time)
            self._holds.setdefault(claim.name, []).append(hold)
        self._locked.update(dict.fromkeys(job.locks, job.id))
        if job.cell and start.ready.position == 0:
            self._ahead.setdefault(job.cell.mode, set()).add(job.id)
        if job.cell and start.ready.position >= job.build_steps:
            self._ahead[job.cell.mode].discard(job.id)

    def ended(self, start: Start) -> None:
        for name in (HOST, *(device.key for device in start.devices)):
            self._holds[name] = [h for h in self._holds[name] if h.job_id != start.ready.job.id]

    def is_built(self, job: Job) -> bool:
        return job.id in self._built

    def finished(self, job: Job, passed: bool) -> None:
        """The job, or this attempt at it, is over."""
        if passed:
            self._built.add(job.id)
        if job.cell:
            self._ahead.get(job.cell.mode, set()).discard(job.id)
        for name in job.locks:
            if self._locked.get(name) == job.id:
                del self._locked[name]

    def _next_in(
        self, pool: Pool, now: float, horizon: float, refused: Collection[Claim]
    ) -> Start | None:
        free_for: dict[int, list[Device]] = {}
        reservation = None
        for ready in self._ready[pool.name]:
            step = ready.step
            if step.seats not in free_for:
                free_for[step.seats] = self._free(pool, step.seats, refused)
                if not free_for[step.seats] and not self._any_seat_free(pool, refused):
                    return None
            end = now + step.est_time
            if end > horizon or not self._may_start(ready, refused):
                continue
            free = free_for[step.seats]
            if reservation and end > reservation.at:
                free = [device for device in free if device.key not in reservation.keys]
            if (devices := _pick(pool, free, step.width)) is not None:
                return Start(ready, devices)
            reservation = reservation or self._reserve(pool, step, now, refused)
        return None

    def _may_start(self, ready: Ready, refused: Collection[Claim]) -> bool:
        job = ready.job
        if (cell := job.cell) and ready.position == 0:
            if cell.ahead and len(self._ahead.get(cell.mode, ())) >= cell.ahead:
                return False
            if not self._built.issuperset(cell.after):
                return False
        if any(self._locked.get(name, job.id) != job.id for name in job.locks):
            return False
        if refused and any(claim in refused for claim in lock_claims(job)):
            return False
        return self._available(host_claim(job), refused)

    def _available(self, claim: Claim, refused: Collection[Claim]) -> bool:
        if claim in refused:
            return False
        holds = self._holds.get(claim.name, ())
        return not holds or all(
            seats == ANY_NUMBER or len(holds) < seats
            for seats in (claim.seats, *(hold.seats for hold in holds))
        )

    def _free(self, pool: Pool, seats: int, refused: Collection[Claim]) -> list[Device]:
        free = [d for d in self._usable[pool.name] if self._available(Claim(d.key, seats), refused)]
        return free if seats == 1 else sorted(free, key=lambda d: len(self._holds.get(d.key, ())))

    def _any_seat_free(self, pool: Pool, refused: Collection[Claim]) -> bool:
        keys = (device.key for device in self._usable[pool.name])
        return any(self._available(Claim(key, ANY_NUMBER), refused) for key in keys)

    def _reserve(
        self, pool: Pool, step: Step, now: float, refused: Collection[Claim]
    ) -> _Reservation | None:
        """Nothing is reserved where another run is in the way: its end cannot be foreseen."""
        free_at = {}
        for device in self._usable[pool.name]:
            claim = Claim(device.key, step.seats)
            if self._available(claim, refused):
                free_at[device] = -math.inf
            elif claim not in refused:
                free_at[device] = max(now, *(hold.until for hold in self._holds[device.key]))
        # Of those free in time, take the last to come free, which leaves idle ones to others.
        latest_first = sorted(free_at, key=lambda device: -free_at[device])
        for moment in sorted(set(free_at.values())):
            in_time = [device for device in latest_first if free_at[device] <= moment]
            if devices := _pick(pool, in_time, step.width):
                return _Reservation({device.key for device in devices}, moment)
        return None


def _pick(pool: Pool, free: Sequence[Device], width: int) -> tuple[Device, ...] | None:
    if len(free) < width:
        return None
    if not pool.aligned or width == len(pool.devices):
        return tuple(free[:width])
    blocks: dict[int, list[Device]] = {}
    for device in free:
        blocks.setdefault(int(device.id) // width, []).append(device)
    return next((tuple(block) for block in blocks.values() if len(block) == width), None)
