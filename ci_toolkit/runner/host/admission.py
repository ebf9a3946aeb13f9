"""Gets a step all that it must lease from the host, or none of it."""

import os
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from ci_toolkit.model.config import HostRules
from ci_toolkit.model.errors import HostError
from ci_toolkit.model.events import Emit
from ci_toolkit.model.job import Job, Pool
from ci_toolkit.runner.host.busy_devices import MemoryGuard
from ci_toolkit.runner.host.leases import Holder, Leases, release
from ci_toolkit.runner.host.ports import lease_ports
from ci_toolkit.runner.host.waiting import WaitingLine
from ci_toolkit.runner.scheduler import (
    ANY_NUMBER,
    LeaseRequest,
    StepStart,
    host_request,
    lock_requests,
)


class StepLeases(Struct, frozen=True):
    descriptors: list[int]
    #: The job's locks, which outlive the step.
    job_descriptors: list[int]
    env: dict[str, str]
    #: The variables of a range of ports for each of the step's shares.
    share_ports: Sequence[dict[str, str]] = ()


class Admission:
    def __init__(
        self,
        pools: Mapping[str, Pool],
        rules: HostRules,
        env: Mapping[str, str],
        memory: MemoryGuard,
        emit: Emit,
    ) -> None:
        self._pools, self._env = pools, env
        self._reserved_ports = rules.reserved_ports
        self._user = env.get("USER") or str(os.getuid())
        self._memory = memory
        self._leases = Leases(env)
        self._line = WaitingLine(self._leases, pools.values(), rules.lease_timeout, emit)
        self._job_locks: dict[str, list[int]] = {}
        #: For each device, the packed steps on it with the descriptors of each.
        self._packed: dict[str, dict[str, list[int]]] = {}
        #: The devices that a controller holds until the end, so that no other run can have a turn.
        self._kept: set[str] = set()

    def admit(self, start: StepStart, now: float) -> StepLeases | LeaseRequest:
        """The step's leases, or the request that was refused."""
        job = start.ready.job
        begun = job.id in self._job_locks
        locks = self._job_locks[job.id] if begun else self._leases.acquire(lock_requests(job))
        if isinstance(locks, LeaseRequest):
            return locks
        # A job that holds locks does not queue, because the run ahead may be waiting for those.
        own = self._acquire(start, in_turn=not (begun and locks))
        if isinstance(own, LeaseRequest):
            if key := {device.alias: device.key for device in start.devices}.get(own.name):
                own = LeaseRequest(key, start.ready.step.seats)
            # Another run holds this device, so its memory use is expected.
            self._memory.forget(own.name)
        elif busy := self._first_busy(start, now):
            self._leases.give_back(own)
            own = busy
        if isinstance(own, LeaseRequest):
            self._leases.give_back([] if begun else locks)
            return own
        self._job_locks[job.id] = locks
        self.stop_waiting()
        leases = self._with_ports(start, own, locks)
        step = start.ready.step
        shares = step.packing or (step.controller and self._pools[step.pool].backend)
        for device in start.devices if shares else ():
            self._packed.setdefault(device.key, {})[job.id] = leases.descriptors
            self._kept.update([device.key] if step.controller else ())
        return leases

    def ended(self, start: StepStart) -> None:
        for device in start.devices:
            self._packed.get(device.key, {}).pop(start.ready.job.id, None)

    def unlock(self, job: Job) -> None:
        release(self._job_locks.pop(job.id, ()))

    def wait_for(self, start: StepStart, refused: set[LeaseRequest], now: float) -> None:
        """Nothing runs, and `start` was refused. If other runs are the reason, get in line."""
        if held := {request.name for request in refused if not self._memory.is_busy(request.name)}:
            requests = [*lock_requests(start.ready.job), *self._step_requests(start)]
            self._line.wait(requests, held, now)

    def restore(self, descriptors: Iterable[int]) -> list[int]:
        """Take again those of the leases whose files were deleted. Returns these."""
        return self._leases.restore(descriptors)

    def stop_waiting(self) -> None:
        self._line.leave()

    def close(self) -> None:
        self.stop_waiting()
        while self._job_locks:
            release(self._job_locks.popitem()[1])

    def _acquire(self, start: StepStart, in_turn: bool) -> list[int] | LeaseRequest:
        """Packed steps share one lease, so that other runs see one holder, and get their turn."""
        joined = [device.key for device in start.devices if self._packed.get(device.key)]
        joined = [key for key in joined if key not in self._leases.inherited]
        if wanted := [
            key for key in joined if key not in self._kept and self._leases.is_wanted(key)
        ]:
            return LeaseRequest(wanted[0], 1)
        requests = [request for request in self._step_requests(start) if request.name not in joined]
        if isinstance(own := self._leases.acquire(requests, in_turn), LeaseRequest):
            return own
        held = (self._leases.descriptor_of(k, next(iter(self._packed[k].values()))) for k in joined)
        return [*own, *map(self._leases.copy, held)]

    def _step_requests(self, start: StepStart) -> list[LeaseRequest]:
        leased = self._pools[start.ready.step.pool].backend is not None
        # An alias is shared, since two containers may give one index to different devices.
        aliases = [
            LeaseRequest(device.alias, ANY_NUMBER) for device in start.devices if device.alias
        ]
        return [
            *([] if start.ready.step.controller else [host_request(start.ready.job)]),
            *([*start.device_requests, *aliases] if leased else ()),
        ]

    def _first_busy(self, start: StepStart, now: float) -> LeaseRequest | None:
        pool, seats = self._pools[start.ready.step.pool], start.ready.step.seats
        if not pool.backend or not pool.on_host:
            return None
        # The job that this run is nested in, or one that shares a device, may well be using it.
        devices = [
            device
            for device in start.devices
            if device.key not in self._leases.inherited
            and not self._packed.get(device.key)
            and not self._leases.has_sharer(LeaseRequest(device.key, seats))
        ]
        busy = self._memory.first_busy(pool.backend, devices, now)
        return LeaseRequest(busy.key, seats) if busy else None

    def _with_ports(self, start: StepStart, own: list[int], locks: list[int]) -> StepLeases:
        job = start.ready.job
        requests = [*self._step_requests(start), *lock_requests(job)]
        names = tuple(request.name for request in requests)
        holder = Holder(pid=os.getpid(), user=self._user, job=job.id, holds=names)
        ports, env = [], {**self._env, **start.ready.step.env}
        try:
            for _ in range(start.ready.step.shares):
                descriptor, variables = lease_ports(self._leases, self._reserved_ports, holder, env)
                own.append(descriptor)
                ports.append(variables)
        except HostError:
            self._leases.give_back(own)
            raise
        return StepLeases(own, locks, ports[0] | self._leases.for_nested_run(requests), ports)
