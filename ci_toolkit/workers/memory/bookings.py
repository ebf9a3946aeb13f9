"""Decides whether a worker's next test fits on its device, and learns each test's peak. Pure.

A worker books its context and what it holds, and while it runs a test, that test's peak too. The
test that has waited longest is never overtaken by one that would take its room.

A test's peak includes its wide fixtures. A worker that already holds those needs only the rest, and
goes on while others wait, since its waiting would free nothing.
"""

import math
import statistics
from collections import deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from enum import Enum, auto

from msgspec import Struct

from ci_toolkit.inside.workers.messages import OF_THE_SESSION, Usage
from ci_toolkit.model.job import Device
from ci_toolkit.model.memory import CONTEXT_MB, RESERVE_MB

#: A test is large if it needs this part of its device, and at least this much.
_LARGE_PART, _LARGE_MB = 1 / 40, 512
_MARGIN = 1.01
#: Memory that was given back shows in the readings within this time.
_SETTLING = 1.0

#: The names of the wide fixtures that each test uses.
Uses = Mapping[str, frozenset[str]]


class Answer(Enum):
    START = auto()
    WAIT = auto()
    #: The worker holds memory that it cannot give back, and others need it.
    REPLACE = auto()


class _Card(Struct):
    total: float
    #: The latest reading, the highest, and what was in use before any worker came.
    used: float = 0
    peak: float = 0
    idle: float = math.inf
    #: When a test last ended on the card, or a worker left.
    changed_at: float = 0

    @property
    def above_idle(self) -> float:
        return max(self.used - self.idle, 0)


class Tenant(Struct, eq=False):
    """One worker. The fields below `need` are about its latest test, or else about its start."""

    cards: list[_Card]
    live: float = 0
    held: float = 0
    #: The megabytes of each wide fixture that it has now, and the names of all that it has had.
    fixtures: dict[str, float] = {}
    had_fixtures: set[str] = set()
    #: The worker has run a test, and no counter says what it holds.
    is_opaque: bool = False
    #: Stop this worker to free its memory.
    must_yield: bool = False
    #: Since when the worker has waited, and for how many megabytes.
    waiting: tuple[float, float] | None = None
    #: The megabytes booked for its running test. None between tests.
    need: float | None = None
    test: str = ""
    #: What the test's wide fixtures held before it began.
    inherited: float = 0
    began: float = 0
    had_company: bool = False
    #: The tests that were on its device when it raised an exception, itself among them.
    suspects: set[str] = set()
    least_free: float = math.inf
    #: The device's use above idle when the test began, and the highest such reading since.
    used_before: float = 0
    used_at_most: float | None = None
    readings: int = 0

    @property
    def was_full(self) -> bool:
        return self.least_free < RESERVE_MB

    def booking(self, need: float | None) -> float:
        return CONTEXT_MB + max(self.held, self.live + (need or 0))


