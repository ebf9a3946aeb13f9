"""Says whether a step has room beside others on a device. Pure."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ci_toolkit.model.job import Device
from ci_toolkit.model.memory import RESERVE_MB, Packing


class MemoryUse(NamedTuple):
    """What has been read of a device's memory, in megabytes."""

    #: What was in use before this run's steps started.
    idle: float = 0
    used: float = 0
    #: The readings have stopped coming, or never came.
    unknown: bool = False


def has_room(packing: Packing, device: Device, others: Sequence[Packing], level: MemoryUse) -> bool:
    """A step always has room on an empty device, however large it is."""
    everyone = (packing, *others)
    if len(everyone) > min(one.sharers for one in everyone):
        return False
    if not others:
        return True
    if level.unknown and any(one.declared_mb is None for one in everyone):
        return False
    own, *theirs = (
        math.inf if (mb := one.booking(device.model)) is None else mb for one in everyone
    )
    return max(level.idle + sum(theirs), level.used) + own <= device.memory_mb - RESERVE_MB


def host_need(packing: Packing, device: Device) -> float:
    figure = packing.figures.get(device.model)
    return figure.host_mb if figure else 0
