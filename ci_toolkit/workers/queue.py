"""Decides which test a worker runs next. Pure: no process, and no clock of its own.

Files start longest first. A worker runs its file to the end, in order, unless the file is too long
for one worker's share of the whole. Then a free worker takes the latter half of what is left. A
group of tests that belong together is queued like a file that is never split.

pytest runs the tests of all files with one parameter of a session's fixture, and then with the
next. A file is queued once for each such parameter, and the parameters keep pytest's order.
"""

import math
from collections import deque
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence

from msgspec import Struct

#: A file is too long if it exceeds a worker's share by both of these.
_MARGIN, _MARGIN_SECONDS = 1.05, 0.3
#: The pace of a file's first moments says little about the rest.
_LEAST_OBSERVED = 0.5
#: In a file that is split, a test that takes this much of a share is scheduled by itself.
_LONG_TEST = 0.04
#: To even the end out, a file is split only if it has this many seconds left.
_WORTH_SPLITTING = 2.0


class _File(Struct):
    tests: int = 0
    #: From the durations or the history.
    seconds: float | None = None
    too_long: bool = False
    whole: bool = False
    was_split: bool = False
    started: int = 0
    #: The seconds of the tests that have ended.
    spent: float = 0


class _Piece(Struct, eq=False):
    """Tests of one file that have not started."""

    file: _File
    tests: deque[str]
    seconds: float = 0


class _Everything:
    def __contains__(self, test: object) -> bool:
        return True


