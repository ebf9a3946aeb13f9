"""Keeps steps off a device whose memory is still in use by something that holds no lease.

A vendor's tool may take seconds, so it is asked in a thread, and a device is refused until then.
"""

import math
import threading
from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import NamedTuple

from ci_toolkit.devices import vendor_of
from ci_toolkit.devices.discovery import ToolFailure
from ci_toolkit.model.config import HostRules
from ci_toolkit.model.events import Emit, Notice
from ci_toolkit.model.job import Device

_RECHECK = 0.5
_TRIES = 3
#: Memory comes back some seconds after its process is gone.
_LINGERING = 10.0


class Reading(NamedTuple):
    #: The megabytes in use on each device, by key. NaN where the device does not tell.
    used: dict[str, float]
    #: The devices that have no process, on models where that does not mean free memory.
    only_caching: Collection[str] = ()
    failure: str = ""


def read_memory(backend: str, limit: float) -> Reading:
    vendor = vendor_of(backend)
    try:
        used = vendor.memory()
    except ToolFailure as failure:
        return Reading({}, failure=str(failure))
    try:
        is_any_full = any(megabytes > limit for megabytes in used.values())
        return Reading(used, vendor.only_caching() if is_any_full else ())
    except ToolFailure:
        return Reading(used)


class _Query:
    def __init__(self, read: Callable[[], Reading], now: float) -> None:
        self.began = now
        self.reading: Reading | None = None
        #: Its reading had come when this round began. It is good for this round only.
        self.ready = False
        threading.Thread(target=lambda: setattr(self, "reading", read()), daemon=True).start()


class _Busy(NamedTuple):
    since: float
    checked: float


class MemoryGuard:
    def __init__(
        self, rules: HostRules, emit: Emit, read: Callable[[str, float], Reading] = read_memory
    ) -> None:
        self._rules, self._emit, self._read = rules, emit, read
        self._round = 0.0
        self._queries: dict[str, _Query] = {}
        #: When each device that waits for a reading was asked for. No earlier reading will do.
        self._asked: dict[str, float] = {}
        #: For each backend, when the queries began that have failed in a row.
        self._failures: dict[str, set[float]] = {}
        self._busy: dict[str, _Busy] = {}
        #: Devices that never tell, and those whose memory stays in use with no process.
        self._silent: set[str] = set()
        self._always_used: set[str] = set()
        self._warn_once = cache(lambda text: emit(Notice(text, warning=True)))
        #: Whether this round has refused a device only because its reading had not come.
        self.is_asking = False
        #: Keys of devices whose memory was never freed. The engine takes them from here.
        self.set_aside: list[str] = []
        #: What was in use on each device when it was last checked.
        self.levels: dict[str, float] = {}

    def begin_round(self, now: float) -> list[str]:
        """Returns the devices that were busy only a moment ago."""
        self._round, self.is_asking = now, False
        self._queries = {b: query for b, query in self._queries.items() if not query.ready}
        for query in self._queries.values():
            query.ready = query.reading is not None
        return [key for key, busy in self._busy.items() if now - busy.checked < _RECHECK]

    def is_busy(self, key: str) -> bool:
        return key in self._busy or key in self._asked

    def forget(self, key: str) -> None:
        self._busy.pop(key, None)
        self._asked.pop(key, None)

    def first_busy(self, backend: str, devices: Sequence[Device], now: float) -> Device | None:
        devices = [device for device in devices if device.key not in self._silent]
        if not devices or not self._rules.busy_memory_mb or vendor_of(backend).memory is dict:
            return None
        # A device that is shared is not left out of the round as others are.
        for device in devices:
            if device.key in self._busy and now - self._busy[device.key].checked < _RECHECK:
                return device
        if (reading := self._reading_for(backend, devices)) is None:
            self.is_asking = True
            return devices[0]
        return next((d for d in devices if self._is_full(backend, d, reading, now)), None)

    def _reading_for(self, backend: str, devices: Sequence[Device]) -> Reading | None:
        asked = max(self._asked.setdefault(device.key, self._round) for device in devices)
        query = self._queries.get(backend)
        if query and query.reading and query.ready and query.began >= asked:
            reading = query.reading
            known = all(d.key in reading.used or d.key.startswith("MIG-") for d in devices)
            failed = self._failures.get(backend, set())
            failed = self._failures[backend] = set() if known else {*failed, query.began}
            # While the tool keeps failing, each step waits for only one more try.
            if known or len(failed) >= _TRIES:
                for device in devices:
                    del self._asked[device.key]
                return reading
        elif not query:
            limit = self._rules.busy_memory_mb
            self._queries[backend] = _Query(lambda: self._read(backend, limit), self._round)
        return None

    def _is_full(self, backend: str, device: Device, reading: Reading, now: float) -> bool:
        name, used = f"{backend} device {device.id}", reading.used.get(device.key, math.nan)
        self.levels[device.key] = used
        if math.isnan(used):
            del self.levels[device.key]
            if device.key in reading.used or device.key.startswith("MIG-"):
                self._silent.add(device.key)
            why = reading.failure or "no figure was given for it"
            self._warn_once(f"{name} was used without the check of its memory: {why}.")
        no_process = device.key in reading.only_caching
        if not used > self._rules.busy_memory_mb or (
            no_process and device.key in self._always_used
        ):
            self.forget(device.key)
            return False
        state = f"{name} has {used:.0f} MB in use"
        if device.key not in self._busy:
            self._emit(Notice(f"{state}; waiting for it to be freed"))
        since = self._busy.get(device.key, _Busy(now, now)).since
        self._busy[device.key] = _Busy(since, now)
        if no_process and now - since >= min(self._rules.busy_wait, _LINGERING):
            self._always_used.add(device.key)
            self.forget(device.key)
            self._warn_once(f"{state}, but no process, as is usual on GH200 and GB200. It is used.")
            return False
        if now - since >= self._rules.busy_wait:
            self.set_aside.append(device.key)
            self._warn_once(f"{state} and is set aside. End what uses it, or raise busy_memory_mb.")
        return True
