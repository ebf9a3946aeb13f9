"""Submits the chunks, watches them, and resubmits what was lost. It cancels only its own jobs."""

import signal
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from ci_toolkit.model.errors import HostError
from ci_toolkit.model.result import Cause, Reason, Run
from ci_toolkit.repo.writing import lock_alone, write_whole, writing
from ci_toolkit.services.slurm import client
from ci_toolkit.services.slurm.chunks import as_part, settled, was_lost
from ci_toolkit.services.slurm.state import LONGEST_ARRAY, State, Submission, Todo, ended_jobs
from ci_toolkit.stop import on_stop_signal, signal_name

#: A controller may be restarting. After this long without an answer, the jobs are left running.
_CONTROLLER_PATIENCE = 600.0
_CANCEL_PATIENCE = 5.0
#: A reason that rules a task out must last for this many of the longest pauses.
_HOPELESS_POLLS = 8


class Driver:
    def __init__(self, state: State, folder: Path, say: Callable[[str], None]) -> None:
        self._state = state
        self._folder = folder
        self._say = say
        self._reported: set[str] = set()
        self._progress = ""
        self._hopeless_since: dict[str, float] = {}
        self.signal: int | None = None
        #: Why the jobs were cancelled, if they were.
        self.stopped: Reason | None = None

    def drive(self, detach: bool) -> list[Run] | None:
        """The chunks as parts of one run; None if the jobs were left running."""
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            lock = (self._folder / "slurm.lock").open("w")
        with lock, on_stop_signal(self._interrupt):
            taken = f"another process is already watching {self._folder}. Stop it first."
            lock_alone(lock.fileno(), taken)
            try:
                self._submit([part for part, tries in self._state.tries.items() if not tries])
            except HostError:
                self._cancel()
                raise
            if detach and not self.signal:
                return None
            self._watch()
            if self.signal == signal.SIGHUP:  # A lost login is no reason to lose the work.
                return None
            if self.signal:
                self.stopped = Reason(Cause.SIGNAL, f"stopped by {signal_name(self.signal)}")
            if self.stopped:
                self._cancel()
            return [
                as_part(self._state, self._folder, part, self.stopped) for part in self._state.tries
            ]

    def _interrupt(self, number: int) -> None:
        self.signal = self.signal or number

    def _submit(self, parts: Sequence[str]) -> None:
        for start in range(0, len(parts), LONGEST_ARRAY):
            self._submit_array(parts[start : start + LONGEST_ARRAY])

    def _submit_array(self, parts: Sequence[str]) -> None:
        state = self._state
        new = {part: Submission(state.rounds, index, "") for index, part in enumerate(parts)}
        for part, submission in new.items():
            done = settled(self._folder, state.tries[part])
            todo = Todo(part, tuple(id for id in state.run.planned[part] if id not in done))
            write_whole(self._folder / submission.folder / "todo.json", msgspec.json.encode(todo))
        job_id, cluster = client.submit(
            state.sbatch_options(len(parts)), state.script(self._folder)
        )
        for part, submission in new.items():
            submission.job_id, submission.cluster = job_id, cluster
            state.tries[part].append(submission)
        state.rounds += 1
        state.save(self._folder)
        self._say(f"submitted Slurm job {job_id}: {len(parts)} task(s)")

    def _watch(self) -> None:
        interval, answered = 0.5, time.monotonic()
        while self._open() and not self.signal and not self.stopped:
            wake_at = time.monotonic() + min(interval, self._state.settings.poll)
            while time.monotonic() < wake_at and not self.signal:
                time.sleep(0.05)
            interval *= 1.5
            try:
                jobs = [submission.job for submission in self._open().values()]
                tasks = {} if self.signal else client.tasks(self._state.job_name, jobs)
            except HostError as error:
                if time.monotonic() - answered > _CONTROLLER_PATIENCE:
                    raise HostError(
                        f"{error} The jobs go on; use --resume {self._folder}."
                    ) from error
                continue
            answered = time.monotonic()
            if not self.signal:
                self._take_in(tasks)

    def _open(self) -> dict[str, Submission]:
        return {part: t[-1] for part, t in self._state.tries.items() if t and t[-1].end is None}

    def _take_in(self, tasks: dict[tuple[client.JobId, int], client.Task]) -> None:
        state, again = self._state, []
        queue: Counter[str] = Counter()
        for part, submission in self._open().items():
            task = tasks.get((submission.job, submission.index))
            if not (task and task.hopeless):
                self._hopeless_since.pop(part, None)
            elif (
                time.monotonic() - self._hopeless_since.setdefault(part, time.monotonic())
                >= _HOPELESS_POLLS * state.settings.poll
            ):
                why = f"Slurm job {submission.job_id} can never start: {task.reason}"
                self.stopped = Reason(Cause.ENVIRONMENT, why)
            self._report_jobs(submission)
            if task and not task.ended:
                pending = task.state == "PENDING"
                queue[f"waiting ({task.reason})" if pending else task.state.lower()] += 1
                continue
            submission.end = task.state if task else "gone from the queue"
            if not task and was_lost(self._folder, submission):
                # If it is only hidden from us, it must not run beside its replacement.
                with suppress(HostError):
                    id = f"{submission.job_id}_{submission.index}"
                    client.cancel([client.JobId(id, submission.cluster)])
            if self._deserves_another_try(part):
                self._say(
                    f"chunk {part} was lost ({submission.end}); resubmitting what had not finished"
                )
                again.append(part)
        try:
            self._submit([] if self.stopped else again)
        except HostError as error:
            self.stopped = Reason(Cause.ENVIRONMENT, str(error))
        state.save(self._folder)
        progress = ", ".join(f"{count} {what}" for what, count in sorted(queue.items()))
        if progress and progress != self._progress:
            self._say(f"tasks: {progress}")
        self._progress = progress

    def _deserves_another_try(self, part: str) -> bool:
        state, tries = self._state, self._state.tries[part]
        unfinished = len(settled(self._folder, tries)) < len(state.run.planned[part])
        tries_left = len(tries) <= state.settings.resubmits
        return unfinished and tries_left and was_lost(self._folder, tries[-1])

    def _report_jobs(self, submission: Submission) -> None:
        for result in ended_jobs(self._folder / submission.folder):
            if result.id not in self._reported and (result.status.green or result.status.at_fault):
                self._reported.add(result.id)
                place = f"[{len(self._reported)}/{len(self._state.run.results)}] "
                # The jobs that stand in for a planned one cannot be counted before they have run.
                is_planned = result.id in self._state.pending
                self._say(f"{result.status:<9} {place if is_planned else ''}{result.id}")

    def _cancel(self) -> None:
        ids = {submission.job for submission in self._open().values()}
        if not ids:
            return
        # Slurm may signal a test before its task, which then takes the test's death for a failure.
        for submission in self._open().values():
            submission.end = "CANCELLED"
        deadline = time.monotonic() + _CANCEL_PATIENCE
        try:
            client.cancel(ids)
            while (left := deadline - time.monotonic()) > 0.5:
                tasks = client.tasks(self._state.job_name, ids, left)
                if all(task.ended for task in tasks.values()):
                    break
                time.sleep(0.25)
        except HostError as error:
            commands = "; ".join(map(" ".join, client.cancel_commands(ids)))
            self._say(f"warning: {error} Run: {commands}")
