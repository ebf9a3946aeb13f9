"""The state machine, with no process: the test plays both the engine and pytest's processes."""

import contextlib
import os
from pathlib import Path

import pytest

from ci_toolkit.inside.workers import messages
from ci_toolkit.model import events
from ci_toolkit.model.config import Lane
from ci_toolkit.model.item import Decision
from ci_toolkit.model.job import Job, Step
from ci_toolkit.model.result import Cause, Result, Status
from ci_toolkit.plan import PlanRequest
from ci_toolkit.runner.mask import Mask
from ci_toolkit.runner.probe_report import RootNames
from ci_toolkit.workers.coordinator import SpreadCoordinator
from ci_toolkit.workers.placement import Placement
from ci_toolkit.workers.rerun import RerunLines
from ci_toolkit.workers.settings import Spread

STEP = Step(name="test", argv=(), cwd="/r", timeout=99, pool="cuda")
TESTS = ("a.py::one", "a.py::two", "b.py::one")
ASSERTION = [(["AssertionError"], "no")]


class Engine:
    halted = None

    def __init__(self, out, workers=1, widens=False, request=None, maxfail=0, asked=False, **keys):
        widths = (1, 4) if widens else (1,)
        self.time, self.queued, self.expired, self._readers = 0.0, [], [], {}
        self._reported = []
        self.coordinator = SpreadCoordinator(
            Spread(
                lane=Lane(spread=True, **keys),
                planned=Job(id="lane", est_time=0, steps=(STEP,)),
                placement=Placement("cuda", None, 1, workers, widths=widths, was_asked=asked),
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
            )
        )
        self.coordinator.begin(self, out, lambda event: None)
        self.coordinator.on_event(events.StepStarted(self.pytest.job, STEP, (), 1, ""))
        self.pytest.send(messages.Ready(maxfail=maxfail))

    def worker(self, id, kind, width, pipes, crashes):
        self._newest = Worker(self, Job(id=id, est_time=0), kind, pipes, set(crashes))
        self.queued.append(self._newest)
        return self._newest.job

    def controller(self, id, start, pipes):
        self._newest = self.pytest = Process(self, Job(id=id, est_time=0), pipes)
        return self.pytest.job

    def now(self):
        return self.time

    def add(self, job):
        self._newest.notify = self._readers.popitem()[1]

    def watch(self, descriptor, on_readable):
        self._readers[descriptor] = on_readable

    def withdraw(self, id):
        self.queued = [worker for worker in self.queued if worker.job.id != id]

    def expire(self, id):
        self.expired.append(id)

    def usable(self, pool):
        return 4

    def flush(self, id):
        pass

    unwatch = fail = flush

    def start(self, tests=TESTS, **options):
        """Starts the next worker. Unless `tests` is None, it collects and asks for a test."""
        worker = self.queued.pop(0)
        self.coordinator.on_event(events.StepStarted(worker.job, STEP, ("0",), 1, ""))
        self.pytest.send(messages.Configured(worker.pipes.name))
        assert worker.received() == [messages.Begin()]
        if tests is not None:
            worker.tests = tests
            collected = messages.Collected([f"/r/{test}" for test in tests], **options)
            worker.send(messages.Importing("/r/a.py"), messages.Importing(), collected)
            worker.send(messages.WantsTest())
        return worker

    def wait(self, seconds):
        self.time += seconds
        self.coordinator.on_event(events.Tick())

    def reported(self):
        """All that the controller has been sent."""
        self.wait(0)
        self._reported += self.pytest.received()
        return self._reported

    def results(self):
        assert not self.queued and isinstance(self.reported()[-1], messages.Finish)
        self.pytest.send(messages.Finished())
        self.pytest.exits()
        return self.coordinator.finish()

    def statuses(self):
        return {result.id: result.status for result in self.results()}


class Process:
    def __init__(self, engine, job, pipes):
        self.engine, self.job, self.pipes = engine, job, pipes

    def send(self, *sent):
        pieces = (piece for message in sent for piece in messages.encode(message))
        Path(f"{self.pipes}.up").write_bytes(b"".join(pieces))
        self.notify()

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
        self.engine.coordinator.on_event(events.JobEnded(result))


class Worker(Process):
    def __init__(self, engine, job, kind, pipes, not_imported):
        super().__init__(engine, job, pipes)
        self.kind, self.not_imported, self.test = kind, not_imported, None

    def send(self, *sent):
        super().send(*sent)
        self.read_answer()

    def read_answer(self):
        self.test = None
        for answer in self.received():
            self.test = "exit" if isinstance(answer, messages.Exit) else self.tests[answer.position]

    def ends_test(self, status="passed", raised=()):
        """Returns its next test."""
        case = messages.CaseEnded(self.test, f"/r/{self.test}", status, exceptions=raised)
        self.send(case, messages.WantsTest(raised, f"{self.test} {status}".encode()))
        return self.test

    def runs_all(self):
        ran = []
        while self.test != "exit":
            ran.append(self.test)
            self.ends_test()
        self.exits()
        return ran


@pytest.fixture
def lane(tmp_path):
    (tmp_path / "logs").mkdir()
    with contextlib.ExitStack() as stack:

        def make(**settings):
            engine = Engine(tmp_path, **settings)
            stack.callback(engine.coordinator.close)
            return engine

        yield make


def test_workers_that_are_not_needed_never_start(lane):
    engine = lane(workers=5)
    first = engine.start()
    assert (first.test, len(engine.queued)) == ("a.py::one", 1)
    second = engine.start()
    assert second.test == "b.py::one"
    assert second.ends_test() is None, "it waits, since the other file may prove too long"
    assert first.runs_all() == ["a.py::one", "a.py::two"]
    second.read_answer()
    assert second.runs_all() == []
    assert engine.statuses() == {"a.py": "passed", "b.py": "passed"}


