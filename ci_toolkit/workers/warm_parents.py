"""The processes from which workers are forked, and the imports that they are to follow.

Workers with other thread counts have another parent, since a library reads those as it loads.
"""

from collections import deque
from collections.abc import Iterable
from functools import partial
from typing import Any

from msgspec.structs import replace

from ci_toolkit.inside.frameworks import USUALLY_NEEDED
from ci_toolkit.model.coordination import JobControl, Preloaded
from ci_toolkit.model.events import Notice
from ci_toolkit.model.job import Job, WarmStart
from ci_toolkit.workers.settings import Spread

#: With fewer workers, each may as well import for itself what only some tests need.
_LEAST_FOR_LAZY_MODULES = 3


class WarmParents:
    def __init__(self, spread: Spread, control: JobControl) -> None:
        self._spread, self._control = spread, control
        self.is_cold = not spread.forks
        self._parents: list[WarmStart] = []
        #: By the module's name, in the order in which they were first imported.
        self._requests: dict[str, dict[str, Any]] = {}
        self._lazy: set[str] = set()
        self._said: set[str] = set()
        #: What the first parent has yet to answer for. Its first answer is for its own start.
        self._unanswered = deque([""])
        #: For each module, `seconds` before its import, and how long that took.
        self._imported: dict[str, tuple[float, float]] = {}
        #: Whether the first parent is importing, and the seconds that it has spent on that.
        self.is_busy, self.seconds = False, 0.0

    def prepared(self, job: Job) -> Job:
        """The job as it is to start. Its parent is started if need be."""
        (step,) = job.steps
        if self.is_cold or not step.warm:
            return replace(job, steps=(replace(step, warm=None),))
        if step.warm not in self._parents:
            self._parents.append(step.warm)
            self._control.follow(job, partial(self._on_answer, step.warm))
            for request in self._requests.values():
                self._control.preload(step.warm, request)
        return job

    def on_import(self, request: dict[str, Any], is_lazy: bool) -> None:
        """A module is lazy if a test has imported it. Only the usual workers get those."""
        name, placement = request["name"], self._spread.placement
        if self.is_cold or name in self._requests or name in self._lazy:
            return
        if not is_lazy:
            self._requests[name] = request
        elif placement.workers >= _LEAST_FOR_LAZY_MODULES or placement.isolates:
            self._lazy.add(name)
        else:
            return
        self.is_busy = bool(self._parents)
        self._unanswered.append(name)
        for warm in self._parents[: 1 if is_lazy else None]:
            self._control.preload(warm, request)

    def add_expected(self) -> None:
        """The modules that the lane lists, and those that its frameworks will probably load."""
        if last := next(reversed(self._requests.values()), None):
            for name in self._spread.run.lane.preload or ():
                self.on_import(last | {"name": name, "is_listed": True}, is_lazy=False)
            for name in _usually_needed(self._requests):
                self.on_import(last | {"name": name}, is_lazy=True)

    def seconds_spared(self, imports: Iterable[str], forked_at: float) -> float:
        """What these imports would not have cost in a later fork than one at these `seconds`."""
        known = (self._imported[name] for name in imports if name in self._imported)
        return sum(seconds for before, seconds in known if before >= forked_at)

    def go_cold(self, why: str) -> None:
        if not self.is_cold:
            self.is_cold, self.is_busy = True, False
            self.say(f"workers start cold, since {why}")

    def _on_answer(self, warm: WarmStart, answer: Preloaded | None) -> None:
        if not answer:
            return self.go_cold("the process that was to fork them has ended")
        if warm == self._parents[0] and not self.is_cold:
            self._imported[self._unanswered.popleft()] = (
                self.seconds,
                answer.seconds * (not answer.left_out),
            )
            self.is_busy, self.seconds = not answer.is_idle, self.seconds + answer.seconds
        for name, why in answer.left_out.items():
            self.say(f"each worker imports {name} for itself, since that import {why}")
        return None

    def say(self, text: str) -> None:
        if text not in self._said and not self._control.halted:
            self._said.add(text)
            self._control.emit(Notice(self._spread.mask.text(text)))


def _usually_needed(loaded: Iterable[str]) -> list[str]:
    packages = dict.fromkeys(name.partition(".")[0] for name in loaded)
    return [name for package in packages for name in USUALLY_NEEDED.get(package, ())]
