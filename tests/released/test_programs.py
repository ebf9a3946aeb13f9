"""Programs written against commit 8980ecb get the results that they got."""

import os
import re

from ci_toolkit.model.job import Cell, Job, Pool, Step, Work
from ci_toolkit.runner import execute


def step(folder, command, **more):
    return Step(name="s", argv=("sh", "-c", command), cwd=str(folder), timeout=60, pool="p", **more)


def run(tmp_path, jobs, slots):
    work = Work(name="w", jobs=tuple(jobs), pools=(Pool.of_slots("p", slots),))
    env = {"PATH": os.environ["PATH"], "CI_TOOLKIT_LEASE_DIR": str(tmp_path / "leases")}
    return {result.id: result for result in execute(work, tmp_path / "out", env=env).run.results}


def test_seats_let_steps_share_a_slot(tmp_path):
    meet = "touch {}; until [ -e a ] && [ -e b ]; do sleep 0.01; done"
    jobs = [Job(id=n, est_time=1, steps=(step(tmp_path, meet.format(n), seats=2),)) for n in "ab"]
    results = run(tmp_path, jobs, slots=1).values()
    assert [(r.status, r.steps[0].seats) for r in results] == [("passed", 2)] * 2


def test_a_job_with_a_cell_waits_gets_a_build_folder_and_logs_its_steps(tmp_path):
    def job(name, command, after=()):
        folder = tmp_path / "build" / name
        cell = Cell(name, "x86", "cpu", build_folder=str(folder), after=after)
        steps = (step(folder, command, stage="build", shown=command),)
        return Job(id=name, est_time=1, steps=steps, cell=cell)

    jobs = [
        job("user", "test -e ../../built", after=("base",)),
        job("base", "sleep 0.2; touch ../../built"),
        job("broken", "false"),
        job("stranded", "true", after=("broken",)),
    ]
    results = run(tmp_path, jobs, slots=4)
    assert {id: (r.status, r.example, r.arch, r.mode) for id, r in results.items()} == {
        "base": ("passed", "base", "x86", "cpu"),
        "user": ("passed", "user", "x86", "cpu"),
        "broken": ("failed", "broken", "x86", "cpu"),
        "stranded": ("cancelled", "stranded", "x86", "cpu"),
    }
    assert [str(path) for path in (tmp_path / "build").iterdir()] == [
        results["broken"].build_folder
    ]
    log = (tmp_path / "out" / results["broken"].stage_logs["build"]).read_text()
    assert re.fullmatch(r"\$ false\n\[STEP\] rc=1 duration_s=\S+ wait_s=\S+ npu_slot=-\n", log)


def test_a_cell_limits_how_many_are_built_ahead(tmp_path):
    steps = (step(tmp_path, "mkdir one && sleep 0.1 && rmdir one", stage="build"),)
    jobs = [Job(id=n, est_time=1, steps=steps, cell=Cell(n, "a", "m", ahead=1)) for n in "abc"]
    assert {result.status for result in run(tmp_path, jobs, slots=3).values()} == {"passed"}
