"""The kinds of worker. Each kind has a queue of tests of its own."""

from enum import Enum, auto
from typing import NamedTuple, Self


class Mode(Enum):
    """Which devices a worker has."""

    #: The lane's usual number, which it shares if the lane's workers do.
    USUAL = auto()
    #: `width` devices, to itself.
    OWN = auto()
    WHOLE_POOL = auto()
    #: The devices that `only` names, to itself, for the trial of a suspect device.
    TRIAL = auto()


class WorkerRequirements(NamedTuple):
    """What a worker must be or hold to run a test."""

    locks: tuple[str, ...] = ()
    #: The worker has the host to itself.
    exclusive: bool = False
    attempt: int = 1
    mode: Mode = Mode.USUAL
    width: int = 0
    only: tuple[str, ...] = ()
    #: The devices on which the test has failed, which its retry should avoid.
    avoids: tuple[str, ...] = ()
    #: The worker is not forked from a warm parent.
    is_cold: bool = False
    #: In a traced run, the worker still collects every file, and so leaves no trace of one.
    collects_all: bool = False

    @property
    def is_usual(self) -> bool:
        return self.mode is Mode.USUAL and not self.exclusive

    @property
    def runs_alone(self) -> bool:
        """Whether no other worker can run beside this one."""
        return self.exclusive or self.mode is Mode.WHOLE_POOL

    def with_whole_pool(self) -> Self:
        return self._replace(mode=Mode.WHOLE_POOL, width=0, avoids=())

    def with_own_devices(self, width: int) -> Self:
        return self._replace(mode=Mode.OWN, width=width)

    def on_trial(self, devices: tuple[str, ...]) -> Self:
        """As a second attempt, it adds no test to the plan and no time to the file."""
        return self._replace(mode=Mode.TRIAL, only=devices, avoids=(), attempt=2)


USUAL = WorkerRequirements()
WHOLE_POOL = USUAL.with_whole_pool()
