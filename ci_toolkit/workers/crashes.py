"""Counts crashes, and says whether a crashed test may run again. Pure."""

from collections import Counter

from ci_toolkit.model.result import Status
from ci_toolkit.workers.attempt import TestAttempt

#: A plugin may ask for a crashed test to run again. This keeps that from going on for ever.
_MOST_CRASHES = 50


class Crashes:
    def __init__(self) -> None:
        self.of_test: Counter[str] = Counter()
        #: A crashed test runs again, so a worker must be told each test's count.
        self.has_reruns = False
        self._restarts = 0

    def note_restart(self, most: int | None) -> str:
        """A crashed worker is to be replaced. Returns why the run must stop instead, if it must."""
        self._restarts += 1
        if most is None or self._restarts <= most:
            return ""
        return f"{self._restarts} worker(s) crashed, and --max-worker-restart is {most}"

    def may_plugins_decide(self, crash: TestAttempt) -> bool:
        """A time limit, a shortage and a trial are for the toolkit to judge."""
        assert crash.end
        is_decided = crash.end.verdict.status is Status.TIMEOUT or crash.shortage or crash.kind.only
        self.of_test[crash.test] += not is_decided
        return not is_decided and self.of_test[crash.test] < _MOST_CRASHES
