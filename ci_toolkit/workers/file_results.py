"""Keeps each test's outcome, and reports a spread lane as if each of its files were a job."""

import shutil
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from ci_toolkit.model import events
from ci_toolkit.model.coordination import JobControl
from ci_toolkit.model.job import Job
from ci_toolkit.model.result import (
    Case,
    Counts,
    Reason,
    Result,
    Status,
    StepResult,
    Verdict,
    verdict_of_skip,
)
from ci_toolkit.model.test_ids import file_of, without_copy
from ci_toolkit.repo.paths import slug
from ci_toolkit.repo.writing import writing
from ci_toolkit.rules.verdict import PENDING, result_of, verdict_of
from ci_toolkit.runner.log import Log
from ci_toolkit.workers.collection import Selected
from ci_toolkit.workers.settings import Spread
from ci_toolkit.workers.state import WorkerState


class _File(Struct):
    job: Job
    #: The latest outcome of each test, in the order of collection.
    cases: dict[str, list[Case]] = {}
    #: The tests that are still to run, or to run again.
    open: dict[str, None] = {}
    steps: list[StepResult] = []
    #: How many runs of the file have begun. Each that has ended is a step.
    runs: int = 0
    #: How a test's process ended, if it did.
    ending: Verdict | None = None
    notes: dict[str, None] = {}
    replay: str | None = None
    peaks: dict[str, float | None] = {}
    #: None while something has changed since it was reported.
    result: Result | None = None


class FileRun(Struct):
    """The tests of one file that one worker runs in a row. They are one step of its result."""

    file: str
    started: events.StepStarted
    log: Log
    began: float
    #: The most workers that may have been on its devices.
    sharers: int
    cases: list[Case] = []


