"""What a plan is made of. A registration, a lane's test file and a pipeline's cell are items."""

from enum import IntEnum
from typing import NamedTuple

from msgspec import Struct

from ci_toolkit.model.job import Job
from ci_toolkit.model.result import Reason


class Urgency(IntEnum):
    """What is likely to fail starts first. The lowest value is the most urgent."""

    FAILED = 0
    EDITED = 1
    MEETS_CHANGE = 2
    USUAL = 3


class ModuleTry(NamedTuple):
    """A module that must still compile, and must still import if it has a name here."""

    path: str
    name: str = ""
    #: The folder in which the first step of that name is found.
    folder: str = ""


class Decision(Struct, frozen=True):
    """Whether a stored pass still holds for an item."""

    #: Which pass that is, or why the item must run.
    why: str
    reusable: bool = False
    #: It is known to use something that has changed.
    meets_change: bool = False
    #: How long the pass took, and the modules that must load for it to hold.
    seconds: float = 0
    tries: tuple[ModuleTry, ...] = ()


class Item(Struct, frozen=True, kw_only=True):
    """Something that can be selected and put in a part."""

    id: str
    #: Its file or folder.
    path: str
    #: The estimate in the checkout, which decides the parts.
    est_time: float
    suite: str = ""
    backend: str = ""
    #: An estimate for each step. The history corrects these, so they decide only the order.
    step_times: tuple[float, ...] = ()
    #: Whether `step_times` were measured, and are not just an estimate split evenly.
    measured: bool = False
    #: The items that it waits for. They are selected with it, and stay in its part.
    after: tuple[str, ...] = ()
    skip: Reason | None = None
    #: It is skipped on every host, so it counts for nothing in its part.
    weightless: bool = False
    urgency: Urgency = Urgency.USUAL
    #: Why it must run, where passes are reused.
    notes: tuple[str, ...] = ()
    #: The tests of a file that pytest has collected.
    tests: tuple[str, ...] = ()

    def bare_job(self, file: str = "") -> Job:
        """Its job, with no step yet."""
        return Job(
            id=self.id,
            est_time=self.est_time,
            file=file,
            suite=self.suite,
            backend=self.backend,
            notes=self.notes,
            skip=self.skip,
        )
