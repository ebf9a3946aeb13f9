"""Two runs ask one lease folder for steps. Only the memory readings are stand-ins."""

import os
from types import SimpleNamespace

import pytest

from ci_toolkit.model.config import HostRules
from ci_toolkit.model.errors import HostError
from ci_toolkit.model.job import Job, Pool, Step
from ci_toolkit.runner.host import leases
from ci_toolkit.runner.host.admission import Admission, StepLeases
from ci_toolkit.runner.host.busy_devices import MemoryGuard, Reading
from ci_toolkit.runner.host.leases import release
from ci_toolkit.runner.scheduler import LeaseRequest, ReadyStep, StepStart
from tests.harness import wait_until

CPU = Pool.of_slots("cpu", 2)
POOLS = {"cpu": CPU, "gpu": Pool("gpu", Pool.of_slots("gpu", 2).devices, "cuda", on_host=2)}


def start(pool="gpu", devices=(0,), seats=1, **more):
    step = Step(name="", argv=(), cwd="", timeout=1, pool=pool, seats=seats)
    job = Job(id="a.py", est_time=1, steps=(step,), **more)
    return StepStart(ReadyStep(0, job, 0), tuple(POOLS[pool].devices[n] for n in devices))


class HostRun:
    def __init__(self, folder, memory=None, env=None, **rules):
        self.notices, self._held = [], []
        rules = HostRules(**rules)
        env = {"CI_TOOLKIT_LEASE_DIR": str(folder), **(env or {})}
        used = {"gpu-0": 0, "gpu-1": 0} | (memory or {})
        self.guard = MemoryGuard(rules, self.notices.append, lambda *_: Reading(used))
        self.admission = Admission(POOLS, rules, env, self.guard, self.notices.append)

    def ask(self, wanted, now=0):
        """The name of the lease that was refused, or None."""

        def is_answered():
            self.guard.begin_round(now)
            self.answer = self.admission.admit(wanted, now)
            return not self.guard.is_asking

        wait_until(is_answered)
        if isinstance(self.answer, StepLeases):
            self._held += self.answer.descriptors
            return None
        return self.answer.name

    def end(self):
        release(self._held)
        self._held = []
        self.admission.close()


@pytest.fixture
def new_run(tmp_path):
    runs = []
    yield lambda **options: (runs.append(HostRun(tmp_path, **options)), runs[-1])[1]
    for run in runs:
        run.end()


@pytest.mark.parametrize(
    ("held", "wanted", "refused"),
    [
        ([start()], start(), "gpu-0"),
        ([start()], start(devices=(1,)), None),
        ([start(devices=(1,))], start(devices=(0, 1)), "gpu-1"),
        ([start(seats=2)], start(seats=2), None),
        ([start(seats=2), start(seats=2)], start(seats=2), "gpu-0"),
        ([start(seats=2)], start(), "gpu-0"),
        ([start()], start(seats=2), "gpu-0"),
        ([start("cpu")], start("cpu"), None),
        ([start("cpu", locks=("port",))], start(locks=("port",)), "lock port"),
        ([start("cpu", locks=("port",))], start(locks=("other",)), None),
        ([start("cpu")], start(exclusive=True), "host"),
        ([start(exclusive=True)], start("cpu"), "host"),
    ],
)
def test_a_step_is_refused_only_for_what_another_run_holds(new_run, held, wanted, refused):
    others = [new_run() for _ in held]
    assert [other.ask(step) for other, step in zip(others, held, strict=True)] == [None] * len(held)
    run = new_run()
    assert run.ask(wanted) == refused
    for other in others if refused else ():
        other.end()
    assert not refused or run.ask(wanted) is None


def test_a_refused_step_keeps_nothing(new_run):
    assert new_run().ask(start(devices=(1,))) is None
    assert new_run().ask(start(devices=(0, 1), locks=("port",))) == "gpu-1"
    assert new_run().ask(start(locks=("port",))) is None


@pytest.mark.parametrize(
    ("used", "rules", "wanted", "refused"),
    [
        (2048, {}, start(), None),
        (2049, {}, start(), "gpu-0"),
        (2049, {}, start(devices=(1,)), None),
        (2049, {"busy_memory_mb": 0}, start(), None),
        (2049, {}, start(seats=2), "gpu-0"),
    ],
)
def test_a_device_whose_memory_is_in_use_is_refused(new_run, used, rules, wanted, refused):
    assert new_run(memory={"gpu-0": used}, **rules).ask(wanted) == refused


def test_a_device_is_set_aside_once_it_has_been_busy_for_busy_wait(new_run):
    run = new_run(memory={"gpu-0": 9999}, busy_wait=10)
    aside = [(run.ask(start(), now), list(run.guard.set_aside))[1] for now in (5, 14, 15)]
    assert aside == [[], [], ["gpu-0"]]


def test_a_nested_run_gets_its_jobs_device_though_memory_is_in_use(new_run):
    outer = new_run()
    outer.ask(start())
    nested = new_run(env=outer.answer.env, memory={"gpu-0": 9999})
    assert nested.ask(start()) is None
    assert nested.answer.env["CI_PORT_BASE"] != outer.answer.env["CI_PORT_BASE"]


def test_a_waiting_run_is_served_first_and_gives_up_at_its_limit(new_run):
    holder, waiter = new_run(), new_run(lease_timeout=30)
    holder.ask(start()), waiter.ask(start())
    waiter.admission.wait_for(start(), {waiter.answer}, 0)
    assert waiter.notices[0].text.startswith("waiting for gpu device 0, held by a.py")
    with pytest.raises(HostError, match="gave up after 30 s"):
        waiter.admission.wait_for(start(), {waiter.answer}, 30)
    holder.end()
    assert (holder.ask(start()), waiter.ask(start())) == ("gpu-0", None)


@pytest.mark.parametrize(
    "wanted", [start(), start(seats=2), start(locks=("port",)), start(exclusive=True)]
)
def test_a_run_does_not_wait_for_itself_while_the_vendors_tool_starts(new_run, monkeypatch, wanted):
    """Until it has started, the tool's process keeps open whatever the run closes."""
    still_open = []
    lingering = SimpleNamespace(**vars(os) | {"close": still_open.append})
    monkeypatch.setattr(leases, "os", lingering)
    run = new_run()
    assert run.ask(wanted) is None and run.notices == []
    run.end()
    for descriptor in still_open:
        os.close(descriptor)


def test_a_packed_step_keeps_its_lease_when_a_copy_is_given_back(tmp_path):
    own, other = (leases.Leases({"CI_TOOLKIT_LEASE_DIR": str(tmp_path)}) for _ in range(2))
    (held,) = own.acquire([request := LeaseRequest("gpu-0", 1)])
    own.give_back([own.copy(held)])
    assert other.acquire([request]) == request
    release([held])