class FileResults:
    def __init__(self, spread: Spread, control: JobControl) -> None:
        self._spread, self._control = spread, control
        self._files: dict[str, _File] = {}
        self._narrowed: set[str] = set()
        #: What the workers have left in their artifact folders, by the last file of each.
        self._artifacts: dict[str, list[str]] = {}

    def __contains__(self, test: str) -> bool:
        file = self._files.get(file_of(test))
        return bool(file and test in file.cases)

    def add(self, selected: Selected, seconds: Mapping[str, float]) -> None:
        """Announces the files that are to run. One that is reused is reported at once."""
        due = []
        self._narrowed |= selected.narrowed
        if self._spread.passes:
            self._spread.passes.store_none_of(selected.narrowed)
        for item in selected.files:
            file = self._file(item.id, seconds.get(item.id, 0))
            file.notes |= dict.fromkeys(item.notes)
            if item.skip:
                self._end(file, verdict_of_skip(item.skip))
                continue
            file.cases |= {test: file.cases.get(test, []) for test in item.tests}
            file.open |= dict.fromkeys(item.tests)
            file.result = None
            due.append(file)
        pending = tuple(self._result(file, PENDING) for file in due)
        self._control.emit(
            events.JobsFound(self._spread.planned.id, tuple(f.job for f in due), pending)
        )

    def record(self, test: str, cases: list[Case], final: bool, *notes: str) -> None:
        file = self._file(file_of(test))
        file.cases[test], file.result = cases, None
        if final:
            file.open.pop(test, None)
        for note in notes:
            file.notes[note] = None

    def is_open(self, test: str) -> bool:
        return test in self._files[file_of(test)].open

    @property
    def open_tests(self) -> int:
        return sum(len(file.open) for file in self._files.values())

    def forget(self, test: str) -> None:
        file = self._files[file_of(test)]
        file.open.pop(test, None)
        file.cases.pop(test, None)

    def rename(self, old: str, new: str) -> None:
        self.forget(old)
        file = self._files[file_of(new)]
        file.cases[new], file.open[new] = [], None

    def add_artifacts(self, name: str, paths: Sequence[str]) -> None:
        self._artifacts.setdefault(name, []).extend(paths)

    def add_replay(self, tests: list[str]) -> None:
        """The last of `tests` has failed. A file's replay is that of its first failure."""
        if (file := self._file(file_of(tests[-1]))).replay is None:
            file.replay = self._spread.rerun.replay(self._control.out, file.job.id, tests)

    def begin_run(self, name: str, worker: WorkerState, attempt: int) -> FileRun:
        file, process = self._file(name), worker.started
        assert process
        file.runs += 1
        path = f"logs/{slug(name)}.{file.runs}.log"
        started = events.StepStarted(file.job, file.job.steps[0], process.slots, attempt, path)
        self._control.emit(started)
        log = Log(
            {self._control.out / path: False}, self._spread.mask, lambda _: None, self._control.fail
        )
        sharers = process.step.packing.sharers if process.step.packing else 1
        return FileRun(name, started, log, self._control.now(), sharers)

    def end_run(self, run: FileRun, ending: Verdict | None = None) -> None:
        """`ending` is how the worker's process ended in this file, if it did."""
        run.log.close()
        file, started, verdict = self._files[run.file], run.started, _verdict(run.cases, ending)
        step = StepResult(
            name="test",
            attempt=started.attempt,
            **verdict._asdict(),
            exit_code=None,
            start_s=round(run.began, 3),
            duration_s=round(self._control.now() - run.began, 3),
            wait_s=0,
            pool=started.step.pool,
            slots=started.slots,
            log=started.log,
            shared=run.sharers > 1,
            seats=run.sharers,
            cases=tuple(case for case in run.cases if case.failing),
        )
        file.steps.append(step)
        file.result = None
        if ending and ending.status.at_fault:
            file.ending = file.ending or ending
        self._control.emit(events.StepEnded(file.job, step))
        self.report([run.file])

    def report(self, names: Iterable[str], stopped: Reason | None = None) -> None:
        """Reports those of the files that have nothing left to run, or all if the lane stopped."""
        for file in map(self._files.__getitem__, names):
            if file.result or (not stopped and (file.open or file.runs > len(file.steps))):
                continue
            cases = [case for listed in file.cases.values() for case in listed]
            verdict = _verdict(cases, file.ending)
            if stopped and file.open and not any(case.red for case in cases):
                unrun = f"{len(file.open)} of its {len(file.cases)} test(s) not run"
                verdict = Verdict(Status.CANCELLED, stopped.cause, f"{unrun}: {stopped.text}")
            self._end(file, verdict, cases)

    def results(self, stopped: Reason, peaks: Mapping[str, float | None]) -> list[Result]:
        """`stopped` is why tests may have been left out. `peaks` is the memory of large tests."""
        for test, megabytes in peaks.items():
            file = self._files[file_of(test)]
            file.peaks[without_copy(test)], file.result = megabytes, None
        self.report(self._files, stopped)
        # The artifacts of a worker that ran no test go with the first file.
        return [
            replace(r, artifacts=(*self._artifacts.get(r.id, ()), *self._artifacts.pop("", ())))
            for r in filter(None, (file.result for file in self._files.values()))
        ]

    def _file(self, name: str, seconds: float = 0) -> _File:
        if name not in self._files:
            planned = self._spread.planned
            step = replace(planned.steps[-1], name="test", est_time=seconds)
            job = replace(planned, id=name, file=name, est_time=round(seconds, 3), steps=(step,))
            self._files[name] = _File(job)
        return self._files[name]

    def _end(self, file: _File, verdict: Verdict, cases: Sequence[Case] = ()) -> None:
        file.result = self._result(file, verdict, cases)
        self._control.emit(events.JobEnded(file.result))

    def _result(self, file: _File, verdict: Verdict, cases: Sequence[Case] = ()) -> Result:
        job, final = file.job, set(map(id, cases))
        # A step keeps only the failures that another attempt followed.
        steps = [
            replace(step, cases=tuple(case for case in step.cases if id(case) not in final))
            for step in sorted(file.steps, key=lambda step: step.start_s)
        ]
        return result_of(
            job,
            verdict,
            steps,
            [step for step in steps if step.attempt == 1],
            cases,
            devices=tuple(dict.fromkeys(d for s in steps if s.pool != "cpu" for d in s.slots)),
            log=self._whole_log(job.id, steps),
            rerun=self._spread.rerun.rerun([case.test for case in cases if case.red] or [job.id]),
            replay=(file.replay or "") if verdict.status is not Status.PASSED else "",
            unrun=tuple(map(without_copy, file.open)),
            notes=tuple(file.notes),
            parent=self._spread.planned.id,
            by_test=True,
            peaks=dict(file.peaks),
            narrowed=self._spread.run.narrowed or job.id in self._narrowed,
        )

    def _whole_log(self, name: str, steps: Sequence[StepResult]) -> str | None:
        """Failures come last, where reports look for them."""
        if len(steps) < 2:
            return steps[0].log if steps else None
        path = f"logs/{slug(name)}.log"
        with writing(self._control.out / path), (self._control.out / path).open("wb") as whole:
            for step in sorted(steps, key=lambda step: step.status.at_fault):
                with (self._control.out / step.log).open("rb") as piece:
                    shutil.copyfileobj(piece, whole)
        return path


def _verdict(cases: Sequence[Case], ending: Verdict | None) -> Verdict:
    """`ending` is how a process ended during one of these tests, or why it was stopped."""
    verdict = verdict_of(cases)
    if not ending:
        return verdict
    if verdict.status is not Status.FAILED:
        return ending if ending.status is Status.CANCELLED else verdict
    reason = f"{Counts.of(cases)}; {ending.reason}"
    return ending._replace(reason=reason) if ending.status.at_fault else verdict
