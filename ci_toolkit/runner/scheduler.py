"""Picks the next step and its devices. Pure: no process, no lock file, no clock of its own.

Steps start in rank order. The first that waits for more devices than are free has those
reserved that will be free soonest. Another step may use a reserved device only if it is
expected to be done by then, or if both will have room on it.
"""

import heapq
import math
from bisect import insort
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from ci_toolkit.model.grouping import grouped
from ci_toolkit.model.job import Device, Job, Pool, Step
from ci_toolkit.model.memory import Packing
from ci_toolkit.runner.packing.room import MemoryUse, has_room, host_need

HOST = "host"
ANY_NUMBER = 0


class LeaseRequest(NamedTuple):
    """Asks for a lease on a named thing, which `seats` holders may share."""

    name: str
    seats: int


class ReadyStep(NamedTuple):
    """A step whose predecessors have passed. No two have the same rank."""

    rank: float
    job: Job
    position: int

    @property
    def step(self) -> Step:
        return self.job.steps[self.position]


class StepStart(NamedTuple):
    ready: ReadyStep
    devices: tuple[Device, ...]

    @property
    def device_requests(self) -> list[LeaseRequest]:
        return [LeaseRequest(device.key, self.ready.step.seats) for device in self.devices]


class _Lease(NamedTuple):
    job_id: str
    seats: int
    until: float
    packing: Packing | None = None
    host_mb: float = 0


class _Reservation(NamedTuple):
    keys: Collection[str]
    at: float
    #: The packing of the step that waits.
    packing: Packing | None = None


def host_request(job: Job) -> LeaseRequest:
    return LeaseRequest(HOST, 1 if job.exclusive else ANY_NUMBER)


def lock_requests(job: Job) -> list[LeaseRequest]:
    return [LeaseRequest(f"lock {name}", 1) for name in job.locks]


