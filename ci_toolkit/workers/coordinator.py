"""Routes the engine's events and pytest's messages to the parts that decide, and acts on that.

With several workers, the controller starts first, prepares each, and is told to finish when none is
left. With one, `SessionLink` takes its place. The coordinator starts no process and reads no clock:
it asks the engine for both.
"""

import shutil
from typing import Any

from ci_toolkit.inside.workers import messages
from ci_toolkit.model import events
from ci_toolkit.model.coordination import JobControl
from ci_toolkit.model.errors import HostError, InputError
from ci_toolkit.model.result import Cause, PytestSession, Reason, Result, Status
from ci_toolkit.model.test_ids import file_of
from ci_toolkit.workers import closing
from ci_toolkit.workers.attempt import TestAttempt
from ci_toolkit.workers.collection import TestCollection
from ci_toolkit.workers.controller_link import ControllerLink
from ci_toolkit.workers.crashes import Crashes
from ci_toolkit.workers.exits import ExitKind, controller_failure, worker_exit
from ci_toolkit.workers.file_results import FileResults
from ci_toolkit.workers.isolation import FileIsolation
from ci_toolkit.workers.memory import DeviceMemory
from ci_toolkit.workers.outcome import LaneOutcome
from ci_toolkit.workers.pipes import new_pipe_folder
from ci_toolkit.workers.recording import AttemptRecorder
from ci_toolkit.workers.requirements import USUAL, WHOLE_POOL, Mode, WorkerRequirements
from ci_toolkit.workers.routing import TestRouter
from ci_toolkit.workers.scheduler import StartTest, TestScheduler
from ci_toolkit.workers.session_link import SessionLink
from ci_toolkit.workers.settings import Spread
from ci_toolkit.workers.start_up import StartUp
from ci_toolkit.workers.state import Phase, WorkerState
from ci_toolkit.workers.stopping import Stop, StopLevel
from ci_toolkit.workers.tracker import TestTracker
from ci_toolkit.workers.trials import TestTrials
from ci_toolkit.workers.waits import WaitWatch
from ci_toolkit.workers.worker_links import WorkerLinks


