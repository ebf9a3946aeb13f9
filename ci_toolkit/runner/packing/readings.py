"""The readings of one device's memory during a run."""

import math

from ci_toolkit.runner.packing.sampler import STALE

#: The results keep no more points than this for a device.
_MOST_POINTS = 1000


class Readings:
    def __init__(self) -> None:
        self.lowest = math.inf
        self.at = -math.inf
        #: (seconds, megabytes), each the highest reading since the point before.
        self.points: list[tuple[float, float]] = []
        self._spacing = 0.0
        self._highest = 0.0

    def add(self, now: float, used: float) -> None:
        self.at = now
        self.lowest, self._highest = min(self.lowest, used), max(self._highest, used)
        if not self.points or now - self.points[-1][0] >= self._spacing:
            self.points.append((round(now, 2), self._highest))
            self._highest = 0
        if len(self.points) >= _MOST_POINTS:
            pairs = zip(self.points[::2], self.points[1::2], strict=True)
            self.points = [(later, max(one, other)) for (_, one), (later, other) in pairs]
            self._spacing = (now - self.points[0][0]) / len(self.points)

    def is_fresh(self, now: float) -> bool:
        return now - self.at <= STALE
