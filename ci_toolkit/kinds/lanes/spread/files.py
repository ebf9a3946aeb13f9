"""Keeps each test's outcome, and reports a spread lane as if each of its files were a job."""

import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ci_toolkit.kinds.lanes.spread.settings import Spread
from ci_toolkit.model import events
from ci_toolkit.model.coordination import JobControl
from ci_toolkit.model.item import Decision
from ci_toolkit.model.job import Job
from ci_toolkit.model.result import (
    Case,
    Cause,
    Counts,
    Reason,
    Result,
    Status,
    StepResult,
    Verdict,
    verdict_of_skip,
)
from ci_toolkit.repo.paths import slug
from ci_toolkit.repo.writing import writing
from ci_toolkit.runner.judge import first_line, some_of
from ci_toolkit.runner.log import Log

#: Follows the id of a test that pytest has collected more than once, before the copy's number.
COPY = "\0"


def file_of(test: str) -> str:
    return test.partition("::")[0].partition(COPY)[0]


class _File(Struct):
    job: Job
    #: The latest outcome of each test, in the order of collection.
    cases: dict[str, list[Case]] = {}
    #: The tests that are still to run, or to run again.
    open: dict[str, None] = {}
    steps: list[StepResult] = []
    visits: int = 0
    #: How many workers are in it now.
    visitors: int = 0
    is_split: bool = False
    #: How a test's process ended, if it did.
    ending: Verdict | None = None
    notes: dict[str, None] = {}
    #: None while something has changed since it was reported.
    result: Result | None = None


class Visit:
    """One worker's unbroken stay in one file. It is a step of that file's result."""

    def __init__(self, file: _File, started: events.StepStarted, log: Log, now: float) -> None:
        self.file, self.started, self.log, self.began = file, started, log, now
        self.cases: list[Case] = []
        self.ending: Verdict | None = None