class TestQueue:
    __test__ = False

    def __init__(
        self,
        workers: int,
        evens_out: bool = False,
        most_holders: Callable[[str], float] = lambda test: math.inf,
    ) -> None:
        """With `evens_out`, any file is split at the end, so that no worker idles for long.

        `most_holders` says how many workers can have a test's wide fixtures at once.
        """
        self.workers, self._evens_out, self._most_holders = workers, evens_out, most_holders
        self._files: dict[str, _File] = {}
        #: The pieces that no worker has, in the order in which they are given out.
        self._free: deque[_Piece] = deque()
        self._held: dict[Hashable, _Piece] = {}
        #: For each busy worker, the file of its test and when that began.
        self._running: dict[Hashable, tuple[_File, float]] = {}
        #: The seconds of the tests that have ended, those of the longest, and their number.
        self._spent, self._longest, self._ended = 0.0, 0.0, 0

    def fill(
        self,
        tests: Mapping[str, Sequence[str]],
        seconds: Mapping[str, float],
        whole: Container[str] = (),
        parameters: Mapping[str, str] = {},
    ) -> None:
        """`tests` is by file or group. `seconds` has the time of each of those, or of a test."""
        for name in tests.keys() & self._files.keys():
            for test in tests[name]:
                self.add(name, test)
        tests = {name: listed for name, listed in tests.items() if name not in self._files}
        timed = [file for file in tests if file in seconds]
        per_test = sum(seconds[file] for file in timed) / (sum(len(tests[f]) for f in timed) or 1)
        estimates = {file: seconds.get(file, (per_test or 1) * len(tests[file])) for file in tests}
        share = sum(estimates.values()) / self.workers
        pieces: list[_Piece] = []
        for name, own in tests.items():
            file = self._files[name] = _File(len(own), seconds.get(name), whole=name in whole)
            file.too_long = not file.whole and _exceeds(file.seconds or 0, share)
            long = {
                t: seconds[t]
                for t in own
                if file.too_long and seconds.get(t, 0) > _LONG_TEST * share
            }
            file.was_split = bool(long) and len(own) > 1
            pieces += (_Piece(file, deque([test]), time) for test, time in long.items())
            if rest := deque(test for test in own if test not in long):
                pieces.append(_Piece(file, rest, estimates[name] - sum(long.values())))
        pieces.sort(key=lambda piece: -piece.seconds)
        ranks = {key: rank for rank, key in enumerate(dict.fromkeys(parameters.values()))}
        keyed = (piece for piece in pieces if piece.tests[0] in parameters)
        in_order = iter(sorted(keyed, key=lambda piece: ranks[parameters[piece.tests[0]]]))
        self._free += (next(in_order) if p.tests[0] in parameters else p for p in pieces)

    def was_split(self, name: str) -> bool:
        is_cut = any(other.startswith(f"{name}\0") for other in self._files) and self.workers > 1
        return is_cut or (name in self._files and self._files[name].was_split)

    def add(self, name: str, test: str, whole: bool = False) -> None:
        file = self._files.setdefault(name, _File(whole=whole))
        file.tests += 1
        pieces = (*self._held.values(), *reversed(self._free))
        if piece := next((piece for piece in pieces if piece.file is file), None):
            piece.tests.append(test)
        else:
            self._free.append(_Piece(file, deque([test])))

    def take(self, worker: Hashable, collected: Container[str], now: float) -> str | None:
        """The next test for a worker that is free, from among those that it has collected."""
        self._note_end(worker, now)
        piece = self._held.get(worker)
        if not piece or not piece.tests or piece.tests[0] not in collected:
            self.release(worker, now)
            if not (piece := self._new_piece(collected, now)):
                return None
            self._held[worker] = piece
        piece.file.started += 1
        self._running[worker] = (piece.file, now)
        return piece.tests.popleft()

    def claim(self, worker: Hashable, now: float) -> Sequence[str]:
        """Sets tests aside for a worker that has yet to collect them."""
        self.release(worker, now)
        if piece := self._new_piece(_Everything(), now):
            self._held[worker] = piece
        return self.held_by(worker)

    def held_by(self, worker: Hashable) -> Sequence[str]:
        return self._held[worker].tests if worker in self._held else ()

    def hold(self, worker: Hashable, tests: Sequence[str]) -> None:
        """Adds tests that no other worker can have."""
        piece = self._held[worker]
        piece.tests += tests
        piece.file.whole, piece.file.too_long = True, False

    def put_back(self, worker: Hashable, test: str) -> None:
        """The worker cannot start the test that it has just taken."""
        piece = self._held[worker]
        piece.tests.appendleft(test)
        piece.file.started -= 1
        del self._running[worker]

    def remove(self, tests: Container[str]) -> list[str]:
        """Returns those that it had."""
        removed: list[str] = []
        for piece in (*self._free, *self._held.values()):
            removed += (test for test in piece.tests if test in tests)
            piece.tests = deque(test for test in piece.tests if test not in tests)
        self._free = deque(piece for piece in self._free if piece.tests)
        return removed

    def likely_next(self, worker: Hashable) -> str | None:
        pieces = (
            self._held.get(worker),
            self._free[0] if self._free else None,
            *self._held.values(),
        )
        return next((piece.tests[0] for piece in pieces if piece and piece.tests), None)

    def upcoming(self, worker: Hashable) -> Iterator[str]:
        """The tests that the worker holds, and has not started."""
        return iter(self._held[worker].tests)

    def release(self, worker: Hashable, now: float) -> None:
        """What the worker has not started goes to the front, for the next that is free."""
        self._note_end(worker, now)
        if (piece := self._held.pop(worker, None)) and piece.tests:
            self._free.appendleft(piece)

    def demand(self, now: float) -> int:
        """How many more workers could be given a test now."""
        return len(self._free) + sum(len(piece.tests) for piece in self._splittable(now))

    def use_for(self, now: float) -> int:
        """How many workers it could keep busy now, with those that are."""
        busy = {*self._running, *(worker for worker, piece in self._held.items() if piece.tests)}
        return len(busy) + self.demand(now)

    def seconds_left(self, now: float) -> tuple[float, bool]:
        """The time of the tests that have not started, and whether that is from known times.

        The longest test so far is often the first, which has paid for warming up.
        """
        pieces = [piece for piece in (*self._free, *self._held.values()) if piece.tests]
        timed = [(len(p.tests), p.file) for p in pieces if p.file.seconds is not None]
        unknown = sum(len(p.tests) for p in pieces) - sum(count for count, _ in timed)
        pace = (self._spent - self._longest) / max(self._ended - 1, 1)
        left = unknown * pace + sum(n * (file.seconds or 0) / file.tests for n, file in timed)
        # While tests last, those that wait are taken to be like them.
        running = [now - began for _, began in self._running.values()]
        waiting = sum(len(piece.tests) for piece in pieces)
        return max(left, sum(running) * min(waiting, 2)), not unknown

    def has(self, test: str) -> bool:
        return any(test in piece.tests for piece in (*self._free, *self._held.values()))

    def has_tests(self) -> bool:
        return bool(self._free) or any(piece.tests for piece in self._held.values())

    def remove_free(self, keep: Sequence[Container[str]] = ()) -> list[str]:
        """Take out the tests that no worker holds, except those that are in one of `keep`."""
        removed = []
        for piece in self._free:
            gone = {test: None for test in piece.tests if not any(test in own for own in keep)}
            piece.tests = deque(test for test in piece.tests if test not in gone)
            removed += list(gone)
        self._free = deque(piece for piece in self._free if piece.tests)
        return removed

    def _note_end(self, worker: Hashable, now: float) -> None:
        if running := self._running.pop(worker, None):
            file, began = running
            file.spent += now - began
            self._spent += now - began
            self._ended, self._longest = self._ended + 1, max(self._longest, now - began)

    def _new_piece(self, collected: Container[str], now: float) -> _Piece | None:
        free = next((p for p in self._free if any(t in collected for t in p.tests)), None)
        shared = [piece for piece in self._splittable(now) if piece.tests[-1] in collected]
        busiest = max(shared, key=lambda p: len(p.tests) * self._pace(p.file, now), default=None)
        # Whole files that take longer than one of its tests go first, as they cannot fill gaps.
        if busiest and (not free or self._pace(busiest.file, now) > free.seconds):
            busiest.file.was_split = True
            half = [busiest.tests.pop() for _ in range((len(busiest.tests) + 1) // 2)]
            return self._own_part(_Piece(busiest.file, deque(reversed(half))), collected)
        if free:
            self._free.remove(free)
        return free and self._own_part(free, collected)

    def _own_part(self, piece: _Piece, collected: Container[str]) -> _Piece:
        if others := deque(test for test in piece.tests if test not in collected):
            self._free.append(_Piece(piece.file, others))
            piece.tests = deque(test for test in piece.tests if test in collected)
        return piece

    def _splittable(self, now: float) -> Iterator[_Piece]:
        pieces = [piece for piece in self._held.values() if piece.tests]
        # Until every file has started, too little is known about the whole.
        if pieces and not self._free:
            active = {id(file): file for file, _ in self._running.values()}.values()
            ahead = sum(self._projected(file, now) - file.spent for file in active)
            share = (self._spent + ahead) / self.workers
            for file in active:
                observed = not file.whole and self._observed(file, now) >= _LEAST_OBSERVED
                file.too_long |= observed and _exceeds(self._projected(file, now), share)
        long = (piece for piece in pieces if piece.file.too_long or self._holds_up(piece, now))
        return filter(self._has_room_for_another, long)

    def _has_room_for_another(self, piece: _Piece) -> bool:
        holders = sum(other.file is piece.file for other in self._held.values())
        return holders < self._most_holders(piece.tests[0])

    def _holds_up(self, piece: _Piece, now: float) -> bool:
        if not self._evens_out or self._free or piece.file.whole:
            return False
        is_known = self._observed(piece.file, now) >= _LEAST_OBSERVED or piece.file.seconds
        return bool(is_known) and len(piece.tests) * self._pace(piece.file, now) > _WORTH_SPLITTING

    def _observed(self, file: _File, now: float) -> float:
        return file.spent + sum(now - began for own, began in self._running.values() if own is file)

    def _projected(self, file: _File, now: float) -> float:
        observed = self._observed(file, now)
        if file.seconds is not None and observed <= file.seconds:
            return file.seconds
        return observed * file.tests / max(file.started, 1)

    def _pace(self, file: _File, now: float) -> float:
        return self._projected(file, now) / file.tests


def _exceeds(seconds: float, share: float) -> bool:
    return seconds > max(_MARGIN * share, share + _MARGIN_SECONDS)
