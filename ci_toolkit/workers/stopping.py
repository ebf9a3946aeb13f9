"""Why no further test starts. A more urgent reason replaces a less urgent one."""

from enum import IntEnum

from ci_toolkit.model.coordination import JobControl
from ci_toolkit.model.result import Cause, Reason


class StopLevel(IntEnum):
    NONE = 0
    #: Each worker ends its test, and pytest then ends its session as usual.
    AFTER_TEST = 1
    #: The engine is ending every process.
    AT_ONCE = 2
    #: The same, and the command's error replaces whatever the processes say.
    WRONG_USAGE = 3


class Stop:
    def __init__(self, control: JobControl) -> None:
        self._control = control
        self._requested: Reason | None = None

    def request(self, why: str, cause: Cause = Cause.OTHER_JOB_FAILED) -> None:
        self._requested = self._requested or Reason(cause, why)

    @property
    def reason(self) -> Reason | None:
        return self._control.halted or self._requested

    @property
    def text(self) -> str:
        return self.reason.text if self.reason else ""

    @property
    def level(self) -> StopLevel:
        if halted := self._control.halted:
            return StopLevel.WRONG_USAGE if halted.cause is Cause.WRONG_USAGE else StopLevel.AT_ONCE
        return StopLevel.AFTER_TEST if self._requested else StopLevel.NONE