class Scheduler:
    def __init__(self, pools: Iterable[Pool], limit: int | None = None) -> None:
        self._pools = {pool.name: pool for pool in pools}
        self._usable = {name: list(pool.devices) for name, pool in self._pools.items()}
        self._limit = limit or math.inf
        self._ready: dict[str, list[ReadyStep]] = {name: [] for name in self._pools}
        self._leases: dict[str, list[_Lease]] = {HOST: []}
        self._locked: dict[str, str] = {}
        self._postponed = 0
        #: The jobs that are far enough for those that wait for them.
        self._delivered: set[str] = set()
        #: The jobs that have a place in each group.
        self._groups: dict[str, set[str]] = {}
        #: For packed steps: what is known of each device's memory, and the host's room for them.
        self.levels: dict[str, MemoryUse] = {}
        self.host_mb = math.inf
        #: By pool, the ids of the devices that only a step that names them gets.
        self.reserved: dict[str, Collection[str]] = {}

    def submit(self, ready: ReadyStep) -> None:
        if ready.job.awaited_steps is not None and ready.position >= ready.job.awaited_steps:
            self._delivered.add(ready.job.id)
        insort(self._ready[ready.step.pool], ready, key=lambda other: other.rank)

    def waiting(self) -> Iterator[ReadyStep]:
        return heapq.merge(*self._ready.values(), key=lambda ready: ready.rank)

    def withdraw(self, ready: ReadyStep) -> None:
        queue = self._ready[ready.step.pool]
        del queue[next(n for n, other in enumerate(queue) if other is ready)]

    def postpone(self, ready: ReadyStep) -> None:
        """Send a step to the back, where nothing is kept idle for it."""
        self.withdraw(ready)
        self._postponed += 1
        self.submit(ready._replace(rank=1e9 + self._postponed))

    def retire(self, key: str) -> None:
        for name, devices in self._usable.items():
            self._usable[name] = [device for device in devices if device.key != key]

    def usable(self, pool: str) -> int:
        return len(self._usable[pool])

    def fits(self, step: Step) -> bool:
        """Whether the step could start on an idle host."""
        usable = self._usable[step.pool]
        devices = self._open_to(step, usable, ()) if step.only else usable
        return _pick(self._pools[step.pool], devices, step.width) is not None

    def next(self, now: float, refused: Collection[LeaseRequest] = ()) -> StepStart | None:
        """What should start now. `refused` are the requests that the host has turned down."""
        running = self._leases[HOST]
        head = next(self.waiting(), None)
        if head is None or len(running) >= self._limit:
            return None
        horizon = math.inf
        if head.job.exclusive and running:
            horizon = max(lease.until for lease in running)
        starts = (self._next_in(pool, now, horizon, refused) for pool in self._pools.values())
        return min(filter(None, starts), key=lambda start: start.ready.rank, default=None)

    def started(self, start: StepStart, now: float) -> None:
        job = start.ready.job
        self.withdraw(start.ready)
        if start.ready.step.controller:
            return
        packing, until = start.ready.step.packing, now + start.ready.step.est_time
        host_mb = host_need(packing, start.devices[0]) if packing else 0
        for request in (host_request(job), *start.device_requests):
            lease = _Lease(job.id, request.seats, until, packing, host_mb)
            self._leases.setdefault(request.name, []).append(lease)
        self._locked.update(dict.fromkeys(job.locks, job.id))
        if group := job.group:
            members = self._groups.setdefault(group.name, set())
            if group.steps is None or start.ready.position < group.steps:
                members.add(job.id)
            else:
                members.discard(job.id)

    def ended(self, start: StepStart) -> None:
        if start.ready.step.controller:
            return
        for name in (HOST, *(device.key for device in start.devices)):
            self._leases[name] = [h for h in self._leases[name] if h.job_id != start.ready.job.id]

    def has_delivered(self, job: Job) -> bool:
        """Whether the jobs that wait for this one may start."""
        return job.id in self._delivered

    def finished(self, job: Job, passed: bool) -> None:
        """The job, or this attempt at it, is over."""
        if passed:
            self._delivered.add(job.id)
        if job.group:
            self._groups.get(job.group.name, set()).discard(job.id)
        for name in job.locks:
            if self._locked.get(name) == job.id:
                del self._locked[name]

    def _next_in(
        self, pool: Pool, now: float, horizon: float, refused: Collection[LeaseRequest]
    ) -> StepStart | None:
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
            free = (
                self._with_room(pool, step.packing, refused)
                if step.packing
                else free_for[step.seats]
            )
            free = self._open_to(step, free, refused)
            if reservation and end > reservation.at:
                free = [device for device in free if self._leaves_room(step, device, reservation)]
            if (devices := _pick(pool, free, step.width)) is not None:
                return StepStart(ready, devices)
            reservation = reservation or self._reserve(pool, step, now, refused)
        return None

    def _open_to(
        self, step: Step, devices: list[Device], refused: Collection[LeaseRequest]
    ) -> list[Device]:
        if step.only:
            return [device for device in devices if device.id in step.only]
        barred = self.reserved.get(step.pool, ())
        if step.avoids:
            # It waits for another device of ours, but not for one that another run holds.
            others = [
                device
                for device in self._usable[step.pool]
                if device.id not in step.avoids
                and LeaseRequest(device.key, step.seats) not in refused
            ]
            if _pick(self._pools[step.pool], others, step.width) is not None:
                barred = (*barred, *step.avoids)
        return [device for device in devices if device.id not in barred] if barred else devices

    def _may_start(self, ready: ReadyStep, refused: Collection[LeaseRequest]) -> bool:
        job = ready.job
        if ready.position == 0:
            if job.group and len(self._groups.get(job.group.name, ())) >= job.group.limit:
                return False
            if job.after and not self._delivered.issuperset(job.after):
                return False
        if any(self._locked.get(name, job.id) != job.id for name in job.locks):
            return False
        if refused and any(request in refused for request in lock_requests(job)):
            return False
        return self._available(host_request(job), refused)

    def _available(self, request: LeaseRequest, refused: Collection[LeaseRequest]) -> bool:
        if request in refused:
            return False
        leases = self._leases.get(request.name, ())
        return not leases or all(
            seats == ANY_NUMBER or len(leases) < seats
            for seats in (request.seats, *(lease.seats for lease in leases))
        )

    def _free(self, pool: Pool, seats: int, refused: Collection[LeaseRequest]) -> list[Device]:
        free = [
            d
            for d in self._usable[pool.name]
            if self._available(LeaseRequest(d.key, seats), refused)
        ]
        return free if seats == 1 else sorted(free, key=lambda d: len(self._leases.get(d.key, ())))

    def _any_seat_free(self, pool: Pool, refused: Collection[LeaseRequest]) -> bool:
        keys = (device.key for device in self._usable[pool.name])
        return any(
            self._available(LeaseRequest(key, ANY_NUMBER), refused) or self._takes_sharers(key)
            for key in keys
        )

    def _takes_sharers(self, key: str) -> bool:
        leases = self._leases.get(key, ())
        return all(lease.packing and len(leases) < lease.packing.sharers for lease in leases)

    def _with_room(
        self, pool: Pool, packing: Packing, refused: Collection[LeaseRequest]
    ) -> list[Device]:
        """The devices that have room, emptiest first, since steps on one device slow each other
        down.
        """
        free = [
            device
            for device in self._usable[pool.name]
            if LeaseRequest(device.key, 1) not in refused
            and self._has_room(packing, device, self._leases.get(device.key, ()))
        ]
        return sorted(free, key=lambda device: len(self._leases.get(device.key, ())))

    def _has_room(self, packing: Packing, device: Device, leases: Sequence[_Lease]) -> bool:
        """Whether a step fits beside `leases`, which are all or some of those on the device now."""
        others = [lease.packing for lease in leases if lease.packing]
        if len(others) < len(leases):
            return False
        level, present = self.levels.get(device.key, MemoryUse()), self._leases.get(device.key, ())
        on_host = sum(lease.host_mb for lease in self._leases[HOST])
        if leases is not present:
            level = level._replace(used=0)
            on_host += sum(a.host_mb for a in leases) - sum(a.host_mb for a in present)
        if others and on_host + host_need(packing, device) > self.host_mb:
            return False
        return has_room(packing, device, others, level)

    def _leaves_room(self, step: Step, device: Device, reservation: _Reservation) -> bool:
        """Whether the step that waits can start in its time, though this one is still there."""
        if device.key not in reservation.keys:
            return True
        if not (step.packing and reservation.packing):
            return False
        staying = [a for a in self._leases.get(device.key, ()) if a.until > reservation.at]
        own = _Lease("", 1, math.inf, step.packing, host_need(step.packing, device))
        return self._has_room(reservation.packing, device, [*staying, own])

    def _room_at(self, packing: Packing, device: Device, now: float) -> float:
        """When enough of the steps on a device are expected to have ended."""
        leases = self._leases.get(device.key, ())
        if self._has_room(packing, device, leases):
            return -math.inf
        # It may be now, since the last reading can still show a step that has just ended.
        moments = [now, *sorted(max(lease.until, now) for lease in leases)]
        return next(
            moment
            for moment in moments
            if self._has_room(packing, device, [a for a in leases if a.until > moment])
        )

    def _reserve(
        self, pool: Pool, step: Step, now: float, refused: Collection[LeaseRequest]
    ) -> _Reservation | None:
        """Reserves the devices that will be free soonest.

        Devices that another run holds are left out, since it is not known when that run ends.
        """
        free_at = {}
        for device in self._open_to(step, self._usable[pool.name], refused):
            request = LeaseRequest(device.key, step.seats)
            if step.packing and request not in refused:
                free_at[device] = self._room_at(step.packing, device, now)
            elif self._available(request, refused):
                free_at[device] = -math.inf
            elif request not in refused:
                free_at[device] = max(now, *(lease.until for lease in self._leases[device.key]))
        # Of those free in time, take the last to come free, which leaves idle ones to others.
        latest_first = sorted(free_at, key=lambda device: -free_at[device])
        for moment in sorted(set(free_at.values())):
            in_time = [device for device in latest_first if free_at[device] <= moment]
            if devices := _pick(pool, in_time, step.width):
                return _Reservation({device.key for device in devices}, moment, step.packing)
        return None


def _pick(pool: Pool, free: Sequence[Device], width: int) -> tuple[Device, ...] | None:
    if len(free) < width:
        return None
    if not pool.aligned or width == len(pool.devices):
        return tuple(free[:width])
    blocks = grouped(free, lambda device: int(device.id) // width)
    return next((tuple(block) for block in blocks.values() if len(block) == width), None)
