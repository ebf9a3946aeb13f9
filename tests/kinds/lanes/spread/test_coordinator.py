"""The state machine, with no process: the test plays both the engine and the workers."""

import contextlib
import os
from pathlib import Path

import pytest

from ci_toolkit.inside.probing import messages
from ci_toolkit.kinds.lanes.spread.coordinator import SpreadCoordinator
from ci_toolkit.kinds.lanes.spread.settings import Spread
from ci_toolkit.model import events
from ci_toolkit.model.config import Lane
from ci_toolkit.model.item import Decision
from ci_toolkit.model.job import Job, Step
from ci_toolkit.model.result import Cause, Result, Status
from ci_toolkit.plan import PlanRequest
from ci_toolkit.runner.mask import Mask
from ci_toolkit.runner.probe_report import RootNames

STEP = Step(name="test", argv=(), cwd="/r", timeout=99, pool="cuda")
TESTS = ("a.py::one", "a.py::two", "b.py::one")
ASSERTION = [(["AssertionError"], "no")]


class Engine:
    halted = None

    def __init__(self, out, workers=1, widens=False, request=None, **keys):
        self.time, self.queued, self.expired, self._readers = 0.0, [], [], {}
        self.coordinator = SpreadCoordinator(
            Spread(
                lane=Lane(spread=True, **keys),
                planned=Job(id="lane", est_time=0, steps=(STEP,)),
                workers=workers,
                widens=widens,
                worker_job=self._job,
                pipes_under=out,
                names=RootNames(STEP, Path("/r")),
                mask=Mask([]),
                estimates=lambda tests: {},
                expected_files=(),
                quarantine=(),
                rerun=" ".join,
                request=request or PlanRequest(),
            )
        )
        self.coordinator.begin(self, out, lambda event: None)

    def _job(self, id, kind, width, pipes, crashes):
        self.queued.append(Worker(self, Job(id=id, est_time=0), kind, pipes, set(crashes)))
        return self.queued[-1].job

    def now(self):
        return self.time

    def add(self, job):
        self.queued[-1].notify = self._readers.popitem()[1]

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
        if tests is not None:
            worker.tests = tests
            collected = messages.Collected([f"/r/{test}" for test in tests], **options)
            worker.send(messages.Importing("/r/a.py"), messages.Importing(), collected)
            worker.send(messages.WantsTest())
        return worker

    def wait(self, seconds):
        self.time += seconds
        self.coordinator.on_event(events.Tick())

    def statuses(self):
        assert not self.queued
        return {result.id: result.status for result in self.coordinator.finish()}


class Worker:
    def __init__(self, engine, job, kind, pipes, not_imported):
        self.engine, self.job, self.kind = engine, job, kind
        self.pipes, self.not_imported = pipes, not_imported
        self.test = None

    def send(self, *sent):
        Path(f"{self.pipes}.up").write_bytes(b"".join(map(messages.encode, sent)))
        self.notify()
        self.read_answer()

    def read_answer(self):
        self.test = None
        descriptor = os.open(f"{self.pipes}.down", os.O_RDONLY | os.O_NONBLOCK)
        with contextlib.suppress(BlockingIOError):
            position = messages.decode(os.read(descriptor, 256)).position
            self.test = "exit" if position is None else self.tests[position]
        os.close(descriptor)

    def ends_test(self, status="passed", raised=()):
        """Returns its next test."""
        case = messages.CaseEnded(self.test, f"/r/{self.test}", status, exceptions=raised)
        self.send(case, messages.WantsTest(raised))
        return self.test

    def runs_all(self):
        ran = []
        while self.test != "exit":
            ran.append(self.test)
            self.ends_test()
        self.exits()
        return ran

    def exits(self, code=0):
        cause = None if not code else Cause.CRASH if code < 0 else Cause.EXIT_STATUS
        status = Status.FAILED if code else Status.PASSED
        result = Result(id=self.job.id, status=status, cause=cause, exit_code=code)
        self.engine.coordinator.on_event(events.JobEnded(result))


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


@pytest.mark.parametrize("code", [0, 1, -9])
def test_an_exit_during_a_test_fails_it_and_a_new_worker_takes_the_rest(lane, code):
    engine = lane()
    engine.start().exits(code)
    assert engine.start().runs_all() == ["a.py::two", "b.py::one"]
    assert engine.statuses() == {"a.py": "failed", "b.py": "passed"}


def test_a_faulted_worker_keeps_its_file_until_it_is_gone_and_its_exit_says_nothing(lane):
    engine = lane()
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
    assert engine.coordinator.expects_more() and not engine.queued
    engine.wait(1)
    assert engine.start().runs_all() == ["a.py::one"]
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


def test_maxfail_counts_the_failures_of_all_workers(lane):
    engine = lane(workers=2)
    tests = [*TESTS, "a.py::three"]
    first, second = engine.start(tests, maxfail=2), engine.start(tests, maxfail=2)
    assert first.ends_test("failed") == "a.py::two"
    assert (second.ends_test("failed"), first.ends_test()) == ("exit", "exit")
    first.exits(1)
    second.exits(1)
    assert [result.unrun for result in engine.coordinator.finish()] == [("a.py::three",), ()]


def test_failed_tests_and_reuse_both_narrow_the_plan(lane):
    failed = dict.fromkeys(["a.py::two", "b.py::one"], "failed")
    request = PlanRequest(failed_tests=failed, decide=lambda file: Decision("", file.id == "b.py"))
    engine = lane(request=request)
    assert engine.start().runs_all() == ["a.py::two"]
    assert engine.statuses() == {"a.py": "passed", "b.py": "reused"}
