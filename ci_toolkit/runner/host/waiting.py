"""Waits in line behind other runs: names the holders, and gives up after `lease_timeout`."""

from collections.abc import Collection, Iterable, Sequence

from ci_toolkit.model.errors import HostError
from ci_toolkit.model.events import Emit, Notice
from ci_toolkit.model.job import Pool
from ci_toolkit.runner.host.leases import Leases
from ci_toolkit.runner.scheduler import HOST, LeaseRequest

_REMINDER = 60.0


class WaitingLine:
    def __init__(self, leases: Leases, pools: Iterable[Pool], limit: float, emit: Emit) -> None:
        self._leases = leases
        self._labels = {d.key: f"{p.name} device {d.id}" for p in pools for d in p.devices}
        self._labels[HOST] = "the host"
        self._limit = limit
        self._emit = emit
        self._since: float | None = None
        self._reminded = 0.0

    def wait(self, requests: Sequence[LeaseRequest], held: Collection[str], now: float) -> None:
        """Stand in line for `requests`. `held` names the leases that other runs have."""
        self._leases.join_line(requests)
        if self._since is None:
            self._since, self._reminded = now, now - _REMINDER
        if now - self._since >= self._limit:
            raise HostError(
                f"gave up after {self._limit:g} s of waiting for {self._describe(held)}. "
                "Stop that run, or raise lease_timeout."
            )
        if now - self._reminded >= _REMINDER:
            self._reminded = now
            self._emit(Notice(f"waiting for {self._describe(held)}"))

    def leave(self) -> None:
        self._since = None
        self._leases.leave_line()

    def _describe(self, names: Collection[str]) -> str:
        holders = list(self._leases.holders())
        parts = []
        for name in sorted(names):
            who = ", ".join(str(holder) for holder in holders if name in holder.holds)
            parts.append(f"{self._labels.get(name, name)}, held by {who or 'another run'}")
        return "; ".join(parts)
