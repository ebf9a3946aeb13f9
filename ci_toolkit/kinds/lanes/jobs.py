"""Builds the job that runs a lane."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ci_toolkit.devices.pools import DevicePools
from ci_toolkit.kinds.lanes.commands import pytest_command, setup_commands
from ci_toolkit.kinds.lanes.split import split
from ci_toolkit.model.config import A_YEAR, Config, Lane, combined_rules
from ci_toolkit.model.errors import InputError, named
from ci_toolkit.model.job import REPORT, Evidence, Job, Pool, Step, Work
from ci_toolkit.partition import Part
from ci_toolkit.repo.paths import interpreter
from ci_toolkit.services.containers.steps import ContainerRunner

#: xunit1 is the dialect that names each test's file and line.
_REPORTING = ("-o", "junit_family=xunit1", "--junitxml", REPORT)


class LaneRun(Struct, frozen=True, kw_only=True):
    name: str
    lane: Lane
    part: Part = Part()
    pytest_args: Sequence[str] = ()
    skip: str | None = None
    #: The name for a container that waits for a shell instead of running the tests.
    shell_name: str | None = None
    rerun: str = ""


def lane_work(run: LaneRun, config: Config, pools: DevicePools) -> Work:
    lane, cpu = run.lane, Pool.of_slots("cpu", 1)
    work = Work(name=run.name, kind="lane", jobs=(), pools=(cpu,), part=str(run.part))
    job = Job(
        id=run.name, est_time=0, suite=run.name, backend="cpu", skip=run.skip, rerun=run.rerun
    )
    if not (config.root / lane.cwd).is_dir():
        raise InputError(f"lane {run.name}: cwd {lane.cwd!r} is not a folder in {config.root}.")
    if run.part.count > 1:
        plan = split(lane, config.root / lane.cwd, run.part.count)
        if not any(plan.parts.values()):
            raise InputError(
                f"lane {run.name} has no test file to split. Check `tests` and `python_files`."
            )
        planned: dict[str, tuple[str, ...]] = {
            p: (f"{run.name}[{p}]",) if files else () for p, files in plan.parts.items()
        }
        work = replace(work, plan=plan.fingerprint, planned=planned)
        if not planned[work.part]:
            return work
        job = replace(job, id=planned[work.part][0], est_time=plan.est_times[work.part])
        others = {file for part, files in plan.parts.items() if part != work.part for file in files}
        # The others are ignored, rather than ours named, so that pytest's own rules still apply.
        tests = tuple(t for t in lane.tests if os.path.normpath(t.partition("::")[0]) not in others)
        run = replace(run, lane=replace(lane, tests=tests, ignore=(*lane.ignore, *sorted(others))))
    return replace(work, jobs=(job,)) if run.skip else _runnable(work, job, run, config, pools)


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
    box = container and ContainerRunner(
        str(lane.container), container, root, pool, lane.allow_cpu and not pool
    )
    name = lane.python or "python3"
    python = box.program(name) if box else interpreter(name, root, lane.env)
    setup = setup_commands(lane, python, root)
    hidden = pools.hidden(backend) if lane.devices and not box else {}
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
    if box:
        steps = [
            box.around(test, secrets, lane.setup_timeout, setup, lane.host_setup, run.shell_name)
        ]
        if container and container.backend and not lane.devices:
            pools.warnings.append(f"lane {run.name} has no `devices` key, so it leases no device.")
    else:
        steps = [*_preparations(test, lane, setup, hidden, root), test]
    return replace(
        work,
        jobs=(replace(job, steps=tuple(steps), backend=backend if lane.devices else "cpu"),),
        pools=(*([pool] if pool else []), *work.pools),
        setup=(box.image_job(),) if box else (),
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
