"""Gives each running step a range of ports that no other step on the host has."""

from collections.abc import Sequence
from typing import NamedTuple

from ci_toolkit.model.errors import HostError
from ci_toolkit.runner.host.leases import Holder, Leases

PORTS_PER_RANGE = 100
#: Those outside Linux's ephemeral range (32768-60999) come first.
_FIRST_PORTS = [*range(61000, 65500, 100), *range(30100, 61000, 100), *range(2000, 30100, 100)]


class PortRange(NamedTuple):
    number: int
    first: int
    descriptor: int

    def variables(self) -> dict[str, str]:
        return {
            "CI_SLOT": str(self.number),
            "CI_PORT_BASE": str(self.first),
            "MASTER_PORT": str(self.first + PORTS_PER_RANGE - 1),
        }


def lease_ports(leases: Leases, reserved: Sequence[tuple[int, int]], holder: Holder) -> PortRange:
    for number, first in enumerate(_FIRST_PORTS):
        if any(low < first + PORTS_PER_RANGE and first <= high for low, high in reserved):
            continue
        if (descriptor := leases.port_range(number, holder)) is not None:
            return PortRange(number, first, descriptor)
    raise HostError("no port range is free. Narrow reserved_ports, or run fewer jobs at once.")
