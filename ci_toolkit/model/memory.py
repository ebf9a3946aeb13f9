"""What is known about the memory of a file, and how much of a device that books."""

from typing import NamedTuple

from msgspec import Struct

#: Sampling misses short spikes, so a measured peak books this much more.
_MARGIN, _MARGIN_MB = 1.05, 256
#: This much of every device is never booked.
RESERVE_MB = 1024
#: The GPU memory of one CUDA context. PyTorch's own test runner allows as much.
CONTEXT_MB = 850


class TestsRun(NamedTuple):
    """What an attempt at a file has covered. A file may choose its tests by the free memory."""

    #: How many of its tests and subtests skipped themselves.
    skipped: int = 0
    #: A digest of the ids of the others. It is empty if they are not known.
    ran: str = ""


class MemoryProfile(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a file needed while it had its devices alone."""

    #: The device's model.
    model: str
    #: Above the starting level, on the fullest of its devices. None if it must be measured again.
    peak_mb: float | None
    #: When it was measured, in ISO 8601.
    at: str
    #: A digest of the file's content.
    digest: str
    #: The device's size.
    device_mb: float = 0
    host_mb: float = 0
    #: How many of its tests skipped themselves.
    skipped: int = 0
    #: It passes alone and did not while sharing, for another reason than memory.
    alone: bool = False
    #: As in `TestsRun`.
    ran: str = ""


class Packing(Struct, frozen=True, kw_only=True):
    """Lets a step share its devices with other such steps of its run."""

    #: The most steps on one device, this one among them.
    sharers: int
    declared_mb: float | None = None
    #: The measured figures, by the device's model.
    figures: dict[str, MemoryProfile] = {}
    digest: str = ""

    def booking(self, model: str) -> float | None:
        """The megabytes that it books on such a device. None means that it runs alone there."""
        figure = self.figures.get(model)
        if self.sharers == 1 or (figure and figure.alone):
            return None
        if self.declared_mb is not None:
            return self.declared_mb
        if figure is None or figure.peak_mb is None:
            return None
        return figure.peak_mb * _MARGIN + _MARGIN_MB

    def portion(self, model: str, total_mb: float) -> float:
        """How much of such a device it takes, by its memory or by its place among the sharers."""
        booking = self.booking(model)
        if booking is None:
            return 1
        return min(max(booking / max(total_mb - RESERVE_MB, 1), 1 / self.sharers), 1)
