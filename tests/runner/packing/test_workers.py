"""The engine admits a coordinator's workers by their memory, as it does any step."""

import os
from functools import partial

from ci_toolkit.model import events
from ci_toolkit.model.job import Device, Job, Pool, Step, Work
from ci_toolkit.model.memory import Packing
from ci_toolkit.runner import execute


class Coordinator:
    is_waiting = False
    session = None

    def __init__(self, jobs, control):
        self._jobs, self._control, self._results = jobs, control, []

    def begin(self):
        for job in self._jobs:
            self._control.add(job)

    def on_event(self, event):
        self._results += [event.result] if isinstance(event, events.JobEnded) else []

    def finish(self):
        return self._results

    def close(self):
        pass


def test_workers_share_a_device_while_they_fit_and_are_never_run_again(tmp_path):
    def worker(name, megabytes, script):
        packing = Packing(sharers=4, declared_mb=megabytes)
        place = {"cwd": str(tmp_path), "pool": "cuda", "timeout": 60}
        step = Step(name="test", argv=("sh", "-c", script), packing=packing, worker=True, **place)
        return Job(id=name, est_time=0, steps=(step,))

    meet = "touch {}; until [ -e a ] && [ -e b ]; do sleep 0.01; done; exit {}"
    jobs = [
        worker("a", 30_000, meet.format("a", 0)),
        worker("b", 30_000, meet.format("b", 1)),
        worker("large", 60_000, "true"),
    ]
    pool = Pool("cuda", (Device("0", "gpu-0", memory_mb=80_000),), backend="cuda")
    work = Work(name="w", jobs=(jobs[0],), pools=(pool,), coordinator=partial(Coordinator, jobs))
    env = {"PATH": os.environ["PATH"], "CI_TOOLKIT_LEASE_DIR": str(tmp_path / "leases")}
    results = execute(work, tmp_path / "out", env=env).run.results
    assert [(r.id, r.status, r.attempts, r.shared, r.memory) for r in results] == [
        ("a", "passed", 1, True, None),
        ("b", "failed", 1, True, None),
        ("large", "passed", 1, False, None),
    ]
