"""Asks the host whether a step may start: are its leases free, and are its devices clean?"""

import os
from collections.abc import Mapping

from msgspec import Struct

from ci_toolkit.devices import vendor_of
from ci_toolkit.model.config import HostRules
from ci_toolkit.model.errors import HostError
from ci_toolkit.model.events import Emit, Notice
from ci_toolkit.model.job import Job, Pool
from ci_toolkit.runner.host.leases import PORTS_PER_SLOT, Holder, Leases, release
from ci_toolkit.runner.scheduler import HOST, Claim, Start, host_claim, lock_claims

_MEMORY_RECHECK = 0.5
_REMINDER = 60.0


class Grant(Struct, frozen=True):
    #: The step's own leases, and then its job's, which outlive it.
    descriptors: list[int]
    job_descriptors: list[int]
    env: dict[str, str]


class Admission:
    def __init__(
        self, pools: Mapping[str, Pool], rules: HostRules, env: Mapping[str, str], emit: Emit
    ) -> None:
        self._pools = pools
        self._rules = rules
        self._env = env
        self._emit = emit
        self._leases = Leases(env)
        self._job_locks: dict[str, list[int]] = {}
        self._memory: dict[str, dict[str, float]] = {}
        self._cannot_tell: set[str] = set()
        #: For a device with memory in use: when that was first and last seen.
        self._dirty: dict[str, tuple[float, float]] = {}
        self._waiting_since: float | None = None
        self._reminded = 0.0
        #: Keys of devices that never came clean; the engine takes them from here.
        self.set_aside: list[str] = []

    def begin_round(self, now: float) -> set[Claim]:
        """Forget the last readings. Returns the claims that are not worth trying yet."""
        self._memory.clear()
        recent = (key for key, (_, seen) in self._dirty.items() if now - seen < _MEMORY_RECHECK)
        return {Claim(key, 1) for key in recent}

    def admit(self, start: Start, now: float) -> Grant | Claim:
        """All that the step must hold, or the claim that stands in its way."""
        job = start.ready.job
        begun = job.id in self._job_locks
        locks = self._job_locks[job.id] if begun else self._leases.acquire(lock_claims(job))
        if isinstance(locks, Claim):
            return locks
        # A job that holds locks does not queue: the one ahead may be waiting for those.
        own = self._leases.acquire(self._step_claims(start), in_turn=not (begun and locks))
        if isinstance(own, Claim):
            self._dirty.pop(own.name, None)  # Its memory is its holder's business.
        elif dirty := self._first_dirty(start, now):
            release(own)
            own = dirty
        if isinstance(own, Claim):
            release([] if begun else locks)
            return own
        self._job_locks[job.id] = locks
        self.stop_waiting()
        return self._grant(start, own, locks)

    def unlock(self, job: Job) -> None:
        release(self._job_locks.pop(job.id, ()))

    def wait_for(self, start: Start, refused: set[Claim], now: float) -> None:
        """Nothing runs, and other runs hold what `start` needs: get in line, and say so."""
        foreign = {claim.name for claim in refused} - self._dirty.keys()
        if not foreign:
            return
        self._leases.join_line([*lock_claims(start.ready.job), *self._step_claims(start)])
        if self._waiting_since is None:
            self._waiting_since, self._reminded = now, now - _REMINDER
        if now - self._waiting_since >= self._rules.lease_timeout:
            raise HostError(
                f"gave up after {self._rules.lease_timeout:g} s of waiting for "
                f"{self._describe(foreign)}. Stop that run, or raise lease_timeout."
            )
        if now - self._reminded >= _REMINDER:
            self._reminded = now
            self._emit(Notice(f"waiting for {self._describe(foreign)}"))

    def stop_waiting(self) -> None:
        self._waiting_since = None
        self._leases.leave_line()

    def close(self) -> None:
        self.stop_waiting()
        while self._job_locks:
            release(self._job_locks.popitem()[1])

    def _step_claims(self, start: Start) -> list[Claim]:
        leased = self._pools[start.ready.step.pool].backend is not None
        return [host_claim(start.ready.job), *(start.device_claims if leased else ())]

    def _grant(self, start: Start, own: list[int], locks: list[int]) -> Grant:
        job = start.ready.job
        claims = [*self._step_claims(start), *lock_claims(job)]
        user = self._env.get("USER") or str(os.getuid())
        holder = Holder(pid=os.getpid(), user=user, job=job.id, holds=tuple(c.name for c in claims))
        try:
            slot = self._leases.slot(self._rules.reserved_ports, holder)
        except HostError:
            release(own)
            raise
        env = {
            "CI_SLOT": str(slot.number),
            "CI_PORT_BASE": str(slot.port_base),
            "MASTER_PORT": str(slot.port_base + PORTS_PER_SLOT - 1),
            **self._leases.for_nested_run(claims),
        }
        return Grant([*own, slot.descriptor], locks, env)

    def _first_dirty(self, start: Start, now: float) -> Claim | None:
        backend = self._pools[start.ready.step.pool].backend
        if not (backend and self._rules.busy_memory_mb and start.ready.step.seats == 1):
            return None
        for device in start.devices:
            ours = device.key in self._leases.inherited
            used = 0 if ours else self._memory_used(backend).get(device.key, 0)
            if used <= self._rules.busy_memory_mb:
                self._dirty.pop(device.key, None)
                continue
            state = f"{backend} device {device.id} has {used:.0f} MB in use"
            if device.key not in self._dirty:
                self._emit(Notice(f"{state}; waiting for it to be freed"))
            since = self._dirty.get(device.key, (now, now))[0]
            self._dirty[device.key] = (since, now)
            if now - since >= self._rules.busy_wait:
                self.set_aside.append(device.key)
                advice = "End what uses it, or raise busy_memory_mb."
                self._emit(Notice(f"{state} and is set aside. {advice}", warning=True))
            return Claim(device.key, 1)
        return None

    def _memory_used(self, backend: str) -> dict[str, float]:
        if backend not in self._memory and backend not in self._cannot_tell:
            self._memory[backend] = vendor_of(backend).memory()
            if not self._memory[backend]:
                self._cannot_tell.add(backend)
        return self._memory.get(backend, {})

    def _describe(self, names: set[str]) -> str:
        labels = {d.key: f"{p.name} device {d.id}" for p in self._pools.values() for d in p.devices}
        labels[HOST] = "the host"
        holders = list(self._leases.holders())
        parts = []
        for name in sorted(names):
            who = ", ".join(str(holder) for holder in holders if name in holder.holds)
            parts.append(f"{labels.get(name, name)}, held by {who or 'another run'}")
        return "; ".join(parts)
