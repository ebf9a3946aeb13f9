"""Builds the job that runs a lane."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ci_toolkit.devices.pools import DevicePools
from ci_toolkit.kinds.lanes.commands import pytest_command, setup_commands
from ci_toolkit.model.config import A_YEAR, Config, Lane, combined_rules
from ci_toolkit.model.errors import named
from ci_toolkit.model.job import REPORT, Evidence, Job, Pool, Step, Work
from ci_toolkit.model.result import Reason
from ci_toolkit.plan import RunPlan
from ci_toolkit.repo.paths import interpreter
from ci_toolkit.services.containers.steps import ContainerRunner

#: xunit1 is the dialect that names each test's file and line.
_REPORTING = ("-o", "junit_family=xunit1", "--junitxml", REPORT)


class LaneRun(Struct, frozen=True, kw_only=True):
    name: str
    lane: Lane
    pytest_args: Sequence[str] = ()
    skip: Reason | None = None
    #: The name for a container that waits for a shell instead of running the tests.
    shell_name: str | None = None
    rerun: str = ""


def lane_work(run: LaneRun, plan: RunPlan, config: Config, pools: DevicePools) -> Work:
    """All the files of a part run in one job, so it is jobs that `merge` counts."""
    whole = len(plan.planned) == 1
    planned: dict[str, tuple[str, ...]] = {
        part: (run.name if whole else f"{run.name}[{part}]",) if files else ()
        for part, files in plan.planned.items()
    }
    work = Work(
        name=run.name,
        kind="lane",
        root=str(config.root),
        jobs=(),
        pools=(Pool.of_slots("cpu", 1),),
        part=plan.part,
        plan="" if whole else plan.partition.fingerprint,
        planned=planned,
    )
    if not plan.items:
        return work
    job = Job(
        id=planned[plan.part][0],
        est_time=plan.partition.est_times[plan.part],
        suite=run.name,
        backend="cpu",
        rerun=run.rerun,
    )
    if run.skip:
        return replace(work, jobs=(replace(job, skip=run.skip.text, skip_cause=run.skip.cause),))
    others = {file for part, files in plan.planned.items() if part != plan.part for file in files}
    # The others are ignored, rather than ours named, so that pytest's own rules still apply.
    tests = [t for t in run.lane.tests if os.path.normpath(t.partition("::")[0]) not in others]
    lane = replace(run.lane, tests=tuple(tests), ignore=(*run.lane.ignore, *sorted(others)))
    return _runnable(work, job, replace(run, lane=lane), config, pools)


def _runnable(work: Work, job: Job, run: LaneRun, config: Config, pools: DevicePools) -> Work:
    lane, root = run.lane, config.root
    container = (
        named("container", lane.container, config.settings.containers) if lane.container else None
    )
    backend = lane.backend or (container and container.backend) or "cuda"
    width = lane.devices if isinstance(lane.devices, int) else None
    pool = (
        pools.devices(backend, width, lane.allow_cpu, f"lane {run.name}") if lane.devices else None
    )
    runner = container and ContainerRunner(
        str(lane.container), container, root, pool, lane.allow_cpu and not pool
    )
    name = lane.python or "python3"
    python = runner.program(name) if runner else interpreter(name, root, lane.env)
    setup = setup_commands(lane, python, root)
    hidden = pools.hidden(backend) if lane.devices and not runner else {}
    command = pytest_command(lane, python, run.pytest_args)
    test = Step(
        name="test",
        argv=(*command, *_REPORTING),
        cwd=os.path.normpath(root / lane.cwd),
        env=lane.env if pool else lane.env | hidden,
        timeout=lane.timeout,
        pool=pool.name if pool else "cpu",
        width=(width or len(pool.devices)) if pool else 1,
        est_time=job.est_time,
        evidence=Evidence.JUNIT,
        private_tmp=lane.private_tmp and "TMPDIR" not in lane.env,
        shown=_as_typed(lane, shlex.join(command)),
    )
    secrets = (*lane.secrets, *(container.secrets if container else ()))
    if run.shell_name:
        test = replace(test, name="shell", evidence=Evidence.NONE, timeout=A_YEAR)
    if runner:
        steps = [
            runner.around(test, secrets, lane.setup_timeout, setup, lane.host_setup, run.shell_name)
        ]
        if container and container.backend and not lane.devices:
            pools.warnings.append(f"lane {run.name} has no `devices` key, so it leases no device.")
    else:
        steps = [*_preparations(test, lane, setup, hidden, root), test]
    return replace(
        work,
        jobs=(replace(job, steps=tuple(steps), backend=backend if lane.devices else "cpu"),),
        pools=(*([pool] if pool else []), *work.pools),
        setup=(runner.image_job(),) if runner else (),
        rules=combined_rules([replace(lane, secrets=secrets)]),
        warnings=tuple(pools.warnings),
    )


def _preparations(
    test: Step, lane: Lane, setup: Sequence[str], hidden: dict[str, str], root: Path
) -> list[Step]:
    """On the host, each set-up command is a step of its own, which holds and sees no device."""

    def step(command: str, cwd: str, shown: str) -> Step:
        return Step(
            name="setup",
            argv=("sh", "-c", command),
            cwd=cwd,
            env=lane.env | hidden,
            timeout=lane.setup_timeout,
            pool="cpu",
            prepares=True,
            shown=shown,
        )

    return [
        *(step(command, str(root), command) for command in lane.host_setup),
        *(step(command, test.cwd, _as_typed(lane, command)) for command in setup),
    ]


def _as_typed(lane: Lane, command: str) -> str:
    """From the root."""
    exports = [f"export {shlex.join(f'{k}={v}' for k, v in lane.env.items())}"] if lane.env else []
    return f"({' && '.join([f'cd {shlex.quote(lane.cwd)}', *exports, command])})"
