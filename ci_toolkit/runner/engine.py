"""The dispatcher: asks the scheduler, the host and the supervisor in turn, and emits events.

It never prints and never starts a process itself.
"""

import heapq
import itertools
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ci_toolkit.model.coordination import Coordinator, JobControl, Preloaded
from ci_toolkit.model.errors import HostError, ToolkitError
from ci_toolkit.model.events import (
    Emit,
    Event,
    JobEnded,
    Notice,
    StepEnded,
    StepStarted,
    Stopping,
    Tick,
)
from ci_toolkit.model.job import Hooks, Job, OnFailure, WarmStart, Work
from ci_toolkit.model.result import (
    Cause,
    Reason,
    Result,
    Status,
    StepResult,
    Ties,
    Verdict,
    device_label,
    verdict_of_skip,
)
from ci_toolkit.rules.retry import no_retry_note, why_not_retried
from ci_toolkit.runner.attempt import Attempt, RunContext
from ci_toolkit.runner.host.admission import Admission, StepLeases
from ci_toolkit.runner.host.busy_devices import MemoryGuard
from ci_toolkit.runner.host.leases import release
from ci_toolkit.runner.host.parents import ColdParent
from ci_toolkit.runner.host.supervisor import Ending, RunningStep, Supervisor
from ci_toolkit.runner.mask import mask_of
from ci_toolkit.runner.packing.packer import Packer, alone
from ci_toolkit.runner.progress import JobProgress
from ci_toolkit.runner.proof import Proof
from ci_toolkit.runner.scheduler import HOST, LeaseRequest, ReadyStep, Scheduler, StepStart
from ci_toolkit.runner.trials import JobTrials
from ci_toolkit.stop import signal_name

_TICK = 0.2
#: How often leases that other runs hold are tried again.
_POLL = 0.05
#: How often a job looks whether its warm parent has ended its imports.
_PARENT_POLL = 0.01
_TO_THE_FRONT, _TO_THE_BACK = 10**9, 10**8
#: How often a memory reading that a step waits for is looked for.
_READING_POLL = 0.003
#: A cancelled workflow gives 7 s in all. A step that has not ended by now is left to its keeper.
_STOP_PATIENCE = 5.0


def reason_of(fault: ToolkitError) -> Reason:
    return Reason(
        Cause.ENVIRONMENT if isinstance(fault, HostError) else Cause.WRONG_USAGE, str(fault)
    )


