"""Decides by experiment whether a device is bad. Pure.

A failure is tried again in a fresh process on its own device, and then on another of the same
model. The device is bad only if it fails there and passes here. Each device gets one such trial.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from msgspec import Struct

from ci_toolkit.model.failure_patterns import HARDWARE_FAULTS
from ci_toolkit.model.grouping import grouped
from ci_toolkit.model.result import Cause, Status, device_label
from ci_toolkit.rules.retry import AttemptEnd, first_match

T = TypeVar("T")
#: The ids of the devices that one process has.
Place = tuple[str, ...]
#: Failures gather on a device if they are this many times as frequent there as elsewhere.
_TIMES_AS_FREQUENT = 4


class _Failure(NamedTuple):
    file: str
    is_hardware: bool
    seconds: float


class Trial(Struct, Generic[T]):
    subject: T
    suspect: Place
    other: Place
    #: Where it is to run next.
    place: Place


class BadDevices(Generic[T]):
    """For one pool. A subject is whatever the caller needs to run a failure again."""

    def __init__(self, pool: str, models: Mapping[str, str], aligned: bool = False) -> None:
        self._pool, self._models, self._aligned = pool, models, aligned
        self._passes: Counter[Place] = Counter()
        self._failures: dict[Place, list[tuple[_Failure, T]]] = {}
        self._tried: set[str] = set()
        self._bad: set[str] = set()
        self.trial: Trial[T] | None = None

    def note_pass(self, place: Place) -> None:
        self._passes[place] += 1

    def note_failure(
        self, place: Place, subject: T, file: str, end: AttemptEnd, seconds: float
    ) -> None:
        """The host's own errors, and files with no test, say nothing about a device."""
        status, cause, _ = end.verdict
        if status in (Status.FAILED, Status.TIMEOUT) and cause is not Cause.UNRUN_TESTS:
            failure = _Failure(file, names_hardware(end), seconds)
            self._failures.setdefault(place, []).append((failure, subject))

    def is_bad(self, place: Place) -> bool:
        return not self._bad.isdisjoint(place)

    def is_in_doubt(self, place: Place) -> bool:
        """Whether a trial may yet find it bad."""
        is_on_trial = self.trial and self.trial.suspect == place
        return bool(is_on_trial or (self._tried.isdisjoint(place) and self.other_than(place)))

    def begin_trial(self, only_for_hardware: bool) -> Trial[T] | None:
        """A new trial, if none is under way and the failures call for one."""
        for place, failures in () if self.trial else self._failures.items():
            if not self._tried.isdisjoint(place):
                continue
            named = [subject for failure, subject in failures if failure.is_hardware]
            is_due = named or (not only_for_hardware and self._gather_on(place))
            if is_due and (other := self.other_than(place)):
                # The first failure is the least likely to follow from another, unless it is slow.
                quick = min(failure.seconds for failure, _ in failures)
                early = (subject for one, subject in failures if one.seconds <= 2 * quick + 1)
                self._tried.update(place)
                self.trial = Trial(named[0] if named else next(early), place, other, place)
                return self.trial
        return None

    def note_outcome(self, passed: bool | None) -> bool:
        """Of the trial's latest run, or None if it had none. Returns whether the trial goes on."""
        trial = self.trial
        assert trial
        if trial.place == trial.suspect and passed is False:
            trial.place = trial.other
            return True
        if trial.place == trial.other and passed:
            self._bad.update(trial.suspect)
        self.trial = None
        return False

    def label(self, place: Place) -> str:
        return device_label(self._pool, place)

    def finding(self, trial: Trial[T], name: str) -> str:
        suspect, other = self.label(trial.suspect), self.label(trial.other)
        if not self.is_bad(trial.suspect):
            return f"{suspect} stays in use, since {name} did not fail there and pass on {other}"
        return (
            f"{suspect} is set aside as bad: {name} failed there again, and passed on {other}. "
            "Its failures run again on other devices. Have that device checked."
        )

    def _gather_on(self, place: Place) -> bool:
        failures = self._failures[place]
        if len(failures) < 2:
            return False
        rate = len(failures) / (len(failures) + self._passes[place])
        passed = sum(count for other, count in self._passes.items() if other != place)
        failed = sum(
            len(own) for other, own in self._failures.items() if self._counts(other, place)
        )
        if not passed or rate <= _TIMES_AS_FREQUENT * failed / (failed + passed):
            return False
        # One broken file also fails on only one device.
        return rate >= 0.5 or any(one.file != failures[0][0].file for one, _ in failures)

    def _counts(self, other: Place, place: Place) -> bool:
        """A device on which nothing has passed may be bad too."""
        return other != place and not self.is_bad(other) and bool(self._passes[other])

    def other_than(self, place: Place) -> Place | None:
        """The devices that have done best, of those that are like these."""
        model, width = self._models[place[0]], len(place)
        alike = [
            id
            for id, own in self._models.items()
            if id not in (*place, *self._bad) and (own == model or not (own and model))
        ]
        found = [block for block in _blocks(alike, width, self._aligned) if len(block) == width]
        return max(
            found,
            key=lambda one: (bool(self._passes[one]), -len(self._failures.get(one, ()))),
            default=None,
        )


def names_hardware(end: AttemptEnd) -> bool:
    """A traceback quotes source, so the log counts only where no exception was seen."""
    texts = [text for texts in end.failures for text in texts] or end.last_lines
    return bool(first_match(HARDWARE_FAULTS, texts))


def _blocks(ids: Sequence[str], width: int, aligned: bool) -> list[Place]:
    blocks = grouped(ids, lambda id: (int(id) if aligned else ids.index(id)) // width)
    return list(map(tuple, blocks.values()))