class Bookings:
    def __init__(self, devices: Sequence[Device], peaks: Mapping[str, float], uses: Uses) -> None:
        self._cards = {device.id: _Card(device.memory_mb or math.inf) for device in devices}
        self._ids = {device.key: device.id for device in devices}
        self._total = min((card.total for card in self._cards.values()), default=math.inf)
        self.is_measurable = any(device.measurable for device in devices)
        self._large = max(self._total * _LARGE_PART if self.is_measurable else 0, _LARGE_MB)
        self._peaks, self._uses = dict(peaks), uses
        #: The megabytes of each wide fixture that any worker has set up.
        self._sizes: dict[str, float] = {}
        self._recent: deque[float] = deque(maxlen=31)
        self._tenants: dict[Hashable, Tenant] = {}
        #: What this run has learnt, by test. None means that a test is no longer large.
        self.learnt: dict[str, float | None] = {}
        #: The most that any one process has held.
        self.most_held = 0.0

    def peaks_read(self) -> dict[str, tuple[float, float]]:
        """The highest reading and the size of each device that gave any."""
        return {id: (card.peak, card.total) for id, card in self._cards.items() if card.peak}

    def fits_beside(self, test: str, workers: int) -> bool:
        """Whether the test could ever start while this many workers are on its device."""
        return self._peaks.get(test, 0) * _MARGIN + workers * CONTEXT_MB <= self._total - RESERVE_MB

    def _has_room_for(self, workers: int) -> bool:
        return workers * (CONTEXT_MB + self._usual_need()) <= self._total - RESERVE_MB

    def join(self, worker: Hashable, slots: Iterable[str]) -> None:
        tenant = Tenant([self._cards[slot] for slot in slots if slot in self._cards])
        self._tenants[worker] = tenant
        for other in self._beside(tenant):
            tenant.had_company = other.had_company = True

    def leave(self, worker: Hashable, now: float) -> None:
        if tenant := self._tenants.pop(worker, None):
            self._freed(tenant, tenant.booking(tenant.need), now)

    def on_reading(self, key: str, used: float) -> None:
        card = self._cards[self._ids[key]]
        card.used, card.peak, card.idle = used, max(card.peak, used), min(card.idle, used)
        for tenant in (tenant for tenant in self._tenants.values() if _is_on(tenant, card)):
            tenant.least_free = min(tenant.least_free, card.total - used)
            tenant.readings += 1
            tenant.used_at_most = max(tenant.used_at_most or 0, card.above_idle)

    def is_in_the_way(self, worker: Hashable) -> bool:
        tenant = self._tenants[worker]
        return tenant.must_yield or (
            self._hoards(tenant) and any(other.waiting for other in self._beside(tenant))
        )

    # Wide fixtures.

    def note_fixture(self, worker: Hashable, name: str, megabytes: float | None) -> None:
        """None means that the fixture has been torn down."""
        if megabytes is None:
            self._tenants[worker].fixtures.pop(name, None)
        else:
            self._sizes[name] = self._tenants[worker].fixtures[name] = megabytes
            self._tenants[worker].had_fixtures.add(name)

    def has_large_fixture(self, test: str) -> bool:
        """As far as earlier runs can tell, which know only the test's whole peak."""
        return test in self._uses and self._peaks.get(test, 0) > self._total / 2

    def most_holders(self, test: str) -> float:
        """How many workers can have the test's wide fixtures. One must first tell their size."""
        names = self._uses.get(test, ())
        if any(name not in self._sizes and not name.startswith(OF_THE_SESSION) for name in names):
            return 1
        if (size := self._size_of(test, self._sizes)) < self._large:
            return math.inf
        return len(self._cards) * max((self._total - RESERVE_MB) // (size + CONTEXT_MB), 1)

    def heavy_fixtures(self, worker: Hashable, test: str) -> frozenset[str]:
        """The test's wide fixtures that are large, or that this worker could not set up."""
        has, large = self._tenants[worker].had_fixtures, self._large
        return frozenset(
            n for n in self._uses.get(test, ()) if n not in has or self._sizes[n] >= large
        )

    def keeps_fixtures_from_others(self, worker: Hashable) -> bool:
        tenant = self._tenants[worker]
        return self._has_large_fixtures(tenant) and any(o.waiting for o in self._beside(tenant))

    def _has_large_fixtures(self, tenant: Tenant) -> bool:
        return sum(tenant.fixtures.values()) >= self._large

    def _size_of(self, test: str, sizes: Mapping[str, float]) -> float:
        return sum(sizes.get(name, 0) for name in self._uses.get(test, ()))

    # Tests.

    def ask(self, worker: Hashable, test: str, now: float) -> Answer:
        tenant = self._tenants[worker]
        inherited, others = self._size_of(test, tenant.fixtures), self._beside(tenant)
        # Another file's fixtures are torn down before the test begins.
        ending = (n for n in tenant.fixtures if not n.startswith(OF_THE_SESSION))
        freed = sum(tenant.fixtures[n] for n in ending if n not in self._uses.get(test, ()))
        need = max(self._need(test) - inherited - freed, 0)
        waiting = tenant.waiting = (tenant.waiting[0] if tenant.waiting else now, need)
        ahead = [other for other in others if other.waiting and other.waiting[0] < waiting[0]]
        first = min(ahead, key=lambda other: other.waiting or (), default=None)
        first = None if inherited >= self._large else first
        if others and not (self._fits(tenant, need) and self._leaves_room(tenant, need, first)):
            last_change = max((card.changed_at for card in tenant.cards), default=0)
            is_unbooked = self._fits(tenant, need, by_readings=False)
            is_settling = now < last_change + _SETTLING and (
                is_unbooked or any(map(self._hoards, others))
            )
            # An idle worker that has large fixtures is told to exit, now that this one waits.
            is_leaving = any(self._has_large_fixtures(o) and not o.waiting for o in others)
            if first or is_settling or is_leaving or any(o.need is not None for o in others):
                return Answer.WAIT
            # Nothing runs and nothing will be given back, so only a worker's end can make room.
            if opaque := [one for one in (tenant, *others) if one.is_opaque and is_unbooked]:
                for one in opaque:
                    one.must_yield, one.is_opaque = True, False
                self._freed(tenant, 0, now)
                return Answer.REPLACE if tenant.must_yield else Answer.WAIT
        tenant.waiting, tenant.need, tenant.test, tenant.began = None, need, test, now
        tenant.had_company, tenant.used_at_most, tenant.inherited = bool(others), None, inherited
        tenant.suspects = set()
        tenant.used_before = max((card.above_idle for card in tenant.cards), default=0)
        tenant.least_free = min((card.total - card.used for card in tenant.cards), default=math.inf)
        return Answer.START

    def stop_waiting(self, worker: Hashable) -> None:
        self._tenants[worker].waiting = None

    def note_exit(self, worker: Hashable) -> None:
        """An exiting worker counts as busy, so that nobody gives up waiting for its memory."""
        tenant = self._tenants[worker]
        tenant.waiting, tenant.need, tenant.test = None, 0, ""

    def end_test(self, worker: Hashable, usage: Usage | None, is_whole: bool, now: float) -> None:
        """`is_whole` says that the test ran to its end, and so has reached its peak."""
        tenant = self._tenants[worker]
        before, peak = tenant.booking(tenant.need), usage.peak if usage else None
        if usage:
            before = tenant.booking(usage.peak)
            tenant.live, tenant.held = usage.live, usage.held
            self.most_held = max(self.most_held, usage.held)
            if peak is None and self._peaks.get(tenant.test, 0) > self._total - RESERVE_MB:
                # The test stayed below an earlier high, so that is enough.
                peak = usage.held - tenant.inherited
        elif tenant.used_at_most is not None and not tenant.had_company:
            # What was read before the test may since have been freed, or be a pool that the test
            # reuses. So the rise can show that a test is large, but never how large.
            rise = max(tenant.used_at_most - tenant.used_before, 0)
            may_be_large = tenant.test in self._peaks or rise >= self._large
            peak = max(tenant.used_at_most - tenant.inherited, 0) if may_be_large else rise
        tenant.is_opaque = bool(tenant.test) and not usage
        if tenant.test and peak is not None and is_whole:
            self._learn(tenant.test, peak + tenant.inherited)
        tenant.need = None
        self._freed(tenant, before - tenant.booking(None) if usage else 0, now)

    def note_exception(self, worker: Hashable) -> None:
        """By the end of the test's teardown, the others may have gone on to other tests."""
        tenant = self._tenants[worker]
        tenant.suspects |= self._tests_on_device(tenant)

    def _note_shortage(self, worker: Hashable) -> None:
        """The test that ran out is often not the large one, so its neighbours are suspects too."""
        tenant = self._tenants[worker]
        for one in (tenant, *self._beside(tenant)):
            one.must_yield |= self._hoards(one)
        suspects = tenant.suspects or self._tests_on_device(tenant)
        # Until a suspect is measured, it is taken to need the whole device.
        for test in sorted(suspects) if self._is_blind() else [tenant.test]:
            if test:
                self.learnt[test] = self._peaks[test] = self._total

    def _tests_on_device(self, tenant: Tenant) -> set[str]:
        return {tenant.test, *(one.test for one in self._beside(tenant) if one.need is not None)}

    def _is_blind(self) -> bool:
        """No counter has given a figure, so a test can be measured only while it is alone."""
        return not self.most_held and any(card.peak for card in self._cards.values())

    def _learn(self, test: str, peak: float) -> None:
        self._recent.append(max(peak - self._size_of(test, self._sizes), 0))
        if peak >= self._large:
            self.learnt[test] = self._peaks[test] = math.ceil(peak)
        elif self._peaks.pop(test, None):
            self.learnt[test] = None

    def _need(self, test: str) -> float:
        """A test that is not known needs its wide fixtures, and what the latest tests needed."""
        fixtures = self._size_of(test, self._sizes)
        if test in self._peaks:
            return max(self._peaks[test] * _MARGIN, fixtures)
        return fixtures + self._usual_need()

    def _usual_need(self) -> float:
        """Small tests count by their mean, since the reserve covers what several differ by."""
        if not self._recent:
            return 0
        if (usual := statistics.median_low(self._recent)) >= self._large:
            return usual * _MARGIN
        return statistics.fmean(peak for peak in self._recent if peak < self._large)

    def _beside(self, tenant: Tenant) -> list[Tenant]:
        others = (other for other in self._tenants.values() if other is not tenant)
        return [other for other in others if any(_is_on(other, card) for card in tenant.cards)]

    def _hoards(self, tenant: Tenant) -> bool:
        """A worker's successor would load its large fixtures again, so that worker may stay."""
        return tenant.held - tenant.live >= self._large and not self._has_large_fixtures(tenant)

    def _fits(self, tenant: Tenant, need: float, by_readings: bool = True) -> bool:
        more = tenant.booking(need) - tenant.booking(None)
        for card in tenant.cards:
            booked = sum(
                one.booking(one.need) for one in self._tenants.values() if _is_on(one, card)
            )
            used = max(min(card.idle, card.used) + booked, card.used if by_readings else 0)
            if used + more > card.total - RESERVE_MB:
                return False
        return True

    def _leaves_room(self, tenant: Tenant, need: float, first: Tenant | None) -> bool:
        """Whether `first` will fit once the tests that began before it asked have ended."""
        if not (first and first.waiting):
            return True
        since, its_need = first.waiting
        needs = {tenant: need, first: its_need}
        booked = sum(
            CONTEXT_MB + one.live + needs.get(one, (one.need or 0) if one.began >= since else 0)
            for one in (first, *self._beside(first))
        )
        return booked <= self._total - RESERVE_MB

    def _freed(self, tenant: Tenant, megabytes: float, now: float) -> None:
        """The next reading is a moment away, and the others need not wait for it."""
        for card in tenant.cards:
            card.used = max(card.used - max(megabytes, 0), min(card.idle, card.used))
            card.changed_at = now


def _is_on(tenant: Tenant, card: _Card) -> bool:
    return any(own is card for own in tenant.cards)
