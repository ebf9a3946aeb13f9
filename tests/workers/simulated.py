"""Plays both the engine and pytest's processes, so that the coordinator is tested without any."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ci_toolkit.inside.masking.mask import Mask
from ci_toolkit.inside.workers import messages
from ci_toolkit.lanes.steps import LaneRun
from ci_toolkit.model import events
from ci_toolkit.model.config import Lane
from ci_toolkit.model.job import Device, Job, Pool, Step
from ci_toolkit.model.result import Cause, Reason, Result, Status
from ci_toolkit.plan import PlanRequest
from ci_toolkit.runner.probe_report import RootNames
from ci_toolkit.workers.coordinator import WorkerCoordinator
from ci_toolkit.workers.jobs import ControllerStart
from ci_toolkit.workers.placement import Placement
from ci_toolkit.workers.rerun import RerunLines
from ci_toolkit.workers.settings import Spread

STEP = Step(name="test", argv=(), cwd="/r", timeout=99, pool="cuda")
TESTS = ("a.py::one", "a.py::two", "b.py::one")
ASSERTION = [(["AssertionError"], "no")]
CARD_MB = 80_000


class Ending(NamedTuple):
    """How a test ends. With `exit_code`, its process ends instead."""

    status: str = "passed"
    raised: list = ()
    exit_code: int | None = None
    usage: messages.Usage | None = None
    asks: str = ""


class Engine:
    halted = None
    forks = follows_workers = False

    def __init__(
        self, out, workers=1, widens=False, request=None, asked=False, cards=0, sharers=1,
        peaks=None, ready=True, single=False, options=None, **keys,
    ):  # fmt: skip
        """With `cards`, the workers have a pool of devices, and `sharers` may be on each.

        A `single` worker has no controller. Otherwise one worker is all that a conftest allows.
        """
        self.options = messages.Ready(most_workers=workers, **options or {})
        self.cpu, workers = 0.0, workers if single else max(workers, 2)
        ids = [str(n) for n in range(cards)]
        devices = tuple(Device(id, f"key-{id}", memory_mb=CARD_MB, measurable=True) for id in ids)
        widths = tuple(range(1, cards + 1)) or ((1, 4) if widens else (1,))
        pool = Pool("cuda", devices) if cards else None
        self.time, self.queued, self.running, self.expired, self.notices = 0.0, [], [], [], []
        self.ids, self.reserved, self.bad, self.controllers = ids, (), [], []
        self._sharers, self._readers, self._reported, self._on_reading = sharers, {}, [], None
        self.out = out
        self._placement = Placement("cuda", pool, 1, workers, sharers, widths, asked)
        self.coordinator = WorkerCoordinator(
            Spread(
                run=LaneRun(name="lane", lane=Lane(spread=True, **keys)),
                planned=Job(id="lane", est_time=0, steps=(STEP,)),
                placement=self._placement,
                processes=self,
                durations=lambda tests: {},
                pipes_under=out,
                names=RootNames(STEP, Path("/r")),
                mask=Mask([]),
                estimates=lambda tests: {},
                expected_files=(),
                quarantine=(),
                rerun=RerunLines(lambda tests, paths: list(tests), "1"),
                request=request or PlanRequest(),
                peaks=peaks or {},
            ),
            self,
        )
        self.coordinator.begin()
        if self._placement.is_single:
            return
        self.start_controller()
        if ready:
            self.pytest.send(self.options)

    # What the coordinator asks of the jobs' builder and of the engine.

    def worker(self, id, kind, width, pipes, crashes):
        self.queued.append(Worker(self, id, pipes, kind, width or 1, set(crashes)))
        return self.queued[-1].job

    def controller(self, id, start, pipes):
        self.pytest = Process(self, id, pipes)
        self.controllers.append(start)
        return self.pytest.job

    def second_start(self):
        return ControllerStart.WITH_A_DEVICE

    def now(self):
        return self.time

    def watch(self, descriptor, on_readable):
        self._readers[os.fstat(descriptor).st_ino] = on_readable

    def withdraw(self, id):
        self.queued = [worker for worker in self.queued if worker.job.id != id]

    def expire(self, id):
        self.expired.append(id)

    def cpu_seconds(self, id):
        return self.cpu

    def usable(self, pool):
        return len(self.ids) - len(self.bad) if self.ids else 4

    def reserve(self, pool, ids):
        self.reserved = ids

    def set_aside(self, pool, ids):
        self.bad += ids

    def watch_memory(self, on_reading):
        self._on_reading = on_reading

    def stop(self, why):
        self.halted = why

    def fail(self, fault):
        self.halted = Reason(Cause.WRONG_USAGE, str(fault))

    def add(self, job):
        pass

    flush = unwatch = add

    def emit(self, event):
        if isinstance(event, events.Notice):
            self.notices.append(event.text)

    # What the tests do.

    def start_controller(self):
        step = replace(STEP, controller=True)
        self.coordinator.on_event(events.StepStarted(self.pytest.job, step, (), 1, ""))

    def admit(self, worker=None):
        """Starts a worker's process, by default the next one's."""
        worker = worker or self.queued[0]
        worker.devices = self._free_for(worker)
        self.queued.remove(worker)
        self.running.append(worker)
        self.coordinator.on_event(events.StepStarted(worker.job, STEP, worker.devices, 1, ""))
        return worker

    def start(self, tests=TESTS, worker=None, **options):
        """Starts a worker. Unless `tests` is None, it collects and asks for a test."""
        worker = self.admit(worker)
        if self._placement.is_single:
            _, worker.begin = worker.received()
            worker.send(self.options)
        else:
            self.pytest.send(messages.Configured(worker.pipes.name))
            assert worker.received() == [messages.Begin()]
        if tests is not None:
            worker.tests = tests
            collected = messages.Collected([f"/r/{test}" for test in tests], **options)
            worker.send(messages.Importing("/r/a.py"), messages.Importing(), collected)
            worker.send(messages.WantsTest())
        return worker

    def _free_for(self, worker):
        if not self.ids:
            return ("0",)

        def has_seat(id):
            others = [other for other in self.running if id in other.devices]
            may_share = all(one.kind.is_usual for one in (worker, *others))
            return len(others) < (self._sharers if may_share else 1)

        can_avoid = len({*self.ids} - {*self.bad, *worker.kind.avoids}) >= worker.width
        barred = (*self.bad, *self.reserved, *(worker.kind.avoids if can_avoid else ()))
        allowed = worker.kind.only or [id for id in self.ids if id not in barred]
        free = tuple(filter(has_seat, allowed))[: worker.width]
        return free if len(free) == worker.width else ()

    def play(self, tests, ending=lambda test, worker: Ending(), **options):
        """Runs the lane to its end, with a second for each test. Returns (test, devices) for each run."""
        runs = []
        while not isinstance(self.reported()[-1] if self.reported() else None, messages.Finish):
            assert self.time < 1000, "the lane does not end"
            for worker in list(self.queued):
                has_place = len(self.running) < self._placement.workers
                if worker in self.queued and has_place and self._free_for(worker):
                    self.start(tests, worker, **options)
            self.wait(1)
            for worker in list(self.running):
                worker.test = worker.test or worker.read_answer()
                if worker.test == "exit":
                    worker.exits()
                elif worker.test:
                    runs.append((worker.test, ",".join(worker.devices)))
                    worker.ends_test(*ending(worker.test, worker))
        return runs

    def read_memory(self, megabytes, card="0"):
        self._on_reading(f"key-{card}", megabytes)
        self.wait(0.1)

    def wait(self, seconds):
        self.time += seconds
        self.coordinator.on_event(events.Tick())

    def reported(self):
        """All that the controller has been sent."""
        self.wait(0)
        self._reported += self.pytest.received()
        return self._reported

    def reports(self):
        return [one.data.decode() for one in self.reported() if isinstance(one, messages.Reports)]

    def results(self):
        assert not self.queued and isinstance(self.reported()[-1], messages.Finish)
        self.pytest.send(messages.Finished())
        self.pytest.exits()
        return self.coordinator.finish()

    def statuses(self):
        return {result.id: result.status for result in self.results()}

    def notify(self, pipe):
        self._readers[pipe.stat().st_ino]()


class Process:
    def __init__(self, engine, id, pipes):
        self.engine, self.job, self.pipes = engine, Job(id=id, est_time=0, steps=(STEP,)), pipes

    def send(self, *sent):
        pieces = (piece for message in sent for piece in messages.encode(message))
        Path(f"{self.pipes}.up").write_bytes(b"".join(pieces))
        self.engine.notify(Path(f"{self.pipes}.up"))

    def received(self):
        descriptor, block = os.open(f"{self.pipes}.down", os.O_RDONLY | os.O_NONBLOCK), b""
        with contextlib.suppress(BlockingIOError):
            block = os.read(descriptor, 1 << 16)
        os.close(descriptor)
        return messages.Decoder().feed(block)

    def exits(self, code=0):
        cause = None if not code else Cause.CRASH if code < 0 else Cause.EXIT_STATUS
        status = Status.FAILED if code else Status.PASSED
        result = Result(id=self.job.id, status=status, cause=cause, exit_code=code)
        self.engine.running = [worker for worker in self.engine.running if worker is not self]
        self.engine.coordinator.on_event(events.JobEnded(result))


class Worker(Process):
    def __init__(self, engine, id, pipes, kind, width, not_imported):
        super().__init__(engine, id, pipes)
        self.kind, self.width, self.not_imported = kind, width, not_imported
        self.test, self.devices = None, ()

    def send(self, *sent):
        super().send(*sent)
        self.read_answer()

    def read_answer(self):
        self.test = None
        for answer in self.received():
            if isinstance(answer, messages.Exit):
                self.test, self.exit = "exit", answer
            elif isinstance(answer, messages.RunTest):
                self.test = self.tests[answer.position]
        return self.test

    def ends_test(self, status="passed", raised=(), exit_code=None, usage=None, asks=""):
        """Returns its next test."""
        if exit_code is not None:
            return self.exits(exit_code)
        case = messages.CaseEnded(self.test, f"/r/{self.test}", status, exceptions=raised)
        report = f"{self.test} {status}".encode()
        ended = messages.TestEnded(report, raised, asks=asks)
        self.send(case, ended, *filter(None, [usage]), messages.WantsTest())
        return self.test

    def runs_all(self):
        ran = []
        while self.test != "exit":
            ran.append(self.test)
            self.ends_test()
        self.exits()
        return ran