class Engine:
    def __init__(
        self,
        work: Work,
        out: Path,
        env: Mapping[str, str],
        emit: Emit,
        parent: ColdParent | None = None,
    ) -> None:
        self._began = time.monotonic()
        self.out, self.emit = out, emit
        self.coordinator: Coordinator | None = None
        self._pools = {pool.name: pool for pool in work.pools}
        self._device_pools = {pool.name for pool in work.pools if pool.backend}
        self._scheduler = Scheduler(work.pools, work.limit)
        self._memory = MemoryGuard(work.rules, emit)
        self._admission = Admission(self._pools, work.rules, env, self._memory, emit)
        self._supervisor = Supervisor(env, parent)
        self.packer = Packer(self._scheduler, self._supervisor, self.now, emit, self._dispatch_soon)
        self.proof = Proof(self._pools, self._supervisor, self.now)
        self.packer.tell(self.proof.on_reading)
        self.ties: list[Ties] = []
        self.mask = mask_of(work, env)
        root = Path(work.root).absolute()
        self._context = RunContext(work, root, out, env, self.mask, self._emit, self.fail)
        self._prepared: list[Hooks] = []
        self._awaited = {id for job in work.jobs for id in job.after}
        self._setup_ids = {job.id for job in work.setup}
        self._open: dict[str, JobProgress] = {}
        self._running: dict[str, tuple[Attempt, StepLeases]] = {}
        self._processes: dict[str, RunningStep] = {}
        self._ranks = itertools.count()
        #: Attempts that must wait: when each is due, its job's rank and id, and its number.
        self._delayed: list[tuple[float, int, str, int]] = []
        self._results: dict[str, Result] = {}
        self._trials = JobTrials(self._pools if work.tries_devices else {}, self)
        #: The jobs that have failed, which run again if their device is found to be bad.
        self._failed: dict[str, JobProgress] = {}
        #: Those of them whose failure stops the others, unless the trial under way clears it.
        self._awaiting_trial: list[JobProgress] = []
        self.bad_devices: list[str] = []
        self._dispatch_at = 0.0
        self._stopped_at: float | None = None
        self._failures_left = work.max_fail
        #: Every step that has held devices. Those of a warm-up or a worker are in no result.
        self.device_steps: list[StepResult] = []
        #: Why no further job may start.
        self.halted: Reason | None = None
        self.signal: int | None = None
        self.fault: ToolkitError | None = None

    def now(self) -> float:
        return time.monotonic() - self._began

    def interrupt(self, number: int) -> None:
        """Stops the run from a signal handler. The keepers act even if this loop is busy."""
        self.signal = number
        self.halted = Reason(Cause.SIGNAL, f"stopped by {signal_name(number)}")
        self._supervisor.stop_steps()

    def fail(self, fault: ToolkitError) -> None:
        """The host has failed, or the user's input is wrong: stop everything."""
        self.fault = self.fault or fault
        self.stop(reason_of(fault))

    def stop(self, why: Reason) -> None:
        self.halted = self.halted or why
        self._supervisor.stop_steps()

    def run(self, jobs: Sequence[Job]) -> list[Result]:
        """Run jobs, given in rank order. Each gets exactly one result."""
        self._results = {}
        self._warm_up(jobs)
        self.packer.begin(jobs, self._pools)
        self._open = {
            job.id: JobProgress(job, n, ready_at=self.now()) for n, job in enumerate(jobs)
        }
        # All are queued before any ends, so that an end reaches the jobs that wait for it.
        for rank, job in enumerate(jobs):
            if job.skip is None:
                self._scheduler.submit(ReadyStep(rank, job, 0))
        for job in jobs:
            if job.skip is not None:
                self._end(self._open[job.id], verdict_of_skip(job.skip))
        self._end_what_cannot_fit()
        self._loop()
        return list(self._results.values())

    def coordinate(
        self, new: Callable[[JobControl], Coordinator], planned: Sequence[Job]
    ) -> list[Result]:
        """Run the workers that a coordinator adds. The methods of `JobControl` are for it.

        `planned` does not run. Its steps say in which pools the workers book memory.
        """
        self.packer.begin(planned, self._pools)
        self.coordinator = coordinator = new(self)
        coordinator.begin()
        self._loop()
        return coordinator.finish()

    def add(self, job: Job) -> None:
        # The devices that a step names are kept idle for it, so it goes first.
        rank = next(self._ranks) - 2 * _TO_THE_FRONT * bool(job.steps[0].only)
        progress = self._open[job.id] = JobProgress(job, rank)
        heapq.heappush(self._delayed, (self.now(), progress.rank, job.id, 1))
        self._dispatch_soon()

    def follow(self, job: Job, on_answer: Callable[[Preloaded | None], None]) -> None:
        step = job.steps[0]
        assert step.warm
        env, scratch = self._context.temp_folder(step)
        env |= self._context.for_parent(job, step, step.warm)

        def hear(answer: Preloaded | None) -> None:
            on_answer(answer)
            self._dispatch_soon()

        self._supervisor.follow(step.warm, env, scratch, hear)

    def preload(self, warm: WarmStart, request: dict[str, Any]) -> None:
        if parent := self._supervisor.following(warm):
            parent.preload(request)

    def withdraw(self, id: str) -> None:
        del self._open[id]
        for ready in [ready for ready in self._scheduler.waiting() if ready.job.id == id]:
            self._scheduler.withdraw(ready)
        self._admission.stop_waiting()

    def expire(self, id: str) -> None:
        self._supervisor.expire(self._processes[id])

    def flush(self, id: str) -> None:
        if id in self._processes:
            self._supervisor.flush(self._processes[id])

    def cpu_seconds(self, id: str) -> float | None:
        return self._supervisor.cpu_seconds(self._processes[id])

    def usable(self, pool: str) -> int:
        return self._scheduler.usable(pool)

    def reserve(self, pool: str, ids: Collection[str]) -> None:
        self._scheduler.reserved[pool] = ids
        self._dispatch_soon()

    def set_aside(self, pool: str, ids: Sequence[str]) -> None:
        self.bad_devices.append(device_label(pool, ids))
        self._memory.set_aside.extend(d.key for d in self._pools[pool].devices if d.id in ids)
        self._retire_devices()

    def watch_memory(self, on_reading: Callable[[str, float], None]) -> None:
        self.packer.tell(on_reading)

    def watch(self, descriptor: int, on_ready: Callable[[], None], writable: bool = False) -> None:
        self._supervisor.watch(descriptor, on_ready, writable)

    def unwatch(self, descriptor: int) -> None:
        self._supervisor.unwatch(descriptor)

    def _emit(self, event: Event) -> None:
        (self.coordinator.on_event if self.coordinator else self.emit)(event)

    def _has_work(self) -> bool:
        awaits_more = self.coordinator and self.coordinator.is_waiting and not self.halted
        return bool(self._open or awaits_more)

    def _loop(self) -> None:
        tick_at = check_at = self._dispatch_at = 0.0
        while self._has_work():
            if self.halted:
                self._wind_down(self.halted)
            try:
                if not self.halted and self.now() >= self._dispatch_at:
                    self._dispatch()
                if self.now() >= check_at:
                    check_at = self.now() + _POLL
                    self._restore_leases()
            except HostError as fault:
                self.fail(fault)
            if self.now() >= tick_at:
                tick_at = self.now() + _TICK
                self._emit(Tick())
                self.packer.check()
            if self._has_work() and (self._running or not self.halted):
                wake_at = tick_at if self.halted else min(tick_at, self._dispatch_at)
                self._supervisor.wait(min(wake_at, check_at) - self.now())

    def close(self) -> None:
        for _, leases in self._running.values():
            release(leases.descriptors)
        self._admission.close()
        self._supervisor.close(patience=60 if self.signal is None else 1)
        self._context.temp_caches.close()
        for hooks in self._prepared:
            hooks.close(wait=self.signal is None)
        if self.coordinator:
            self.coordinator.close()

    def _warm_up(self, jobs: Sequence[Job]) -> None:
        users = {step.warm: (job, step) for job in jobs for step in job.steps}
        for warm, (job, step) in users.items():
            if warm and not self.halted:
                obstacle = self._supervisor.warm_up(warm, self._context.for_parent(job, step, warm))
                if obstacle and not self.halted:
                    why = self._context.mask.text(obstacle)
                    self._emit(Notice(f"no warm start, so files run cold: {why}", warning=True))

    def _submit(self, progress: JobProgress, position: int) -> None:
        job = progress.job
        can_wait = job.hooks.can_wait(job.steps[position:])
        ready = ReadyStep(progress.rank + (_TO_THE_BACK if can_wait else 0), job, position)
        if self._scheduler.fits(ready.step):
            progress.ready_at = self.now()
            self._scheduler.submit(ready)
        else:
            self._end_unfit(ready)

    def _dispatch_soon(self) -> None:
        self._dispatch_at = 0.0

    def _dispatch(self) -> None:
        while self._delayed and self._delayed[0][0] <= self.now():
            _, rank, id, number = heapq.heappop(self._delayed)
            if not (progress := self._open.get(id)):  # It was withdrawn.
                continue
            parent = self._supervisor.following(progress.job.steps[0].warm)
            if parent and parent.is_busy:
                heapq.heappush(self._delayed, (self.now() + _PARENT_POLL, rank, id, number))
            else:
                progress.begin_attempt(number)
                self._submit(progress, 0)
        refused = self._start_what_can_start()
        next_due = self._delayed[0][0] if self._delayed else float("inf")
        pause = _READING_POLL if self._memory.is_asking else _POLL if refused else 1
        self._dispatch_at = min(next_due, self.now() + pause)

    def _restore_leases(self) -> None:
        """Takes again the leases whose files were deleted, since such a lock keeps nobody out."""
        held = {id: {*a.descriptors, *a.job_descriptors} for id, (_, a) in self._running.items()}
        restored = set(self._admission.restore(one for own in held.values() for one in own))
        for id in (id for id, own in held.items() if own & restored):
            self._supervisor.hand_over(self._processes[id], list(held[id] & restored))
            text = f"the lease files of {id} were deleted, and are restored"
            self._emit(Notice(text, warning=True))

    def _start_what_can_start(self) -> set[LeaseRequest]:
        refused = {LeaseRequest(key, 1) for key in self._memory.begin_round(self.now())}
        while not self.halted and (start := self._scheduler.next(self.now(), refused)):
            answer = self._admission.admit(start, self.now())
            if isinstance(answer, StepLeases):
                self._start(start, answer)
                continue
            refused.add(answer)
            if answer == LeaseRequest(HOST, 1):
                self._scheduler.postpone(start.ready)
        self._retire_devices()
        is_idle = all(attempt.step.controller for attempt, _ in self._running.values())
        wanted = self._scheduler.next(self.now()) if refused and is_idle else None
        if wanted and not self.halted:
            self._admission.wait_for(wanted, refused, self.now())
        return refused

    def _retire_devices(self) -> None:
        while self._memory.set_aside:
            self._scheduler.retire(self._memory.set_aside.pop())
            self._end_what_cannot_fit()

    def _end_what_cannot_fit(self) -> None:
        for ready in [r for r in self._scheduler.waiting() if not self._scheduler.fits(r.step)]:
            if ready.job.id in self._open:  # Otherwise it waited for one that has just ended.
                self._scheduler.withdraw(ready)
                self._end_unfit(ready)

    def _start(self, start: StepStart, leases: StepLeases) -> None:
        job, step = start.ready.job, start.ready.step
        progress = self._open[job.id]
        times = (progress.ready_at, self.now())
        try:
            if not progress.steps:
                job.hooks.prepare()
                self._prepared.append(job.hooks)
            attempt = Attempt(start, self._pools[step.pool], progress.attempt, times, self._context)
        except HostError:
            release(leases.descriptors)
            raise
        self._scheduler.started(start, self.now())
        self.packer.started(start, self._memory.levels)
        self.proof.started(attempt, self._memory.levels, self.packer.samples(step.pool))
        self._running[job.id] = (attempt, leases)
        self._emit(StepStarted(job, step, attempt.slots, attempt.number, attempt.log))
        self._launch(attempt, leases, step.warm)

    def _launch(self, attempt: Attempt, leases: StepLeases, warm: WarmStart | None) -> None:
        job = attempt.job
        try:
            self._processes[job.id] = self._supervisor.start(
                attempt.next_command(leases),
                [*leases.descriptors, *leases.job_descriptors],
                attempt.output,
                lambda ending: self._step_ended(job, ending),
                warm,
            )
        except OSError as error:
            self._step_ended(job, Ending("unstarted", error=str(error)))

    def _step_ended(self, job: Job, ending: Ending) -> None:
        if job.id not in self._running:
            return
        attempt, leases = self._running[job.id]
        self._processes.pop(job.id, None)
        # A signal may have reached the step as well, so how it ended then says nothing.
        stopped = self.halted if ending.end == "stopped" or self.signal else None
        attempt.process_ended(ending, stopped)
        if attempt.has_follow_up:
            self._launch(attempt, leases, warm=None)
            return
        del self._running[job.id]
        if not (ending.end == "lost" and ending.survivors):  # No keeper is left to hold them.
            release(leases.descriptors)
        self._scheduler.ended(attempt.start)
        self._admission.ended(attempt.start)
        self._dispatch_soon()
        result, figure, rerun_reason = self.packer.ended(attempt, attempt.finish(self.now()))
        self.proof.ended(attempt)
        self.ties += attempt.report.ties
        progress = self._open[job.id]
        progress.add_step(attempt, result, figure, on_devices := result.pool in self._device_pools)
        self.device_steps += [result] if on_devices else []
        self._announce_stop()
        self._emit(StepEnded(job, result))
        following = attempt.start.ready.position + 1
        if not rerun_reason:
            self._trials.note_step(job, result, lambda: attempt.end(result))
        if rerun_reason:
            self._run_again_alone(progress, rerun_reason)
        elif result.status.at_fault and self._trials.was_bad(result) and not self.halted:
            self._release(job, passed=False)
            self._run_again_elsewhere(progress)
        elif result.status is Status.PASSED and following < len(job.steps):
            self._submit(progress, following)
        elif not self._retry_later(progress, attempt, result):
            self._end(progress, result.verdict)

    def _run_again_alone(self, progress: JobProgress, rerun_reason: str) -> None:
        job, text = progress.job, f"while it shared its device: {rerun_reason}"
        progress.notes.append(f"attempt {progress.attempt} does not count, since {text}")
        self._emit(Notice(f"{job.id} runs again alone, since {text}"))
        self._release(job, passed=False)
        progress.job = alone(job)
        progress.discount_attempt()
        progress.rank -= _TO_THE_FRONT
        self._submit(progress, 0)

    def _run_again_elsewhere(self, progress: JobProgress) -> None:
        last = progress.steps[-1]
        progress.notes = [f"it ran again, since {device_label(last.pool, last.slots)} is bad"]
        progress.excused += 1
        self._open[progress.job.id] = progress
        heapq.heappush(self._delayed, (0, progress.rank, progress.job.id, last.attempt + 1))
        self._dispatch_soon()

    def _trial_ended(self, result: Result) -> None:
        self._trials.run_ended(result)
        for id, progress in list(self._failed.items()):
            if self._trials.was_bad(progress.steps[-1]) and not self.halted:
                del self._failed[id], self._results[id]
                self._run_again_elsewhere(progress)
        waiting, self._awaiting_trial = self._awaiting_trial, []
        for progress in (progress for progress in waiting if progress.job.id in self._failed):
            self._count_failure(progress)

    def _retry_later(self, progress: JobProgress, attempt: Attempt, result: StepResult) -> bool:
        job = progress.job
        if not job.retry or not result.status.at_fault:
            return False
        retry = replace(job.retry, max_attempts=job.retry.max_attempts + progress.uncounted)
        why_not = why_not_retried(retry, result.attempt, attempt.end(result))
        if why_not := self.halted.text if self.halted else why_not:
            progress.notes.append(no_retry_note(why_not, result.attempt))
            return False
        self._release(job, passed=False)
        if result.pool in self._device_pools and len(job.steps) == 1:
            progress.job = replace(job, steps=(replace(job.steps[0], avoids=result.slots),))
        number = result.attempt + 1
        heapq.heappush(self._delayed, (self.now() + retry.wait, progress.rank, job.id, number))
        when = f"attempt {number} of {retry.max_attempts} in {retry.wait:g} s"
        self._emit(Notice(f"{job.id} failed ({result.reason}); {when}"))
        return True

    def _end_unfit(self, ready: ReadyStep) -> None:
        step = ready.step
        reason = f"it needs {step.width} {step.pool} device(s), which the pool can no longer give"
        self._end(self._open[ready.job.id], Verdict(Status.ERROR, Cause.NO_DEVICE, reason))

    def _end(self, progress: JobProgress, verdict: Verdict) -> None:
        job, result = progress.job, progress.result(verdict, self._device_pools)
        status = result.status
        del self._open[job.id]
        self._release(job, passed=status.succeeded)
        self._emit(JobEnded(result, is_setup=job.id in self._setup_ids or job.id in self._trials))
        if job.id in self._trials:
            return self._trial_ended(result)
        self._results[job.id] = result
        if status.at_fault and progress.steps and progress.steps[-1].status.at_fault:
            self._failed[job.id] = progress
        for warning in progress.warnings(result):
            self._emit(Notice(f"{job.id}: {warning}", warning=True))
        # Narrower jobs may still fit a pool that has lost a device, so that stops no other job.
        stops_others = status.at_fault and verdict.cause is not Cause.NO_DEVICE
        if stops_others and job.on_failure is not OnFailure.CONTINUE:
            self._count_failure(progress)
        if job.id in self._awaited and not (self.halted or self._scheduler.has_delivered(job)):
            self._cancel_dependents(job)
        return None

    def _count_failure(self, progress: JobProgress) -> None:
        job = progress.job
        if job.id in self._failed and self._trials.is_on_trial(progress.steps[-1]):
            self._awaiting_trial.append(progress)
            return
        self._failures_left -= 1
        if self._failures_left <= 0:
            text = f"stopped after {job.id} ended as {self._results[job.id].status}"
            self.halted = self.halted or Reason(Cause.OTHER_JOB_FAILED, text)
            if job.on_failure is OnFailure.KILL:
                self._supervisor.stop_steps()

    def _cancel_dependents(self, job: Job) -> None:
        reason = f"not run: {job.id}, which it needs, was not built"
        for ready in list(self._scheduler.waiting()):
            if job.id in ready.job.after and ready.job.id in self._open:
                self._scheduler.withdraw(ready)
                verdict = Verdict(Status.CANCELLED, Cause.DEPENDENCY_FAILED, reason)
                self._end(self._open[ready.job.id], verdict)

    def _release(self, job: Job, passed: bool) -> None:
        self._scheduler.finished(job, passed)
        self._admission.unlock(job)

    def _announce_stop(self) -> None:
        if self.halted and self._stopped_at is None and (self.signal or self.fault):
            self._stopped_at = self.now()
            for process in self._processes.values():  # The console shows each one's last lines.
                self._supervisor.flush(process)
            self._emit(Stopping(self.halted.text))

    def _wind_down(self, why: Reason) -> None:
        self._announce_stop()
        self._admission.stop_waiting()
        if self._supervisor.stopping:
            self._supervisor.stop_steps()  # One may have started as the signal came.
        if self._stopped_at is not None and self.now() > self._stopped_at + _STOP_PATIENCE:
            for attempt, _ in list(self._running.values()):
                self._step_ended(attempt.job, Ending("stopped"))
        for ready in list(self._scheduler.waiting()):
            self._scheduler.withdraw(ready)
        for progress in [p for id, p in self._open.items() if id not in self._running]:
            self._end(progress, progress.verdict_when_stopped(why))
