"""Says how many workers may share a device, from how often their tests run short. Pure."""

from collections import deque

#: After this many tests in a row without a shortage, more workers are tried again.
_TO_RECOVER = 30


class Throttle:
    """Halves the workers that share each device while most of their tests run short."""

    def __init__(self, sharers: int) -> None:
        self._most = self.sharers = self.fewest = sharers
        self._recent: deque[bool] = deque(maxlen=max(2 * sharers, 8))
        self._streak = 0

    def note(self, ran_short: bool) -> None:
        self._recent.append(ran_short)
        self._streak = 0 if ran_short else self._streak + 1
        # Where only one test fits at a time, all but one of each round fail.
        hopeless = 0.8 * (self.sharers - 1) / self.sharers
        if ran_short and sum(self._recent) >= hopeless * (self._recent.maxlen or 0):
            self.lower(self.sharers // 2)

    def lower(self, sharers: int) -> None:
        self.sharers, self._streak = max(sharers, 1), 0
        self.fewest = min(self.fewest, self.sharers)
        self._recent = deque(maxlen=max(2 * self.sharers, 8))

    @property
    def next_step(self) -> int | None:
        """The larger number to try, once it is time for that."""
        is_due = self._streak >= _TO_RECOVER and self.sharers < self._most
        return min(2 * self.sharers, self._most) if is_due else None

    def recover(self, sharers: int) -> None:
        self.sharers, self._streak = sharers, 0
