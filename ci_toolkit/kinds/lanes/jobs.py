"""Builds the job that runs a lane, or one part of it."""

import os
import shlex
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from ci_toolkit.devices.pools import DevicePools
from ci_toolkit.inside import START_SCRIPT
from ci_toolkit.inside.probing.part import share_setting
from ci_toolkit.inside.probing.record import with_settings
from ci_toolkit.kinds.lanes import commands
from ci_toolkit.model.config import A_YEAR, Config, Lane, combined_rules
from ci_toolkit.model.errors import named
from ci_toolkit.model.job import Evidence, Hooks, Job, Pool, Step, Work
from ci_toolkit.model.result import Reason, Result
from ci_toolkit.plan import RunPlan
from ci_toolkit.repo.git import head_commit
from ci_toolkit.repo.paths import interpreter
from ci_toolkit.services.containers.steps import ContainerRunner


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
        commit=head_commit(config.root),
        jobs=(),
        pools=(Pool.of_slots("cpu", 1),),
        part=plan.part,
        plan="" if whole else plan.partition.fingerprint,
        planned=planned,
        if_all_skipped="fail" if run.lane.fail_on_unrun else "warn",
    )
    if not plan.items:
        return work
    job = Job(
        id=planned[plan.part][0],
        est_time=plan.partition.est_times[plan.part],
        suite=run.name,
        backend="cpu",
        rerun=run.rerun,
        hooks=_JunitIds(),
    )
    if run.skip:
        return replace(work, jobs=(replace(job, skip=run.skip.text, skip_cause=run.skip.cause),))
    return _LaneBuilder(run, plan, config, pools).runnable(work, job)


class _LaneBuilder:
    def __init__(self, run: LaneRun, plan: RunPlan, config: Config, pools: DevicePools) -> None:
        self._run, self._plan, self._root, self._pools = run, plan, config.root, pools
        self._lane = lane = run.lane
        self._cwd = os.path.normpath(config.root / lane.cwd)
        containers = config.settings.containers
        container = named("container", lane.container, containers) if lane.container else None
        self._backend = lane.backend or (container and container.backend) or "cuda"
        self._width = lane.devices if isinstance(lane.devices, int) else None
        self._pool = self._container = None
        if lane.devices:
            self._pool = pools.devices(
                self._backend, self._width, lane.allow_cpu, f"lane {run.name}"
            )
        elif container and container.backend:
            pools.warnings.append(f"lane {run.name} has no `devices` key, so it leases no device.")
        if container:
            on_cpu = lane.allow_cpu and not self._pool
            self._container = ContainerRunner(
                str(lane.container), container, config.root, self._pool, on_cpu
            )
        self._secrets = (*lane.secrets, *(container.secrets if container else ()))
        self._hidden = pools.hidden(self._backend) if lane.devices and not container else {}

    def runnable(self, work: Work, job: Job) -> Work:
        lane, container, name = self._lane, self._container, self._lane.python or "python3"
        python = container.program(name) if container else interpreter(name, self._root, lane.env)
        setup = commands.setup_commands(lane, python, self._root)
        test = self._test_step(python, job.est_time)
        if container:
            limit, shell = lane.setup_timeout, self._run.shell_name
            steps = [container.around(test, self._secrets, limit, setup, lane.host_setup, shell)]
        else:
            steps = [*self._preparations(setup), test]
        backend = self._backend if lane.devices else "cpu"
        return replace(
            work,
            jobs=(replace(job, steps=tuple(steps), backend=backend),),
            pools=(*([self._pool] if self._pool else []), *work.pools),
            setup=(container.image_job(),) if container else (),
            rules=combined_rules([replace(lane, secrets=self._secrets)]),
            warnings=tuple(self._pools.warnings),
        )

    def _test_step(self, python: str, est_time: float) -> Step:
        lane, pool, more = self._lane, self._pool, self._run.pytest_args
        script = self._container.start_script if self._container else START_SCRIPT
        own = set(self._plan.planned[self._plan.part])
        others = {file for files in self._plan.planned.values() for file in files} - own
        if self._plan.items[0].path == ".":  # No file is known, so none can be named.
            others.clear()
        typed = [*commands.typed_start(lane, python), *commands.typed_arguments(lane, more, others)]
        step = Step(
            name="test",
            argv=(
                *commands.probed_start(lane, python, script),
                *commands.pytest_arguments(lane, more),
            ),
            cwd=self._cwd,
            env=(lane.env if pool else lane.env | self._hidden) | self._probe_settings(),
            timeout=lane.timeout,
            pool=pool.name if pool else "cpu",
            width=(self._width or len(pool.devices)) if pool else 1,
            est_time=est_time,
            evidence=Evidence.PROBE,
            private_tmp=lane.private_tmp and "TMPDIR" not in lane.env,
            shown=_as_typed(lane, shlex.join(typed)),
            fail_on_unrun=lane.fail_on_unrun,
        )
        if self._run.shell_name:
            return replace(step, name="shell", evidence=Evidence.NONE, timeout=A_YEAR, env=lane.env)
        return step

    def _probe_settings(self) -> dict[str, str]:
        plan, more = self._plan, self._run.pytest_args
        # An empty part does not run, so no file may be given to it.
        parts = {part: files for part, files in plan.planned.items() if files}
        share = share_setting(list(parts.values()), list(parts).index(plan.part), self._cwd)
        return with_settings(
            lane=True,
            exit_wait=self._lane.exit_wait,
            part=share if len(parts) > 1 else (),
            tests=self._lane.tests if more else (),
            given=[word for word in more if not word.startswith("-") and "\t" not in word],
        )

    def _preparations(self, setup: Sequence[str]) -> list[Step]:
        """On the host, each set-up command is a step of its own, which holds and sees no device."""
        lane = self._lane

        def step(command: str, cwd: str, shown: str) -> Step:
            return Step(
                name="setup",
                argv=("sh", "-c", command),
                cwd=cwd,
                env=lane.env | self._hidden,
                timeout=lane.setup_timeout,
                pool="cpu",
                prepares=True,
                shown=shown,
            )

        return [
            *(step(command, str(self._root), command) for command in lane.host_setup),
            *(step(command, self._cwd, _as_typed(lane, command)) for command in setup),
        ]


class _JunitIds(Hooks):
    """A lane's cases have the ids that pytest gives them in JUnit, which programs rely on."""

    def complete(self, result: Result) -> Result:
        cases = (replace(case, id=_junit_id(case.id)) for case in result.cases)
        return replace(result, cases=tuple(cases))


def _junit_id(nodeid: str) -> str:
    address, bracket, parameters = nodeid.partition("[")
    file, *names = address.split("::")
    *group, name = [file.replace("/", ".").removesuffix(".py"), *names]
    return "::".join(filter(None, [".".join(group), name])) + bracket + parameters


def _as_typed(lane: Lane, command: str) -> str:
    """From the root."""
    exports = [f"export {shlex.join(f'{k}={v}' for k, v in lane.env.items())}"] if lane.env else []
    return f"({' && '.join([f'cd {shlex.quote(lane.cwd)}', *exports, command])})"
