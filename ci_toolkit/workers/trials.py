"""The trials of suspect devices in a spread lane. `rules/bad_devices.py` decides them.

A report that the controller has got cannot be taken back, so a failure is held while its device is
in doubt.
"""

from ci_toolkit.devices.vendors import models_of
from ci_toolkit.model.coordination import JobControl
from ci_toolkit.model.events import Emit, Notice
from ci_toolkit.model.job import Pool
from ci_toolkit.model.test_ids import file_of, without_copy
from ci_toolkit.rules.bad_devices import BadDevices, Place, names_hardware
from ci_toolkit.workers.tracker import TestRun, TestTracker
from ci_toolkit.workers.worker import WorkerRequirements


class Trials:
    def __init__(self, pool: Pool, tests: TestTracker, control: JobControl, emit: Emit) -> None:
        self._pool, self._tests, self._control, self._emit = pool.name, tests, control, emit
        self._devices = BadDevices[TestRun](pool.name, models_of(pool), pool.aligned)
        #: The last attempts of red tests, each with its notes.
        self._held: list[tuple[TestRun, tuple[str, ...]]] = []
        #: The worker that the trial waits for, and the devices that all others must leave.
        self.kind: WorkerRequirements | None = None
        self._reserved: set[str] = set()
        #: pytest is to stop after some failures, so it cannot wait for them to gather.
        self.only_for_hardware = False
        tests.holds = self._holds

    def wants(self, devices: Place) -> bool:
        """Whether a worker that is no trial's must leave these devices."""
        return self._devices.is_bad(devices) or not self._reserved.isdisjoint(devices)

    def note(self, run: TestRun) -> None:
        if run.kind.only:
            passed = any(case.status == "passed" for case in run.cases)
            self.end_run(False if run.end else passed or None)
        elif run.end and not run.shortage and any(case.red for case in run.cases):
            seconds = sum(case.duration_s for case in run.cases)
            self._devices.note_failure(run.devices, run, file_of(run.test), run.end, seconds)
        elif not run.end and run.cases[0].status == "passed":
            self._devices.note_pass(run.devices)
        if self._devices.begin_trial(self.only_for_hardware):
            self._run()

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
        self._emit(Notice(text, warning=is_bad))
        return self.release(everything=False)

    def release(self, everything: bool = True) -> None:
        """Settles the failures whose device is no longer in doubt, or runs them again."""
        held, self._held = self._held, []
        for run, notes in held:
            if not self._tests.is_held(run.test):
                continue
            if self._devices.is_bad(run.devices):
                self._tests.run_elsewhere(run, self._devices.label(run.devices))
            elif everything or not self._devices.is_in_doubt(run.devices):
                self._tests.settle_late(run, *notes)
            else:
                self._held.append((run, notes))

    def _holds(self, run: TestRun, notes: tuple[str, ...]) -> bool:
        assert run.end
        if self._devices.is_bad(run.devices):
            self._tests.hold(run)
            self._tests.run_elsewhere(run, self._devices.label(run.devices))
            return True
        can_wait = not self.only_for_hardware or names_hardware(run.end)
        if holds := can_wait and self._devices.is_in_doubt(run.devices):
            self._tests.hold(run)
            self._held.append((run, notes))
        return holds

    def _run(self) -> None:
        trial = self._devices.trial
        assert trial
        failure = trial.subject
        self._reserved = {*trial.suspect, *trial.place}
        self._control.reserve(self._pool, self._reserved)
        # As a second attempt, it adds no test to the plan and no time to the file.
        self.kind = failure.kind._replace(only=trial.place, avoids=(), attempt=2)
        self._tests.run_aside(failure.test, self.kind)
