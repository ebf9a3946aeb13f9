"""The toolkit's side of the controller: its job, its output, its messages and what it leaves."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ci_toolkit.inside.workers import messages
from ci_toolkit.model import events
from ci_toolkit.model.coordination import JobControl
from ci_toolkit.model.result import COVERAGE_FILE, Cause, Result
from ci_toolkit.repo.writing import writing
from ci_toolkit.workers.attempt import TestAttempt
from ci_toolkit.workers.exits import ControllerState, WorkerExit
from ci_toolkit.workers.jobs import ControllerStart
from ci_toolkit.workers.pipes import Pipes
from ci_toolkit.workers.settings import Spread
from ci_toolkit.workers.state import WorkerState

#: Reports are passed on at most this often, so that quick tests do not wake the controller each.
_PAUSE = 0.05


class ControllerLink:
    def __init__(
        self, spread: Spread, control: JobControl, folder: Path, read: Callable[[], None]
    ) -> None:
        self._spread, self._control, self._folder = spread, control, folder
        self._read = read
        self.id, self.state = "", ControllerState()
        #: What pytest's options and plugins say.
        self.options, self._has_options = messages.Ready(), False
        #: How the controller is to be started, while it is not running.
        self.next_start: ControllerStart | None = ControllerStart.USUAL
        self._is_first_start = True
        self._pipes: Pipes | None = None
        self._is_blocked, self._sent_at = False, 0.0
        #: The output so far, while a second start may yet make it irrelevant.
        self._held: bytearray | None = None
        #: When the controller must be ready, or must have exited.
        self._deadline: float | None = None
        #: Every worker has ended its session, and so has told the plugins what it did.
        self._knows_all_workers = True
        #: Why we ended the process, if we did.
        self.expired = ""
        #: The crashes on which the plugins have yet to decide.
        self.undecided_crashes: dict[str, TestAttempt] = {}

    @property
    def is_serving(self) -> bool:
        """Whether workers can be started and answered."""
        return self.state.is_ready and not self.state.is_finishing

    @property
    def lets_worker_report(self) -> bool:
        """Whether the running worker may write the run's reports itself."""
        return False

    def start(self) -> None:
        how, self.next_start = self.next_start, None
        assert how
        self._is_first_start = how is ControllerStart.USUAL
        self.id = f"{self._spread.planned.id} controller{'' if self._is_first_start else ' 2'}"
        prefix = self._folder / f"controller{1 if self._is_first_start else 2}"
        self._pipes, self._is_blocked, self._held = Pipes(prefix), False, bytearray()
        self.expired = ""
        self._control.watch(self._pipes.up, self._read)
        self._control.add(self._spread.processes.controller(self.id, how, prefix))
        self.send_secrets()

    def on_start(self) -> None:
        lane = self._spread.run.lane
        setting_up = lane.setup_timeout if lane.container or lane.uv else 0
        self._deadline = self._control.now() + lane.timeout + setting_up

    def receive(self) -> Iterator[Any]:
        for message in self._pipes.receive() if self._pipes else ():
            if isinstance(message, messages.Ready):
                self.state = self.state._replace(is_ready=True)
                self._deadline = self._deadline if self.state.is_finishing else None
                self.show_held_output()
            elif isinstance(message, messages.Finished):
                self.state = self.state._replace(finished=message)
            yield message

    def take_options(self, options: messages.Ready) -> bool:
        """Only the first session's count. Returns whether these are that one's."""
        is_first, self._has_options = not self._has_options, True
        self.options = options if is_first else self.options
        return is_first

    def introduce(self, worker: WorkerState, workers: int) -> list[Any]:
        """Returns the messages that begin the worker's session, if it need not wait for those."""
        if self.state.is_ready and not (worker.is_known_to_controller or self._control.halted):
            worker.is_known_to_controller = True
            self.send(messages.AddWorker(worker.name, workers))
        return []

    def note_exit(self, worker: WorkerState, ending: WorkerExit) -> None:
        if worker.is_known_to_controller:
            self._knows_all_workers &= ending.ended_its_session
            error = "" if ending.ended_its_session else ending.verdict.reason
            self.send(messages.WorkerDown(worker.name, error))

    def asks_plugins_about(self, crash: TestAttempt) -> bool:
        """Whether a plugin is to say if the crashed test runs again, as under xdist."""
        assert isinstance(crash.report, messages.Failure)
        if asks := self.options.handles_crashes:
            self.undecided_crashes[crash.test] = crash
            self.send(crash.report._replace(ask=True))
        return asks

    def send_secrets(self) -> None:
        if self._spread.mask.values:
            self.send(self._secrets())

    def report(self, message: Any) -> None:
        """Sends a message that can wait a moment."""
        if self._pipes:
            self._pipes.queue(message)
            if self._control.now() > self._sent_at + _PAUSE:
                self._flush()

    def send(self, message: Any) -> None:
        self._sent_at = -_PAUSE - 1
        self.report(message)

    def finish(self, has_run_all: bool, why_stopped: str) -> None:
        self.state = self.state._replace(is_finishing=True)
        self._deadline = self._control.now() + self._spread.run.lane.timeout
        self.send(messages.Finish(has_run_all and self._knows_all_workers, why_stopped))

    def on_tick(self) -> None:
        if self._deadline and self._control.now() > self._deadline:
            self.expire(f"timed out after {self._spread.run.lane.timeout:g} s")
        self._flush()

    def expire(self, why: str) -> None:
        self._deadline, self.expired = None, why
        self._control.expire(self.id)

    def on_output(self, data: bytes) -> None:
        if self._held is None:
            self._control.emit(events.Output(self._spread.planned, data))
        else:
            self._held += data

    def show_held_output(self) -> None:
        held, self._held = self._held, None
        if held:
            self.on_output(bytes(held))

    def on_exit(self) -> None:
        assert self._pipes
        for descriptor in (self._pipes.up, *([self._pipes.down] if self._is_blocked else [])):
            self._control.unwatch(descriptor)
        self.close()
        self._take_files()

    def plans_second_start(self, result: Result) -> bool:
        """The conftests may have failed only because they saw no device."""
        has_failed = not self.state.is_ready and result.cause is not Cause.NOT_STARTED
        if has_failed and self._is_first_start and (how := self._spread.processes.second_start()):
            self._control.emit(
                events.Notice(f"pytest did not start with no device, so it starts {how}")
            )
            self.next_start = how
        return bool(self.next_start)

    def close(self) -> None:
        pipes, self._pipes, self._deadline = self._pipes, None, None
        if pipes:
            pipes.close()

    def _secrets(self) -> messages.HideSecrets:
        return messages.HideSecrets(self._spread.mask.declared, list(self._spread.mask.inferred))

    def _take_files(self) -> None:
        """Takes a part's coverage data, and the reports that were written in a container."""
        _copy(self._folder / "coverage", self._control.out / COVERAGE_FILE)
        top, target = self._folder / "reports", self._spread.reports_to
        if target and not top.is_symlink():
            for path in top.rglob("*"):
                _copy(path, target / path.relative_to(top))

    def _flush(self) -> None:
        if not self._pipes:
            return
        self._sent_at = self._control.now()
        was_blocked, self._is_blocked = self._is_blocked, not self._pipes.flush()
        if self._is_blocked and not was_blocked:
            self._control.watch(self._pipes.down, self._flush, writable=True)
        elif was_blocked and not self._is_blocked:
            self._control.unwatch(self._pipes.down)


def _copy(source: Path, target: Path) -> None:
    """A copy, which belongs to the calling user whoever wrote the original."""
    if source.is_file() and not source.is_symlink():
        with writing(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                target.unlink()
            shutil.copyfile(source, target)
