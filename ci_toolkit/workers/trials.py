"""The trials of suspect devices in a spread lane. `rules/bad_devices.py` decides them.

A report that the controller has got cannot be taken back, so a failure is held while its device is
in doubt.
"""

from ci_toolkit.devices.vendors import models_of
from ci_toolkit.model.coordination import JobControl
from ci_toolkit.model.events import Notice
from ci_toolkit.model.job import Pool
from ci_toolkit.model.test_ids import file_of, without_copy
from ci_toolkit.rules.bad_devices import BadDevices, names_hardware
from ci_toolkit.workers.attempt import TestAttempt
from ci_toolkit.workers.requirements import Mode, WorkerRequirements
from ci_toolkit.workers.state import WorkerState
from ci_toolkit.workers.tracker import TestTracker


class TestTrials:
    def __init__(self, pool: Pool, tests: TestTracker, control: JobControl) -> None:
        self._pool, self._tests, self._control = pool.name, tests, control
        self._devices = BadDevices[TestAttempt](pool.name, models_of(pool), pool.aligned)
        #: The last attempts of red tests.
        self._held: list[TestAttempt] = []
        #: The worker that the trial waits for, and the devices that all others must leave.
        self.kind: WorkerRequirements | None = None
        self._reserved: set[str] = set()

    def need_devices_of(self, worker: WorkerState) -> bool:
        is_reserved = not self._reserved.isdisjoint(worker.devices)
        is_trials = worker.kind.mode is Mode.TRIAL
        return not is_trials and (is_reserved or self._devices.is_bad(worker.devices))

    def note(self, attempt: TestAttempt, has_maxfail: bool) -> None:
        """With --maxfail, pytest cannot wait for failures to gather on a device."""
        if attempt.kind.mode is Mode.TRIAL:
            self.end_run(False if attempt.end else attempt.has_passed or None)
        elif attempt.end and attempt.is_red and not attempt.shortage:
            seconds, file = sum(case.duration_s for case in attempt.cases), file_of(attempt.test)
            self._devices.note_failure(attempt.devices, attempt, file, attempt.end, seconds)
        elif not attempt.end and attempt.cases[0].status == "passed":
            self._devices.note_pass(attempt.devices)
        if self._devices.begin_trial(only_for_hardware=has_maxfail):
            self._run()

    def take_over(self, attempt: TestAttempt, has_maxfail: bool) -> bool:
        """Holds a test's last attempt if its device may be to blame. Returns whether it does."""
        if not (attempt.end and attempt.devices and attempt.is_red) or attempt.is_final:
            return False
        can_wait = not has_maxfail or names_hardware(attempt.end)
        if self._devices.is_bad(attempt.devices):
            self._tests.hold(attempt)
            self._tests.run_elsewhere(attempt, self._devices.label(attempt.devices))
        elif can_wait and self._devices.is_in_doubt(attempt.devices):
            self._tests.hold(attempt)
            self._held.append(attempt)
        else:
            return False
        return True

    def end_run(self, passed: bool | None) -> None:
        """None means that the trial's test got no outcome."""
        trial = self._devices.trial
        assert trial
        if self._devices.note_outcome(passed):
            return self._run()
        self.kind, self._reserved = None, set()
        self._control.reserve(self._pool, ())
        if is_bad := self._devices.is_bad(trial.suspect):
            self._control.set_aside(self._pool, trial.suspect)
        text = self._devices.finding(trial, without_copy(trial.subject.test))
        self._control.emit(Notice(text, warning=is_bad))
        return self.release(everything=False)

    def release(self, everything: bool = True) -> None:
        """Settles the failures whose device is no longer in doubt, or runs them again."""
        held, self._held = self._held, []
        for attempt in (attempt for attempt in held if self._tests.is_held(attempt.test)):
            if self._devices.is_bad(attempt.devices):
                self._tests.run_elsewhere(attempt, self._devices.label(attempt.devices))
            elif everything or not self._devices.is_in_doubt(attempt.devices):
                self._tests.settle_late(attempt)
            else:
                self._held.append(attempt)

    def _run(self) -> None:
        trial = self._devices.trial
        assert trial
        self._reserved = {*trial.suspect, *trial.place}
        self._control.reserve(self._pool, self._reserved)
        self.kind = trial.subject.kind.on_trial(trial.place)
        self._tests.run_uncounted(trial.subject.test, self.kind)