class WorkerCoordinator:
    def __init__(self, spread: Spread, control: JobControl) -> None:
        self._spread, self._control = spread, control
        self._stop, self._notes, placement = Stop(control), set[str](), spread.placement
        self._folder = folder = new_pipe_folder(spread.pipes_under)
        link = SessionLink if placement.is_single else ControllerLink
        self._controller = link(spread, control, folder, self._read_controller)
        self._links = WorkerLinks(spread, control, folder, self._read_worker)
        self._workers = self._links.workers
        self._collection = collection = TestCollection(spread)
        self._memory = memory = DeviceMemory(placement, spread.peaks, collection.fixtures)
        self._router = router = TestRouter(spread, collection, memory)
        self._start_up = start_up = StartUp(placement.fewest, placement.workers)
        self._scheduler = TestScheduler(placement, router, memory, self._workers, start_up)
        self._files = files = FileResults(spread, control)
        self._outcome = outcome = LaneOutcome(spread, collection, self._stop)
        self._tests = tests = TestTracker(
            spread, collection, router, files, self._controller.report
        )
        self._recorder = AttemptRecorder(spread, control, files, tests, memory, outcome)
        pool = placement.pool if spread.tries_devices else None
        self._trials = TestTrials(pool, tests, control) if pool else None
        self._crashes = Crashes()
        passes = spread.passes if spread.placement.isolates else None
        self._isolation = passes and FileIsolation(
            spread, passes, self._links, collection, router, tests
        )
        self._watch = WaitWatch(spread, control, folder, self._controller, self._links)

    # The engine calls these.

    @property
    def session(self) -> PytestSession | None:
        facts = self._controller.options.facts
        return self._outcome.session(facts) if facts else None

    @property
    def is_waiting(self) -> bool:
        return self._spread.placement.is_single and self._controller.is_serving

    def begin(self) -> None:
        if self._spread.placement.shares:
            self._control.watch_memory(self._memory.on_reading)
        if self._spread.placement.is_single:
            self._start_first_workers()
        else:
            self._controller.start()
            self._links.warm_up(USUAL)

    def on_event(self, event: events.Event) -> None:
        controller = self._controller
        self._watch.on_event(event)
        try:
            match event:
                case events.Output() | events.Stopping() if self._is_wrong_usage():
                    pass
                case events.Output(job, data) if job.id == controller.id:
                    controller.on_output(data)
                case events.Output(job, data):
                    self._recorder.on_output(self._workers[job.id], data)
                case events.StepStarted(job) if job.id == controller.id:
                    controller.on_start()
                    if not (controller.state.is_finishing or self._spread.forks):
                        self._start_first_workers()
                case events.StepStarted(job):
                    worker = self._workers[job.id]
                    worker.started, worker.phase = event, Phase.STARTING
                    worker.started_at = self._control.now(), self._links.parents.seconds
                    self._memory.join(worker, event.slots)
                    if first := controller.introduce(worker, self._router.workers):
                        self._links.begin_session(worker.name, first)
                case events.JobEnded(result) if result.id == controller.id:
                    self._on_controller_exit(result)
                case events.JobEnded(result):
                    self._on_worker_exit(worker := self._workers[result.id], result)
                    self._memory.leave(worker, self._control.now())
                    self._balance()
                case events.Tick():
                    self._on_tick()
                    self._control.emit(event)
                case events.Notice() | events.Stopping():
                    self._control.emit(event)
        except HostError as fault:
            self._control.fail(fault)

    def finish(self) -> list[Result]:
        self._tests.finish()
        if self._isolation:
            self._isolation.finish(self._folder)
        peaks = self._memory.learnt if self._spread.placement.shares else {}
        stopped = self._stop.reason or Reason(Cause.OTHER, "no worker was left")
        results, workers = self._files.results(stopped, peaks), self._router.workers
        for line in closing.lines(
            self._spread, self._memory, self._tests, min(workers, self._start_up.allowed), results
        ):
            self._control.emit(events.Notice(line))
        finished = self._controller.state.finished or messages.Finished()
        if own := self._outcome.result(results, finished.why_empty):
            self._control.emit(events.JobEnded(own))
        return [*results, own] if own else results

    def close(self) -> None:
        self._links.close()
        self._controller.close()
        shutil.rmtree(self._folder.parent, ignore_errors=True)

    def _on_tick(self) -> None:
        for worker in self._workers.having(Phase.TESTING):
            if worker.running.awaited:
                self._on_request(worker)
        if timed_out := self._links.enforce_limits():
            self._stop.request(timed_out.text, timed_out.cause)
        self._watch.on_tick()
        self._start(self._start_up.released(self._control.now(), self._links.parents.is_busy))
        self._grow()
        self._balance()
        self._controller.on_tick()

    def _is_wrong_usage(self) -> bool:
        return self._stop.level is StopLevel.WRONG_USAGE

    # Messages.

    def _read_controller(self) -> None:
        try:
            for message in self._controller.receive():
                self._watch.on_controller_message(message)
                self._on_controller_message(message)
        except HostError as fault:
            self._control.fail(fault)

    def _read_worker(self, worker: WorkerState) -> None:
        try:
            for message in self._links.receive(worker):
                if not worker.ran_short_at_start:
                    self._on_worker_message(worker, message)
        except HostError as fault:
            self._control.fail(fault)
        if worker.ran_short_at_start:
            self._links.expire(worker, Reason(Cause.OTHER, "it ran short while it collected"))

    def _on_controller_message(self, message: Any) -> None:
        match message:
            case messages.LibraryImport(request):
                self._links.parents.on_import(request, is_lazy=False)
            case messages.Ready():
                self._on_ready(message)
            case messages.Configured(name):
                self._links.begin_session(name)
            case messages.CrashHandled(test, runs_again):
                crash = self._controller.undecided_crashes.pop(test)
                if runs_again:
                    self._router.requeue(test, crash.kind)
                else:
                    self._settle(crash)
                    self._files.report([file_of(test)])
                self._balance()
            case _:
                self._on_session_message(message)

    def _on_worker_message(self, worker: WorkerState, message: Any) -> None:
        match message:
            case messages.CaseEnded():
                self._recorder.on_case(worker, message)
            case messages.TestEnded():
                self._recorder.on_test_end(worker, message)
            case messages.WantsTest(is_ahead=True):
                self._on_test_begun(worker)
            case messages.WantsTest():
                self._on_request(worker)
            case messages.Usage():
                self._memory.note_usage(worker, message)
            case messages.FailureText(text):
                worker.running.failure_text += f"{text}\n"
            case messages.TestRaised():
                worker.running.last_raised = message
                self._memory.note_exception(worker)
            case messages.MayRerun(times):
                worker.running.reruns = times
            case messages.FixtureUsage(name, megabytes):
                self._memory.note_fixture(worker, name, megabytes)
            case messages.Importing(path):
                self._links.note_import(worker, path)
                self._start_up.note_test_file(self._control.now())
                self._watch.on_worker_message(worker, message)
            case messages.Ready():
                self._on_ready(message)
            case messages.LibraryImport(request):
                self._links.parents.on_import(request, is_lazy=worker.collected is not None)
                worker.late_imports += [request["name"]] if worker.files else []
            case messages.NeedsColdStart(why) if worker.phase is not Phase.EXITING:
                worker.needs_cold_start = True
                self._links.parents.go_cold(why)
            case messages.Finished():
                worker.finished = message
            case messages.SecretsSeen(values):
                if self._spread.mask.add(values):
                    self._controller.send_secrets()
            case messages.Stage():
                self._watch.on_worker_message(worker, message)
            case messages.Collected():
                self._watch.on_worker_message(worker, message)
                if self._isolation and worker.surveys:
                    self._isolation.on_survey(worker, message, self._may_reuse(worker, message))
                elif self._isolation and worker.files is not None:
                    self._isolation.on_files_collected(worker, message)
                    self._introduce_collection(worker)
                else:
                    self._on_collected(worker, message)
            case messages.ModulesTried() if self._isolation:
                self._on_collected(worker, self._isolation.on_tried(worker, message))
            case messages.WantsFiles() if self._controller.options.measures_coverage:
                self._links.send(worker, messages.Collect())  # Such a run stores no pass.
            case messages.WantsFiles(obstacle) if self._isolation and not worker.exited:
                self._watch.on_worker_message(worker, message)
                self._isolation.on_request(worker, obstacle, self._control.now())
                self._balance()
            case messages.SessionFailed():
                self._recorder.on_session_failure(worker, message)
            case messages.SessionEnded(status):
                worker.session_status = status
            case messages.TornDown():
                worker.limit = None
            case _:
                self._on_session_message(message)

    def _on_session_message(self, message: Any) -> None:
        """Takes what the controller and the workers may both send."""
        hide = self._spread.mask.text
        match message:
            case messages.Note(text) if text not in self._notes:
                self._notes.add(text)
                self._control.emit(events.Notice(hide(text), warning=True))
            case messages.SessionStopped(reason):
                self._stop.request(hide(reason))
            case messages.WrongUsage(text):
                self._control.fail(InputError(hide(text).strip()))
            case messages.FlagsKnown(flags):
                self._control.fail(self._spread.run.flag_clash(flags))

    def _on_ready(self, options: messages.Ready) -> None:
        if not self._controller.take_options(options):
            return
        if options.dist == "each":
            advice = "--dist each would run every test more than once. Drop it."
            self._control.fail(InputError(advice))
        self._spread.rerun.learn(options.paths, options.seeds)
        if options.quiet:
            self._control.emit(events.Quiet())
        self._router.limit_workers(options.most_workers or self._router.workers)
        if self._spread.forks:
            self._start_first_workers()
        waiting = self._workers.having(Phase.STARTING, Phase.QUEUED, kind=USUAL)
        self._links.dismiss(waiting[self._router.workers :])
        for worker in self._workers.having(Phase.STARTING):
            self._controller.introduce(worker, self._router.workers)

    def _on_collected(self, worker: WorkerState, message: messages.Collected) -> None:
        collection, kind, selected = self._collection, worker.kind, None
        collected = worker.collected = collection.positions(message)
        self._introduce_collection(worker)
        if collection.first is None:
            selected = collection.begin(collected, message.ranks, self._may_reuse(worker, message))
            if not message.runs_tests:
                self._stop.request("pytest runs no test after this collection")
        elif message.runs_tests and collected is not collection.first:
            is_widest = kind.mode is Mode.WHOLE_POOL
            if not is_widest and (warning := collection.warning_of_unstable_ids(collected)):
                self._control.emit(events.Notice(warning, warning=True))
            if kind.attempt == 1:
                selected = collection.add(collected, is_widest and self._router.moves_tests)
        # With --collect-only, pytest only lists the tests.
        if selected and (message.runs_tests or worker.failed):
            self._tests.add(selected, worker)
            self._controller.send(collection.planned)
        if self._spread.placement.is_single:
            done = collection.selected - self._files.open_tests
            self._links.send(worker, collection.planned._replace(done=done))
        if kind.mode is Mode.WHOLE_POOL:
            tests = list(collected)
            self._tests.keep_skipped({tests[position] for position in message.skipped}, kind)
        self._after_a_start(worker)

    def _may_reuse(self, worker: WorkerState, message: messages.Collected) -> bool:
        """A report of coverage would lack the files that were reused."""
        has_obstacle = self._controller.options.measures_coverage or worker.failed
        return message.runs_tests and not has_obstacle

    def _introduce_collection(self, worker: WorkerState) -> None:
        if worker.collections <= 1:
            self._controller.send(messages.WorkerCollected(worker.name))

    def _after_a_start(self, worker: WorkerState) -> None:
        parents, (began, imported) = self._links.parents, worker.started_at
        spared = 0 if parents.is_cold else parents.seconds - imported
        self._start_up.note_cost((worker.start_seconds or self._control.now() - began) - spared)
        if not self._stop.reason:
            parents.add_expected()
            if self._needs_last_worker():
                self._links.warm_up(WHOLE_POOL)
        self._start(self._start_up.release())
        self._grow()

    # Tests end and begin.

    def _on_test_begun(self, worker: WorkerState) -> None:
        """The worker has gone on by itself, so its output may already be the next test's."""
        if not worker.expired:
            self._settle(self._recorder.end_test(worker))
            self._links.begin_test(
                worker, self._scheduler.take_upcoming(worker, self._control.now())
            )

    def _on_request(self, worker: WorkerState) -> None:
        if worker.expired or worker.exited:
            return
        if self._memory.awaits_reading(worker, self._control.now()):
            worker.limit = None
            return
        is_first, usage = worker.phase is Phase.COLLECTING, worker.running.usage
        worker.running.usage, has_peak = None, False
        if not is_first:
            self._settle(attempt := self._recorder.end_test(worker))
            has_peak = attempt.has_passed and not attempt.shortage
        self._memory.end_test(worker, usage, has_peak, now := self._control.now())
        worker.begin(Phase.IDLE, now)
        self._answer(worker)
        others_may_fit = self._spread.placement.shares and self._workers.having(Phase.IDLE)
        if is_first or worker.phase is not Phase.TESTING or others_may_fit:
            self._balance()

    def _settle(self, attempt: TestAttempt) -> None:
        trials, has_maxfail = self._trials, self._controller.options.maxfail > 0
        if trials and not self._stop.reason:
            trials.note(attempt, has_maxfail)
        last = self._tests.last_attempt(attempt, self._control.now())
        if last and not (trials and trials.take_over(last, has_maxfail)):
            self._tests.settle(last)
        self._check_maxfail()

    def _check_maxfail(self) -> None:
        if 0 < (maxfail := self._controller.options.maxfail) <= len(self._tests.red):
            self._stop.request(f"stopping after {maxfail} failures")

    def _answer(self, worker: WorkerState) -> None:
        is_wanted = bool(self._trials and self._trials.need_devices_of(worker))
        now, is_stopping = self._control.now(), bool(self._stop.reason)
        if self._isolation and worker.wants_files:
            must_end = is_stopping or self._scheduler.must_make_way(worker, is_wanted)
            self._isolation.answer(worker, now, must_end)
            return
        answer = self._scheduler.next_for(worker, now, is_stopping, is_wanted)
        if isinstance(answer, StartTest):
            if self._isolation:
                self._isolation.note_test(worker, answer.test)
            self._recorder.enter_file(worker, file_of(answer.test))
            self._links.begin_test(worker, answer.test)
            stays, crashes = answer.test in self._tests.staying, self._crashes.of_test[answer.test]
            upcoming = (
                () if self._trials or self._crashes.has_reruns else self._scheduler.upcoming(worker)
            )
            self._links.send_test(worker, answer.following, upcoming, stays=stays, crashes=crashes)
            return
        self._recorder.leave_file(worker)
        self._tests.not_collected(answer.uncollected, worker.kind)
        if answer.exits:
            self._memory.note_exit(worker)
            self._watch.note_teardown(worker)
            excused, ends_run = self._tests.red.isdisjoint(worker.failed), self._ends_run(worker)
            self._links.stop(worker, messages.Exit(excused, ends_run, self._stop.text))

    def _ends_run(self, worker: WorkerState) -> bool:
        """Whether this worker is the run's only process. A faulted one may not live to report."""
        if not self._controller.lets_worker_report or worker.faulted:
            return False
        has_more = len(self._workers) > 1 or self._tests.pending_retries or self._router.has_tests()
        is_on_trial = self._trials and self._trials.kind
        return bool(self._stop.reason) or not (has_more or is_on_trial or self._needs_last_worker())

    # Workers start and stop.

    def _start_first_workers(self) -> None:
        holds = not self._links.parents.is_cold and self._spread.processes.follows_workers
        kinds = self._router.first_workers()
        # Only the survey tells whether any other worker is needed.
        self._start(self._start_up.first(kinds[:1] if self._isolation else kinds, holds))

    def _start(self, kinds: list[WorkerRequirements]) -> None:
        for kind in () if self._stop.reason else kinds:
            self._links.start(kind)

    def _grow(self) -> None:
        if self._start_up.can_grow and self._collection.first is not None:
            now = self._control.now()
            left = [q.seconds_left(now) for kind, q in self._router.queues.items() if kind.is_usual]
            self._start_up.grow(sum(time for time, _ in left), all(known for _, known in left), now)

    def _needs_last_worker(self) -> bool:
        has_more = self._spread.placement.needs_whole_pool_worker
        return (
            has_more and not self._links.has_had_whole_pool and self._collection.first is not None
        )

    def _balance(self) -> None:
        """Starts and drops workers, answers the idle ones, and ends the session after the last."""
        controller, now = self._controller, self._control.now()
        if self._stop.level >= StopLevel.AT_ONCE:
            return
        if not controller.is_serving:
            # Once the dismissed workers are gone, the controller gets the first worker's device.
            if controller.next_start and not self._workers:
                controller.start()
            return
        self._tests.queue_due_retries(now)
        self._end_lost_trial()
        if self._collection.first is not None or self._stop.reason:
            self._resize(now)
        for worker in [w for w in self._workers.values() if w.phase is Phase.IDLE or w.wants_files]:
            self._answer(worker)
        if not (self._workers or controller.undecided_crashes):
            self._after_last_worker()

    def _end_lost_trial(self) -> None:
        """A trial whose worker is gone, and has left no outcome, shows nothing."""
        if self._trials and (kind := self._trials.kind) and not self._stop.reason:
            has_worker = any(worker.kind == kind for worker in self._workers.values())
            if not (has_worker or self._router.queue(kind).has_tests()):
                self._trials.end_run(None)
                self._check_maxfail()

    def _resize(self, now: float) -> None:
        devices, present = self._links.usable_devices, (w.kind for w in self._workers.values())
        self._scheduler.allot(devices, now)
        for kind in dict.fromkeys([*present, *self._router.queues]):
            change = self._scheduler.resize(kind, devices, now, bool(self._stop.reason))
            self._tests.give_up(change.abandoned, "no worker could be started for it")
            self._links.dismiss(change.to_dismiss)
            for _ in range(change.to_start):
                self._links.start(kind)

    def _after_last_worker(self) -> None:
        is_over = self._stop.reason or not self._tests.pending_retries
        if self._trials and is_over:
            self._trials.release()
        if self._needs_last_worker() and not self._stop.reason:
            self._links.start(WHOLE_POOL)
        elif is_over:
            self._tests.finish()
            collection = self._collection
            is_whole = collection.first is not None and not collection.planned.left_out
            has_run_all = is_whole and not (self._stop.reason or self._spread.is_part)
            self._controller.finish(has_run_all, self._stop.text)

    # Processes end.

    def _on_worker_exit(self, worker: WorkerState, result: Result) -> None:
        worker.exited = True
        self._read_worker(worker)
        self._links.forget(worker)
        if not worker.dismissed:
            self._judge_exit(worker, result)
        # What it holds goes to another worker only now that its processes are gone. In a traced
        # run it holds a file before it has collected anything.
        if queue := self._router.queues.get(worker.kind):
            queue.release(worker.id, self._control.now())

    def _judge_exit(self, worker: WorkerState, result: Result) -> None:
        if worker.needs_cold_start and worker.collected is None:
            self._start([worker.kind, *self._start_up.release()])
            return
        if worker.started and worker.collected is None and result.status.at_fault:
            self._memory.explains_failed_start(worker, [])
        if result.cause is Cause.TIME_LIMIT and not worker.expired:
            worker.expired = timed_out = self._links.time_out_lane()
            self._stop.request(timed_out.text, timed_out.cause)
        ending = worker_exit(
            worker, result, self._spread.run.lane.restart_on, self._is_wrong_usage()
        )
        self._controller.note_exit(worker, ending)
        self._outcome.note_exit(ending, result.log)
        self._files.add_artifacts(file_of(worker.test), result.artifacts)
        match ending.kind:
            case ExitKind.RAN_SHORT if not (self._workers or self._stop.reason):
                self._links.start(worker.kind)
            case ExitKind.CANCELLED:
                self._recorder.leave_file(worker, ending.verdict)
            case ExitKind.IN_TEST:
                reruns = worker.running.reruns
                crash = self._recorder.crash_in_test(worker, ending.verdict, result.exit_code)
                self._on_crash(worker, crash, reruns)
            case ExitKind.IN_IMPORT:
                # The file is red, and no later worker imports it, so the crash cannot loop.
                if self._links.bar_import(worker.importing):
                    self._recorder.crash_in_import(worker, ending.verdict)
                    self._count_restart()
                if not self._stop.reason:
                    self._links.start(worker.kind)
            case ExitKind.WITHOUT_TESTS:
                self._scheduler.note_failed_start(worker.kind)
            case ExitKind.AS_TOLD if ending.failure:
                self._recorder.suspect_earlier_files(worker)
        self._start(self._start_up.release())

    def _count_restart(self) -> None:
        if why := self._crashes.note_restart(self._controller.options.most_restarts):
            self._stop.request(why)

    def _on_crash(self, worker: WorkerState, crash: TestAttempt, reruns: int) -> None:
        if not crash.shortage:
            self._count_restart()
        is_open = not self._stop.reason and self._crashes.may_plugins_decide(crash)
        if is_open and self._crashes.of_test[crash.test] <= reruns:
            self._crashes.has_reruns = True
            self._tests.rerun_crash(crash)
        elif is_open and self._controller.asks_plugins_about(crash):
            self._tests.hold(crash)
        else:
            self._settle(crash)
        self._recorder.leave_file(worker, crash.end.verdict if crash.end and crash.is_red else None)

    def _on_controller_exit(self, result: Result) -> None:
        controller = self._controller
        self._read_controller()
        controller.on_exit()
        if result.status is Status.CANCELLED or self._stop.level >= StopLevel.AT_ONCE:
            return
        if controller.plans_second_start(result):
            self._links.dismiss(self._workers.having(Phase.STARTING, Phase.QUEUED))
            self._balance()
            return
        controller.show_held_output()
        is_red = bool(self._tests.red or self._stop.reason or self._outcome.failures)
        expired, has_tests = controller.expired, self._collection.selected > 0
        if failure := controller_failure(controller.state, result, expired, has_tests, is_red):
            self._outcome.fail(failure.verdict, result.log)
            if failure.stops:
                self._control.stop(Reason(Cause.OTHER_JOB_FAILED, failure.stops))
