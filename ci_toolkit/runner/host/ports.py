"""Gives each running step a range of ports that no other step on the host has."""

from collections.abc import Container, Sequence

from ci_toolkit.model.errors import HostError
from ci_toolkit.runner.host.leases import Holder, Leases

PORTS_PER_RANGE = 100
#: Those outside Linux's ephemeral range (32768-60999) come first.
_FIRST_PORTS = [*range(61000, 65500, 100), *range(30100, 61000, 100), *range(2000, 30100, 100)]


def lease_ports(
    leases: Leases, reserved: Sequence[tuple[int, int]], holder: Holder, inherited: Container[str]
) -> tuple[int, dict[str, str]]:
    """The descriptor of a free range, and the variables that name its ports."""
    for number, first in enumerate(_FIRST_PORTS):
        if any(low < first + PORTS_PER_RANGE and first <= high for low, high in reserved):
            continue
        if (descriptor := leases.port_range(number, holder)) is not None:
            last = str(first + PORTS_PER_RANGE - 1)
            variables = {"CI_SLOT": str(number), "CI_PORT_BASE": str(first), "MASTER_PORT": last}
            # torchrun reads its own port from here. Hosts that meet must keep the one they have.
            meets_others = "PET_MASTER_ADDR" in inherited or "PET_RDZV_ENDPOINT" in inherited
            return descriptor, variables | ({} if meets_others else {"PET_MASTER_PORT": last})
    raise HostError("no port range is free. Narrow reserved_ports, or run fewer jobs at once.")
