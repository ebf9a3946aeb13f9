"""Decides which workers a spread lane has, and answers each one that asks for a test."""

import itertools
from collections import Counter
from collections.abc import Callable

from ci_toolkit.kinds.lanes.spread.files import Files, file_of
from ci_toolkit.kinds.lanes.spread.ledger import Ledger
from ci_toolkit.kinds.lanes.spread.outcomes import Needs
from ci_toolkit.kinds.lanes.spread.pipes import PipeFolder, Pipes
from ci_toolkit.kinds.lanes.spread.settings import Spread
from ci_toolkit.kinds.lanes.spread.worker import Phase, Worker
from ci_toolkit.model.coordination import JobControl
from ci_toolkit.model.result import Cause, Reason

WHOLE_POOL = Needs(whole_pool=True)


class Crew:
    def __init__(
        self,
        spread: Spread,
        control: JobControl,
        files: Files,
        ledger: Ledger,
        listen: Callable[[Worker], None],
    ) -> None:
        self._spread, self._control, self._files, self._ledger = spread, control, files, ledger
        self._listen = listen
        self._folder = PipeFolder(spread.pipes_under)
        self._numbers = itertools.count(1)
        self.workers: dict[str, Worker] = {}
        #: Whether the queues have their tests. Until then, no worker is dropped.
        self.has_plan = False
        #: How many red tests stop the lane, or 0.
        self.maxfail = 0
        #: Workers that are to start at the end, even if no test waits for them.
        self.owed: list[Needs] = []
        #: These are not replaced, so that a crash at start-up cannot loop.
        self.failed_starts: Counter[Needs] = Counter()
        #: The files that no new worker imports, as workers name them.
        self.crashing_imports: set[str] = set()
        self.stopped: Reason | None = None

    def hire_first(self) -> None:
        special = set(map(self._ledger.needs_of, self._spread.expected_files)) - {Needs()}
        first = sorted(special, key=lambda needs: (not needs.exclusive, needs))
        for needs in [*first, *[Needs()] * self._spread.workers]:
            self.hire(needs)

    def hire(self, needs: Needs) -> None:
        spread, number = self._spread, next(self._numbers)
        id, prefix = f"{spread.planned.id} worker {number}", self._folder.path / f"w{number}"
        width = self._control.usable(spread.planned.steps[0].pool) if needs.whole_pool else None
        worker = self.workers[id] = Worker(id, needs, Pipes(prefix))
        self._control.watch(worker.pipes.up, lambda: self._listen(worker))
        self._control.add(spread.worker_job(id, needs, width, prefix, self.crashing_imports))

    def forget(self, worker: Worker) -> None:
        self._control.unwatch(worker.pipes.up)
        worker.pipes.close()
        del self.workers[worker.id]

    def close(self) -> None:
        for worker in self.workers.values():
            worker.pipes.close()
        self._folder.remove()

    def having(self, *phases: Phase, needs: Needs | None = None) -> list[Worker]:
        return [w for w in self.workers.values() if w.phase in phases and needs in (None, w.needs)]

    def stop(self, reason: Reason) -> None:
        """Each worker ends its test, and starts no other."""
        self.stopped = self.stopped or reason

    def expects_more(self) -> bool:
        return self._ledger.has_cooling() and not self.stopped

    def balance(self) -> None:
        """Answer the idle workers that can be answered, and ask for or drop others."""
        if self._control.halted:
            return
        self._ledger.queue_due_retries(self._control.now())
        for needs in dict.fromkeys(
            [*(w.needs for w in self.workers.values()), *self._ledger.queues]
        ):
            if not needs.reports and (self.has_plan or self.stopped):
                self._staff(needs)
        for worker in self.having(Phase.IDLE):
            self.answer(worker)
        self.owed = [needs for needs in self.owed if needs.reports or not self.stopped]
        if self.owed and not self.workers and not (self.owed[0].reports and self.expects_more()):
            self.hire(self.owed.pop(0))

    def end_test(self, worker: Worker) -> None:
        assert worker.visit
        if worker.details:
            self._control.flush(worker.id)
            worker.visit.log.write(worker.details.encode(errors="replace"))
        no_outcome = "it ran nowhere: pytest gave it no outcome"
        cases = worker.cases or [self._ledger.new_case(worker.test, "error", no_outcome)]
        worker.visit.cases += cases
        self._ledger.ran(worker.test, worker.needs, cases, worker.failures, self._control.now())
        worker.cases, worker.failures, worker.details = [], [], ""
        if 0 < self.maxfail <= self._ledger.failures:
            self.stop(Reason(Cause.OTHER_JOB_FAILED, f"stopped after {self.maxfail} failure(s)"))

    def answer(self, worker: Worker) -> None:
        """Give an idle worker a test, send it away, or leave it waiting for a file to be split."""
        queue, now = self._ledger.queue(worker.needs), self._control.now()
        goes_on = not (self.stopped or self._control.halted or worker.poisoned)
        test = queue.take(worker.id, worker.collected or (), now) if goes_on else None
        if worker.visit and (not test or file_of(test) != worker.visit.file.job.id):
            self.leave_file(worker)
        if test:
            self._start_test(worker, test, queue.likely_next(worker.id))
            return
        if goes_on:
            self._give_up_on_strays(worker.needs)
        devices_are_wanted = any(other.needs != worker.needs for other in self.having(Phase.QUEUED))
        if not goes_on or devices_are_wanted or not queue.has_tests():
            self._dismiss(worker)  # It keeps the rest of its file until its processes are gone.

    def leave_file(self, worker: Worker) -> None:
        self._control.flush(worker.id)
        if visit := worker.visit:
            worker.visit = None
            self._files.leave(visit)

    def _staff(self, needs: Needs) -> None:
        queue, queued = self._ledger.queue(needs), self.having(Phase.QUEUED, needs=needs)
        on_hand = len(self.having(Phase.COLLECTING, Phase.IDLE, needs=needs))
        busy = len(self.having(Phase.TESTING, needs=needs))
        capacity = self._ledger.capacity(needs) - self.failed_starts[needs]
        if capacity <= 0 and not on_hand + busy and not self.stopped:
            self._ledger.give_up(queue.remove_free(), "no worker could be started for it")
        wanted = min(queue.demand(self._control.now()), capacity - busy) - on_hand
        if needs == WHOLE_POOL:  # Even with no test to run, it may collect new ones.
            wanted = max(wanted, len(queued))
        wanted = 0 if self.stopped else max(wanted, 0)
        for worker in queued[wanted:]:
            self._control.withdraw(worker.id)
            self.forget(worker)
        # In the scheduler's queue, a worker that needs the whole host would hold up the others.
        if wanted > len(queued) and not (needs.alone and self._others_have_work(needs)):
            self.owed = [owed for owed in self.owed if owed != needs]
            for _ in range(wanted - len(queued)):
                self.hire(needs)

    def _others_have_work(self, needs: Needs) -> bool:
        shared = (queue for own, queue in self._ledger.queues.items() if not own.alone)
        others = (worker.needs != needs for worker in self.workers.values())
        return any(others) or any(queue.has_tests() for queue in shared)

    def _give_up_on_strays(self, needs: Needs) -> None:
        """Gives up on the tests that no remaining worker has collected."""
        if not self.having(Phase.COLLECTING, needs=needs):
            able = [w.collected or () for w in self.having(Phase.TESTING, Phase.IDLE, needs=needs)]
            strays = self._ledger.queue(needs).remove_free(keep=able)
            self._ledger.give_up(strays, "a fresh process did not collect it")

    def _start_test(self, worker: Worker, test: str, following: str | None) -> None:
        assert worker.started
        if not worker.visit:
            self._control.flush(worker.id)
            worker.visit = self._files.enter(file_of(test), worker.started, worker.needs.attempt)
        worker.begin(Phase.TESTING, self._control.now(), self._spread.lane.test_timeout)
        worker.earlier_test, worker.test = worker.test, test
        worker.pipes.answer(worker.position(test), worker.position(following))

    def _dismiss(self, worker: Worker) -> None:
        lane = self._spread.lane
        # Its fixtures have yet to end, and on a faulted device they may hang.
        limit = lane.test_timeout or (lane.exit_wait if worker.poisoned else None)
        worker.begin(Phase.LEAVING, self._control.now(), limit)
        worker.earlier_test = worker.test
        worker.pipes.answer()