@pytest.mark.parametrize(("asked", "taken"), [(False, None), (True, "last.py::2")])
def test_with_dash_n_a_free_worker_helps_with_the_last_file(lane, asked, taken):
    tests = [f"{file}.py::{n}" for file in ("a", "b", "last") for n in range(3)]
    engine = lane(workers=2, asked=asked)
    first, second = engine.start(tests), engine.start(tests)
    engine.wait(20)
    assert [first.ends_test() for _ in range(3)][-1] == "last.py::0"
    engine.wait(2)
    assert [second.ends_test() for _ in range(3)][-1] == taken


@pytest.mark.parametrize("code", [0, 1, -9])
def test_an_exit_during_a_test_fails_it_and_a_new_worker_takes_the_rest(lane, code):
    engine = lane()
    engine.start().exits(code)
    assert engine.start().runs_all() == ["a.py::two", "b.py::one"]
    assert engine.statuses() == {"a.py": "failed", "b.py": "passed"}


def test_a_faulted_worker_keeps_its_file_until_it_is_gone_and_its_exit_says_nothing(lane):
    engine = lane(workers=2)
    worker = engine.start()
    assert worker.ends_test("skipped", [(["RuntimeError"], "misaligned address")]) == "exit"
    second = engine.start()
    assert (second.test, second.ends_test()) == ("b.py::one", None)
    worker.exits(-6)
    second.read_answer()
    assert second.runs_all() == ["a.py::two"]
    assert engine.statuses() == {"a.py": "passed", "b.py": "passed"}


def test_a_retry_waits_its_time_and_gets_a_worker_of_its_own(lane):
    engine = lane(enable_retry=True, retry_wait_seconds=60)
    worker = engine.start()
    worker.ends_test("failed", ASSERTION)
    worker.runs_all()
    engine.wait(59)
    assert not engine.queued
    engine.wait(1)
    assert engine.start().runs_all() == ["a.py::one"]
    reports = [one.data for one in engine.reported() if isinstance(one, messages.Reports)]
    assert reports == [b"a.py::two passed", b"b.py::one passed", b"a.py::one passed"]
    assert engine.statuses() == {"a.py": "flaky", "b.py": "passed"}


def test_the_whole_pool_comes_last_for_skipped_tests_and_new_ones(lane):
    engine = lane(widens=True)
    worker = engine.start()
    worker.ends_test("skipped")
    assert not engine.queued
    worker.runs_all()
    last = engine.start([*TESTS, "c.py::wide"])
    assert last.kind.whole_pool and last.runs_all() == ["a.py::one", "c.py::wide"]
    assert set(engine.statuses().values()) == {"passed"}


def test_a_test_that_is_late_ends_its_worker_whatever_that_then_says(lane):
    engine = lane(test_timeout=10)
    worker = engine.start(["a.py::one"])
    engine.wait(10)
    assert not engine.expired
    engine.wait(1)
    assert engine.expired == [worker.job.id]
    worker.ends_test()
    worker.exits()
    assert engine.statuses() == {"a.py": "timeout"}


def test_the_lanes_limit_is_red_even_if_every_test_so_far_has_passed(lane):
    engine = lane(timeout=100, widens=True)
    worker = engine.start(["a.py::one"])
    worker.ends_test()
    engine.wait(101)
    worker.exits()
    assert engine.statuses() == {"a.py": "passed", "lane": "timeout"}


def test_a_file_whose_import_crashes_is_not_imported_again(lane):
    engine = lane()
    worker = engine.start(tests=None)
    worker.send(messages.Importing("/r/c.py"))
    worker.exits(-11)
    second = engine.start()
    assert second.not_imported == {"/r/c.py"} and len(second.runs_all()) == 3
    assert engine.statuses() == {"a.py": "passed", "b.py": "passed", "c.py": "failed"}


def test_a_worker_that_cannot_start_is_not_replaced(lane):
    engine = lane(workers=2)
    engine.start(tests=None).exits(4)
    assert len(engine.start().runs_all()) == 3
    assert engine.statuses() == {"a.py": "passed", "b.py": "passed", "lane": "failed"}


@pytest.mark.parametrize(("outcome", "code", "is_red"), [("passed", 1, True), ("failed", 1, False), ("failed", 3, True)])  # fmt: skip
def test_only_a_failed_test_explains_a_workers_status_1(lane, outcome, code, is_red):
    engine = lane()
    worker = engine.start(["a.py::one"])
    worker.ends_test(outcome)
    worker.exits(code)
    assert ("lane" in engine.statuses()) == is_red


def test_one_worker_keeps_the_order_of_collection(lane):
    tests = ["a.py::one", "b.py::one", "b.py::two", "a.py::two"]
    assert lane().start(tests).runs_all() == tests


def test_maxfail_counts_the_failures_of_all_workers(lane):
    engine = lane(workers=2, maxfail=2)
    tests = [*TESTS, "a.py::three"]
    first, second = engine.start(tests), engine.start(tests)
    assert first.ends_test("failed") == "a.py::two"
    assert (second.ends_test("failed"), first.ends_test()) == ("exit", "exit")
    first.exits(1)
    second.exits(1)
    assert [result.unrun for result in engine.results()] == [("a.py::three",), ()]


def test_failed_tests_and_reuse_both_narrow_the_plan(lane):
    failed = dict.fromkeys(["a.py::two", "b.py::one"], "failed")
    request = PlanRequest(failed_tests=failed, decide=lambda file: Decision("", file.id == "b.py"))
    engine = lane(request=request)
    assert engine.start().runs_all() == ["a.py::two"]
    assert engine.statuses() == {"a.py": "passed", "b.py": "reused"}