class Files:
    def __init__(self, spread: Spread, control: JobControl, out: Path, emit: events.Emit) -> None:
        self._planned, self._rerun, self._mask = spread.planned, spread.rerun, spread.mask
        self._control, self._out, self._emit = control, out, emit
        self._files: dict[str, _File] = {}
        self._all_narrowed = spread.narrowed
        self._narrowed: set[str] = set()

    def __contains__(self, test: str) -> bool:
        file = self._files.get(file_of(test))
        return bool(file and test in file.cases)

    def narrow(self, names: Iterable[str]) -> None:
        """Some tests of these files are left out."""
        self._narrowed.update(names)

    def expect(self, tests: Mapping[str, Sequence[str]], seconds: Mapping[str, float]) -> None:
        """`tests` is by file."""
        files = [self._file(name, seconds.get(name, 0)) for name in tests]
        for file, own in zip(files, tests.values(), strict=True):
            file.cases |= {test: file.cases.get(test, []) for test in own}
            file.open |= dict.fromkeys(own)
            file.result = None
        pending = tuple(self._result(file, Verdict(Status.PENDING, None, "")) for file in files)
        self._emit(events.JobsFound(self._planned.id, tuple(f.job for f in files), pending))

    def reuse(self, name: str, decision: Decision) -> None:
        """A file is reported as reused at once, or else gets a note on why it runs."""
        file = self._file(name)
        if not decision.reusable:
            file.notes[f"not reused: {decision.why}"] = None
            return
        file.result = self._result(file, verdict_of_skip(Reason(Cause.PASSED_BEFORE, decision.why)))
        self._emit(events.JobEnded(file.result))

    def cases(self, test: str) -> list[Case]:
        return self._files[file_of(test)].cases[test]

    def record(self, test: str, cases: list[Case], final: bool, note: str = "") -> None:
        file = self._file(file_of(test))
        file.cases[test], file.result = cases, None
        if final:
            file.open.pop(test, None)
        if note:
            file.notes[note] = None

    def enter(self, name: str, worker: events.StepStarted, attempt: int) -> Visit:
        file = self._file(name)
        if file.visitors and not file.is_split:
            file.is_split = True
            self._emit(events.Notice(f"{name} is split among workers, and its time is their sum"))
        file.visits += 1
        file.visitors += 1
        path = f"logs/{slug(name)}.{file.visits}.log"
        started = events.StepStarted(file.job, file.job.steps[0], worker.slots, attempt, path)
        self._emit(started)

        def show(data: bytes) -> None:
            self._emit(events.Output(file.job, data))

        log = Log({self._out / path: False}, self._mask, show, self._control.fail)
        return Visit(file, started, log, self._control.now())

    def leave(self, visit: Visit) -> None:
        visit.log.close()
        file, started = visit.file, visit.started
        verdict = _verdict(visit.cases, visit.ending)
        step = StepResult(
            name="test",
            attempt=started.attempt,
            status=verdict.status,
            cause=verdict.cause,
            reason=verdict.reason,
            exit_code=None,
            start_s=round(visit.began, 3),
            duration_s=round(self._control.now() - visit.began, 3),
            wait_s=0,
            pool=started.step.pool,
            slots=started.slots,
            log=started.log,
            cases=tuple(case for case in visit.cases if case.failing),
        )
        file.steps.append(step)
        file.visitors -= 1
        file.result = None
        if visit.ending and visit.ending.status.at_fault:
            file.ending = file.ending or visit.ending
        self._emit(events.StepEnded(file.job, step))
        self.report([file.job.id])

    def report(self, names: Iterable[str]) -> None:
        """Report those of the files that have nothing left to run."""
        for file in map(self._files.__getitem__, names):
            if not (file.open or file.visitors or file.result):
                self._end(file, None)

    def results(self, stopped: Reason) -> list[Result]:
        """`stopped` is why tests may have been left out."""
        for file in self._files.values():
            if not file.result:
                self._end(file, stopped)
        return [file.result for file in self._files.values() if file.result]

    def _file(self, name: str, seconds: float = 0) -> _File:
        if name not in self._files:
            step = replace(self._planned.steps[-1], name="test", est_time=seconds)
            job = replace(
                self._planned, id=name, file=name, est_time=round(seconds, 3), steps=(step,)
            )
            self._files[name] = _File(job)
        return self._files[name]

    def _end(self, file: _File, stopped: Reason | None) -> None:
        cases = [case for own in file.cases.values() for case in own]
        verdict = _verdict(cases, file.ending)
        if stopped and file.open and not verdict.status.at_fault:
            reason = f"{len(file.open)} of its {len(file.cases)} test(s) not run: {stopped.text}"
            verdict = Verdict(Status.CANCELLED, stopped.cause, reason)
        file.result = self._result(file, verdict, cases)
        self._emit(events.JobEnded(file.result))

    def _result(self, file: _File, verdict: Verdict, cases: Sequence[Case] = ()) -> Result:
        job, final = file.job, set(map(id, cases))
        # A step keeps only the failures that another attempt followed.
        steps = [
            replace(s, cases=tuple(c for c in s.cases if id(c) not in final)) for s in file.steps
        ]
        steps.sort(key=lambda step: step.start_s)
        failed = [case.test for case in cases if case.red]
        return Result(
            id=job.id,
            file=job.file,
            suite=job.suite,
            backend=job.backend,
            status=verdict.status,
            cause=verdict.cause,
            reason=verdict.reason,
            est_time=job.est_time,
            start_s=steps[0].start_s if steps else None,
            duration_s=round(sum((s.duration_s for s in steps if s.attempt == 1), 0.0), 3),
            devices=tuple(dict.fromkeys(d for s in steps if s.pool != "cpu" for d in s.slots)),
            attempts=max((step.attempt for step in steps), default=int(bool(cases))),
            log=self._whole_log(job.id, steps),
            rerun=self._rerun(failed or [job.id]),
            counts=Counts.of(cases),
            steps=tuple(steps),
            cases=tuple(cases),
            unrun=tuple(test.partition(COPY)[0] for test in file.open),
            notes=tuple(file.notes),
            parent=self._planned.id,
            narrowed=self._all_narrowed or job.id in self._narrowed,
        )

    def _whole_log(self, name: str, steps: Sequence[StepResult]) -> str | None:
        """Failures come last, where reports look for them."""
        if len(steps) < 2:
            return steps[0].log if steps else None
        path = f"logs/{slug(name)}.log"
        with writing(self._out / path), (self._out / path).open("wb") as whole:
            for step in sorted(steps, key=lambda step: step.status.at_fault):
                with (self._out / step.log).open("rb") as piece:
                    shutil.copyfileobj(piece, whole)
        return path


def _verdict(cases: Sequence[Case], ending: Verdict | None) -> Verdict:
    """`ending` is how a process ended during one of these tests, or why it was stopped."""
    counts = Counts.of(cases)
    if any(case.red for case in cases):
        if ending and ending.status.at_fault:
            return ending._replace(reason=f"{counts}; {ending.reason}")
        return Verdict(Status.FAILED, Cause.TESTS_FAILED, str(counts))
    if ending and ending.status is Status.CANCELLED:
        return ending
    if failed := [case.test for case in cases if case.failing]:
        return Verdict(Status.QUARANTINED, Cause.TESTS_FAILED, f"{counts}: {some_of(failed)}")
    if flaky := [case.test for case in cases if case.flaky]:
        return Verdict(Status.FLAKY, None, f"{counts}; passed on a retry: {some_of(flaky)}")
    if counts.passed:
        return Verdict(Status.PASSED, None, str(counts))
    why = first_line(cases[0].message if cases else "")
    return Verdict(Status.SKIPPED, Cause.SKIPPED_ITSELF, f"every test skipped itself: {why}")
