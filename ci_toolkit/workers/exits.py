"""Decides what the exit of a worker or of the controller means. Pure."""

import re
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from ci_toolkit.inside.workers.messages import Finished
from ci_toolkit.model.result import LONGEST_MESSAGE, Cause, Result, Status, Verdict
from ci_toolkit.rules.retry import first_match
from ci_toolkit.workers.state import Phase, WorkerState

#: pytest's exit status for a session with no test, which a plugin may also set after tests.
_NO_TESTS = 5
_SET_TO_NO_TESTS = Verdict(
    Status.FAILED, Cause.EXIT_STATUS, "a conftest or a plugin set the exit status to 5"
)
_STACK = re.compile(
    r"(?:Current thread 0x|Thread 0x|Stack \().*most recent call first.*(?:\n  .*)+"
)


class ExitKind(Enum):
    #: The worker had no memory to start with, beside the others. Nothing has failed.
    RAN_SHORT = auto()
    #: The run is being stopped, so the exit says nothing about the tests.
    CANCELLED = auto()
    IN_TEST = auto()
    IN_IMPORT = auto()
    #: The worker never asked for a test. It is not replaced, so that this cannot loop.
    WITHOUT_TESTS = auto()
    AS_TOLD = auto()


class WorkerExit(NamedTuple):
    kind: ExitKind
    verdict: Verdict
    #: What the session has to answer for, since no test does.
    failure: Verdict | None = None

    @property
    def ended_its_session(self) -> bool:
        """Whether the controller's plugins have heard what the worker did."""
        return self.verdict.cause in (None, Cause.EXIT_STATUS, Cause.DESELECTED)


def worker_exit(
    worker: WorkerState, result: Result, restart_on: Sequence[str], is_wrong_usage: bool
) -> WorkerExit:
    verdict = result.verdict
    if worker.ran_short_at_start:
        reason = "it ran out of memory"
        return WorkerExit(ExitKind.RAN_SHORT, Verdict(Status.FAILED, Cause.OUT_OF_MEMORY, reason))
    if result.status is Status.CANCELLED or is_wrong_usage:
        return WorkerExit(ExitKind.CANCELLED, verdict)
    if expired := worker.expired:
        verdict = Verdict(Status.TIMEOUT, expired.cause, "; ".join([expired.text, *result.notes]))
    if worker.phase is Phase.TESTING:
        is_hosts = verdict.status is Status.ERROR
        return WorkerExit(ExitKind.IN_TEST, verdict, verdict if is_hosts else None)
    if worker.phase is Phase.EXITING:
        failure = _failure_at_exit(worker, verdict, result.exit_code, restart_on)
        return WorkerExit(ExitKind.AS_TOLD, verdict, failure)
    if worker.importing:
        return WorkerExit(ExitKind.IN_IMPORT, verdict)
    # Errors in collection are in their files' results.
    is_explained = worker.failed and verdict.cause is Cause.EXIT_STATUS
    return WorkerExit(ExitKind.WITHOUT_TESTS, verdict, None if is_explained else verdict)


def as_crash(verdict: Verdict, when: str = "") -> Verdict:
    """Such a process has failed, whatever its exit status."""
    if verdict.status is Status.TIMEOUT:
        return verdict._replace(reason=verdict.reason + when)
    killed = verdict.cause in (Cause.CRASH, Cause.OUT_OF_MEMORY)
    cause = verdict.cause if killed else Cause.UNFINISHED
    return Verdict(Status.FAILED, cause, f"pytest ended{when}: {verdict.reason}")


def with_stack(reason: str, output: str, file: str) -> str:
    """The reason, and the stack that the dying process logged, down to the test's own frame."""
    name = file.rpartition("/")[2]
    lines = max(_STACK.findall(output), key=lambda stack: name in stack, default="").splitlines()
    in_file = [number for number, line in enumerate(lines) if name in line]
    return "\n".join([reason, *(lines[: in_file[-1] + 1] if in_file else lines)])[:LONGEST_MESSAGE]


def repeats_fault(worker: WorkerState, texts: Sequence[str], restart_on: Sequence[str]) -> bool:
    """Whether a failure only repeats the device fault that a test has already answered for."""
    return worker.faulted and bool(first_match(restart_on, texts))


def _failure_at_exit(
    worker: WorkerState, verdict: Verdict, status: int | None, restart_on: Sequence[str]
) -> Verdict | None:
    if worker.faulted and verdict.status is not Status.ERROR:
        # A spoilt context may crash or hang the exit, but it does not set a session's status.
        if worker.session_status is None:
            has_died = verdict.cause in (Cause.CRASH, Cause.TIME_LIMIT, Cause.NO_EXIT)
            if has_died or repeats_fault(worker, [worker.printed], restart_on):
                return None
        elif not (status := worker.session_status):
            return None
    if status == _NO_TESTS and worker.has_passed:
        verdict = _SET_TO_NO_TESTS
    is_explained = worker.failed and not worker.excused and status == 1
    is_explained = is_explained or (worker.was_stopped and status in (1, 2))
    if verdict.cause is Cause.DESELECTED or verdict.status.green or is_explained:
        return None
    if worker.finished and worker.finished.why_red:
        return verdict._replace(reason=worker.finished.why_red)
    return verdict._replace(reason=f"after its last test: {verdict.reason}")


class ControllerState(NamedTuple):
    is_ready: bool = False
    #: The controller has been told to end its session, and `finished` is its answer.
    is_finishing: bool = False
    finished: Finished | None = None


class ControllerFailure(NamedTuple):
    verdict: Verdict
    #: Why the workers must be stopped, if any may still be running.
    stops: str = ""


def controller_failure(
    state: ControllerState, result: Result, expired: str, has_tests: bool, is_red: bool
) -> ControllerFailure | None:
    """`is_red` says that a test, a worker or a stop explains pytest's status 1 or 2."""
    verdict, finished = result.verdict, state.finished
    if expired and verdict.cause is Cause.TIME_LIMIT:
        verdict = verdict._replace(reason=expired)
    if not state.is_finishing or not (finished or verdict.status.at_fault):
        what = "pytest's controller ended early" if state.is_ready else "pytest did not start"
        status = verdict.status if verdict.status.at_fault else Status.FAILED
        cause = verdict.cause or Cause.UNFINISHED
        return ControllerFailure(Verdict(status, cause, f"{what}: {verdict.reason}"), what)
    if result.exit_code == _NO_TESTS and has_tests:
        return ControllerFailure(_SET_TO_NO_TESTS)
    if not verdict.status.at_fault or (finished and is_red and result.exit_code in (1, 2)):
        return None
    why = finished and finished.why_red
    why = why or f"no test explains how pytest ended ({verdict.reason})"
    return ControllerFailure(verdict._replace(reason=why))
