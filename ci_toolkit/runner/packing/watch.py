"""The memory readings during one step, and the figure that they give for its file. Pure."""

from msgspec import Struct
from msgspec.structs import replace

from ci_toolkit.model.job import Device
from ci_toolkit.model.memory import MemoryProfile, Packing, TestsRun
from ci_toolkit.model.result import Status, StepResult


class MemoryWatch(Struct, kw_only=True):
    packing: Packing
    devices: tuple[Device, ...]
    #: For each device, the lowest and the highest reading. It begins with the starting level.
    lows: dict[str, float]
    highs: dict[str, float] = {}
    shared: bool = False
    #: For a while there were no readings.
    has_gap: bool = False
    #: Some file on its device needed more than its figure, and it may have been this one.
    needs_remeasuring: bool = False

    @property
    def model(self) -> str:
        return self.devices[0].model

    @property
    def known(self) -> MemoryProfile | None:
        return self.packing.figures.get(self.model)

    def see(self, key: str, used: float) -> None:
        self.lows[key] = min(self.lows[key], used)
        self.highs[key] = max(self.highs.get(key, 0), used)

    def figure(
        self, result: StepResult, tests: TestsRun, host_mb: float, at: str
    ) -> MemoryProfile | None:
        """What is now known, if that is news. A file that failed may not have reached its peak."""
        blank = MemoryProfile(model=self.model, peak_mb=None, at=at, digest=self.packing.digest)
        if self.shared and self.needs_remeasuring:
            return replace(self.known or blank, peak_mb=None, at=at)
        if self.shared or result.status not in (Status.PASSED, Status.SKIPPED):
            return None
        facts = {"host_mb": round(host_mb), "device_mb": self.devices[0].memory_mb}
        known = replace(self.known or blank, **tests._asdict(), **facts)
        if len(self.highs) < len(self.devices) or self.has_gap:
            return replace(known, peak_mb=None, at=at) if self.needs_remeasuring else known
        peak = max(self.highs[key] - self.lows[key] for key in self.highs)
        return replace(known, peak_mb=peak, at=at)
