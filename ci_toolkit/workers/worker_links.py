"""The toolkit's side of the workers: their jobs, their pipes and their time limits."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from ci_toolkit.inside.workers import messages
from ci_toolkit.model.coordination import JobControl
from ci_toolkit.model.result import Cause, Reason
from ci_toolkit.workers.pipes import Pipes
from ci_toolkit.workers.requirements import WHOLE_POOL, Mode, WorkerRequirements
from ci_toolkit.workers.settings import Spread
from ci_toolkit.workers.state import BEFORE_TESTS, Phase, Workers, WorkerState
from ci_toolkit.workers.warm_parents import WarmParents


class WorkerLinks:
    def __init__(
        self, spread: Spread, control: JobControl, folder: Path, read: Callable[[WorkerState], None]
    ) -> None:
        self._spread, self._control, self._folder, self._read = spread, control, folder, read
        self._numbers = count(1)
        self._pipes: dict[WorkerState, Pipes] = {}
        self.workers, self.parents = Workers(), WarmParents(spread, control)
        self.has_had_whole_pool = False
        #: The files that no new worker imports, as workers name them.
        self._crashing_imports: set[str] = set()
        #: When the lane's time is up. Its clock starts with the first import of a test file.
        self._deadline: float | None = None

    @property
    def usable_devices(self) -> int:
        return self._control.usable(self._spread.planned.steps[0].pool)

    def start(self, kind: WorkerRequirements) -> None:
        spread, number = self._spread, next(self._numbers)
        role = "session" if spread.placement.is_single else "worker"
        worker = WorkerState(f"{spread.planned.id} {role} {number}", f"w{number}", kind)
        prefix, width = self._folder / worker.name, len(kind.only) or kind.width
        if kind.mode is Mode.WHOLE_POOL:
            width = min(self.usable_devices, spread.placement.widths[-1])
        self.has_had_whole_pool |= kind == WHOLE_POOL
        self._pipes[worker], self.workers[worker.id] = Pipes(prefix), worker
        self._control.watch(self._pipes[worker].up, lambda: self._read(worker))
        job = spread.processes.worker(worker.id, kind, width, prefix, self._crashing_imports)
        self._control.add(self.parents.prepared(job))

    def warm_up(self, kind: WorkerRequirements) -> None:
        """Starts the parent of such workers ahead of them."""
        if not self.parents.is_cold:
            self.parents.prepared(self._spread.processes.worker("", kind, 0, self._folder, ()))

    def receive(self, worker: WorkerState) -> list[Any]:
        return self._pipes[worker].receive()

    def send(self, worker: WorkerState, message: Any) -> None:
        self._pipes[worker].send(message)

    def begin_session(self, name: str, first: Sequence[Any] = (messages.Begin(),)) -> None:
        for worker in (w for w in self.workers.having(Phase.STARTING) if w.name == name):
            worker.phase = Phase.COLLECTING
            for message in first:  # The secrets may be more than the pipe holds.
                self._pipes[worker].queue(message)
            self._pipes[worker].flush()

    def note_import(self, worker: WorkerState, path: str) -> None:
        worker.importing, now = path, self._control.now()
        if worker.phase is Phase.COLLECTING:
            self._deadline = self._deadline or now + self._spread.run.lane.timeout
            worker.begin(Phase.COLLECTING, now, self._spread.import_limit if path else None)

    def bar_import(self, path: str) -> bool:
        """Keeps new workers from importing a file. Returns whether they would have until now."""
        is_new = path not in self._crashing_imports
        self._crashing_imports.add(path)
        return is_new

    def begin_test(self, worker: WorkerState, test: str) -> None:
        worker.begin(Phase.TESTING, self._control.now(), self._spread.run.lane.test_timeout)
        worker.earlier_test, worker.test = worker.test, test
        worker.tests.append(test)

    def send_test(
        self, worker: WorkerState, following: str | None, upcoming: Iterable[str], **more: Any
    ) -> None:
        positions = worker.collected or {}
        ahead = [positions[test] for test in takewhile(positions.__contains__, upcoming)]
        position, next_position = positions[worker.test], positions.get(following or "")
        self.send(worker, messages.RunTest(position, next_position, upcoming=ahead, **more))

    def stop(self, worker: WorkerState, message: messages.Exit) -> None:
        """The worker's fixtures have yet to be torn down, and on a faulted device they may hang."""
        lane = self._spread.run.lane
        limit = lane.test_timeout or (lane.exit_wait if worker.faulted else None)
        worker.begin(Phase.EXITING, self._control.now(), limit)
        worker.earlier_test, worker.excused = worker.test, message.excused
        worker.was_stopped = message.ends_run and bool(message.stopped)
        self._pipes[worker].send(message)

    def dismiss(self, workers: Iterable[WorkerState]) -> None:
        """Drops workers whose sessions have not begun."""
        for worker in workers:
            if worker.phase is Phase.QUEUED:
                self._control.withdraw(worker.id)
                self.forget(worker)
            else:
                worker.dismissed, worker.phase = True, Phase.EXITING
                self._pipes[worker].send(messages.Exit())

    def forget(self, worker: WorkerState) -> None:
        pipes = self._pipes.pop(worker)
        self._control.unwatch(pipes.up)
        pipes.close()
        del self.workers[worker.id]

    def close(self) -> None:
        for pipes in self._pipes.values():
            pipes.close()

    def enforce_limits(self) -> Reason | None:
        """Ends the workers that are late. If the whole lane is, it returns that as a reason."""
        for pipes in self._pipes.values():
            pipes.flush()
        for worker in [w for w in self.workers.values() if w.is_late(self._control.now())]:
            self._read(worker)  # The worker may have been in time, while we were held up.
        now = self._control.now()
        if self._deadline and now > self._deadline:
            return self.time_out_lane()
        for worker in (worker for worker in self.workers.values() if worker.is_late(now)):
            self.expire(worker, Reason(Cause.TIME_LIMIT, f"timed out after {worker.limit:g} s"))
        return None

    def time_out_lane(self) -> Reason:
        why = f"the lane timed out after {self._spread.run.lane.timeout:g} s"
        self._deadline, reason = None, Reason(Cause.TIME_LIMIT, why)
        for worker in self.workers.having(*BEFORE_TESTS, Phase.TESTING, Phase.EXITING):
            self.expire(worker, reason)
        return reason

    def expire(self, worker: WorkerState, reason: Reason) -> None:
        if not worker.expired:
            worker.expired = reason
            if not worker.exited:
                with suppress(OSError):  # The process can then tell this from a cancelled run.
                    (self._folder / f"{worker.name}.expired").touch()
                self._control.expire(worker.id)
