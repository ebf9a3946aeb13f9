"""Builds the job that runs an ordinary lane, or one part of it."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from ci_toolkit.devices.host_limits import cpu_count
from ci_toolkit.devices.pools import DevicePools
from ci_toolkit.inside.probing.settings import ProbeSettings
from ci_toolkit.lanes import commands
from ci_toolkit.lanes.steps import LaneRun, LaneSteps, backend_of
from ci_toolkit.model.config import A_YEAR, Config
from ci_toolkit.model.job import Hooks, Job, Pool, Work
from ci_toolkit.model.result import Cause, Result
from ci_toolkit.plan import RunPlan
from ci_toolkit.repo.git import head_commit

#: Each takes a range of ports, of which a host has some hundreds.
_MOST_SHARES = 64


def draft_work(run: LaneRun, plan: RunPlan, config: Config) -> Work:
    """The work with no step yet. A part is one job in the plan, and `merge` counts those."""
    whole = len(plan.planned) == 1
    planned: dict[str, tuple[str, ...]] = {
        part: (run.name if whole else f"{run.name}[{part}]",) if files else ()
        for part, files in plan.planned.items()
    }
    est_time = plan.partition.est_times[plan.part]
    jobs = [
        Job(id=id, est_time=est_time, suite=run.name, backend="cpu", skip=run.skip)
        for id in planned[plan.part]
    ]
    return Work(
        name=run.name,
        kind="lane",
        root=str(config.root),
        commit=head_commit(config.root),
        jobs=tuple(jobs),
        pools=(Pool.of_slots("cpu", 1),),
        part=plan.part,
        plan="" if whole else plan.partition.fingerprint,
        planned=planned,
        if_all_skipped="fail" if run.lane.fail_on_unrun else "warn",
    )


def other_files(plan: RunPlan) -> set[str]:
    """The files of the other parts, as far as any are known."""
    if plan.items[0].path == ".":
        return set()
    return {file for files in plan.planned.values() for file in files} - set(
        plan.planned[plan.part]
    )


def lane_work(run: LaneRun, plan: RunPlan, config: Config, pools: DevicePools) -> Work:
    work, lane = draft_work(run, plan, config), run.lane
    if not work.jobs or run.skip:
        return work
    container, backend = config.container_of(lane), backend_of(lane, config, pools)
    width = lane.devices if isinstance(lane.devices, int) else None
    pool = pools.devices(backend, width, lane.allow_cpu, f"lane {run.name}")
    if container and container.backend and not lane.devices:
        pools.warnings.append(f"lane {run.name} has no `devices` key, so it leases no device.")
    steps = LaneSteps(run, config, pool, {} if container else pools.hidden(backend))
    settings = ProbeSettings(role="lane", part=steps.part_of(plan))
    test = steps.pytest((width or len(pool.devices)) if pool else 1, other_files(plan), settings)
    test = replace(test, est_time=work.jobs[0].est_time, shares=_shares(run, config))
    if run.shell_name:
        test = replace(test, name="shell", probed=False, timeout=A_YEAR, env=lane.env)
    job = replace(
        work.jobs[0],
        steps=(steps.placed(test, lane.host_setup),)
        if container
        else (*steps.preparations(), test),
        backend=backend,
        rerun=steps.rerun(),
        narrowed=run.narrowed,
        hooks=_LaneResult(steps.rerun),
    )
    return replace(
        work,
        jobs=(job,),
        pools=(*([pool] if pool else []), *work.pools),
        setup=(steps.container.image_job(),) if steps.container else (),
        rules=steps.rules,
        urls=steps.urls,
        quarantine=steps.quarantine,
        warnings=tuple(pools.warnings),
    )


def _shares(run: LaneRun, config: Config) -> int:
    asked = commands.xdist_workers(run.lane, config.root, run.pytest_args)
    return min(cpu_count() if asked == "auto" else asked or 1, _MOST_SHARES)


class _LaneResult(Hooks):
    def __init__(self, rerun: Callable[[Sequence[str]], str]) -> None:
        self._rerun = rerun

    def complete(self, result: Result) -> Result:
        cases = tuple(replace(case, id=commands.junit_id(case.id)) for case in result.cases)
        failed = [case.test for case in cases if case.red and result.cause is Cause.TESTS_FAILED]
        return replace(result, cases=cases, rerun=self._rerun(failed))
