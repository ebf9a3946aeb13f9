"""Keeps steps off a device whose memory is still in use by something that holds no lease."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ci_toolkit.devices import vendor_of
from ci_toolkit.model.config import HostRules
from ci_toolkit.model.events import Emit, Notice
from ci_toolkit.model.job import Device

_RECHECK = 0.5


class _Busy(NamedTuple):
    since: float
    checked: float


class MemoryGuard:
    def __init__(
        self,
        rules: HostRules,
        emit: Emit,
        read: Callable[[str], dict[str, float]] = lambda backend: vendor_of(backend).memory(),
    ) -> None:
        """`read` gives the megabytes in use on each of a backend's devices, by key."""
        self._rules = rules
        self._emit = emit
        self._read = read
        self._readings: dict[str, dict[str, float]] = {}
        self._unreadable: set[str] = set()
        self._busy: dict[str, _Busy] = {}
        #: Keys of devices whose memory was never freed. The engine takes them from here.
        self.set_aside: list[str] = []

    def begin_round(self, now: float) -> list[str]:
        """Forget the last readings. Returns the devices that were busy only a moment ago."""
        self._readings.clear()
        return [key for key, busy in self._busy.items() if now - busy.checked < _RECHECK]

    def is_busy(self, key: str) -> bool:
        return key in self._busy

    def forget(self, key: str) -> None:
        self._busy.pop(key, None)

    def first_busy(self, backend: str, devices: Iterable[Device], now: float) -> Device | None:
        for device in devices if self._rules.busy_memory_mb else ():
            used = self._used(backend).get(device.key, 0)
            if used > self._rules.busy_memory_mb:
                self._note(device, f"{backend} device {device.id} has {used:.0f} MB in use", now)
                return device
            self.forget(device.key)
        return None

    def _note(self, device: Device, state: str, now: float) -> None:
        if device.key not in self._busy:
            self._emit(Notice(f"{state}; waiting for it to be freed"))
        since = self._busy.get(device.key, _Busy(now, now)).since
        self._busy[device.key] = _Busy(since, now)
        if now - since >= self._rules.busy_wait:
            self.set_aside.append(device.key)
            advice = "End what uses it, or raise busy_memory_mb."
            self._emit(Notice(f"{state} and is set aside. {advice}", warning=True))

    def _used(self, backend: str) -> dict[str, float]:
        if backend not in self._readings and backend not in self._unreadable:
            self._readings[backend] = self._read(backend)
            if not self._readings[backend]:
                self._unreadable.add(backend)
        return self._readings.get(backend, {})
