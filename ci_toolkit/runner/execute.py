"""One whole run: set-up, jobs, and the Run that they add up to."""

import os
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from datetime import UTC, datetime
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ci_toolkit.devices.vendors import models_of
from ci_toolkit.inside.masking.mask import Mask
from ci_toolkit.model.errors import HostError, InputError, ToolkitError
from ci_toolkit.model.events import Emit, Event, Notice, RunEnded, RunStarted
from ci_toolkit.model.job import Job, Work
from ci_toolkit.model.result import (
    Cause,
    Reason,
    Result,
    Run,
    Status,
    Ties,
    device_label,
    timestamp,
)
from ci_toolkit.repo.writing import writing
from ci_toolkit.rules.verdict import PENDING
from ci_toolkit.rules.whole_run import judged
from ci_toolkit.runner.device_use import device_use, lower_bound
from ci_toolkit.runner.engine import Engine, reason_of
from ci_toolkit.runner.host.parents import ColdParent
from ci_toolkit.runner.progress import JobProgress
from ci_toolkit.runner.time_split import with_time_split
from ci_toolkit.stop import on_stop_signal


class Execution(Struct, frozen=True):
    run: Run
    exit_status: int
    #: The error that ended the run, if one did.
    fault: ToolkitError | None = None


def new_run_id() -> str:
    """A unique id. Ids sort by time."""
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}Z-{os.urandom(3).hex()}"


def execute(
    work: Work,
    out: Path,
    emit: Emit = lambda event: None,
    env: Mapping[str, str] | None = None,
    run_id: str | None = None,
    on_signal: Callable[[], None] = lambda: None,
    host: str | None = None,
    parent: ColdParent | None = None,
) -> Execution:
    """Run `work` with its logs under `out`. A stop signal ends it early, with results.

    `host` is the name that the results give this host, if that is not its own. `parent` is a
    parent of keepers that has been started ahead, with the same `env`.
    """
    _check_dependencies(work.jobs)
    run = unstarted(work, run_id or new_run_id(), host)
    warnings = list(work.warnings)
    with writing(out / "logs"):
        (out / "logs").mkdir(parents=True, exist_ok=True)

    def relay(event: Event) -> None:
        if isinstance(event, Notice) and event.warning:
            warnings.append(event.text)
        try:
            if work.observer:
                work.observer.on_event(event)
            emit(event)
        except HostError as fault:
            engine.fail(fault)

    def interrupt(number: int) -> None:
        if engine.signal is None:
            engine.interrupt(number)
            on_signal()

    engine = Engine(work, out.absolute(), dict(os.environ if env is None else env), relay, parent)
    with on_stop_signal(interrupt):
        with closing(engine):
            relay(RunStarted(run, _is_serial(work)))
            _set_up(engine, work.setup)
            setting_up = engine.now() if work.setup else 0.0
            if work.coordinator and not engine.halted:
                ended = engine.coordinate(work.coordinator, work.jobs)
            else:
                ended = engine.run(work.jobs)
            results = tuple(sorted(ended, key=lambda result: result.id))
        run = replace(run, accelerators=engine.proof.uses, ties=_joined_ties(engine.ties))
        if work.observer:
            for notice in work.observer.finish(replace(run, results=results), bool(engine.signal)):
                relay(notice)
        if text := _secrets_in_ids(results, engine.mask):
            relay(Notice(text, warning=True))
        cached = work.caches.close(bool(engine.signal), warnings.append) if work.caches else None
        wall = round(engine.now(), 3)
        cut_short = engine.signal or any(result.status is Status.CANCELLED for result in results)
        why = engine.halted if cut_short else None
        if work.why_empty and not engine.halted:
            why = Reason(Cause.DESELECTED, work.why_empty)
        if engine.fault and not engine.signal:
            why = reason_of(engine.fault)
        steps = (step for result in results for step in result.steps)
        uses = device_use([*engine.device_steps, *steps], work.pools, wall)
        session = engine.coordinator.session if engine.coordinator else None
        run = replace(
            run,
            finished=True,
            narrowed=work.narrowed or bool(session and session.narrowed),
            passed=not engine.halted and all(result.status.green for result in results),
            duration_s=wall,
            reason=why.text if why else "",
            cause=why.cause if why else None,
            warnings=tuple(warnings),
            lower_bound_s=round(setting_up + lower_bound(results, work.pools), 3),
            device_use=tuple(map(engine.packer.with_readings, uses)),
            results=results,
            pytest=session,
            compile_cache=cached,
            spared_s=work.observer.spared_seconds(results) if work.observer else 0.0,
            models={
                device_label(pool.name, [id]): model
                for pool in work.pools
                for id, model in models_of(pool).items()
                if model
            },
            set_aside=tuple(engine.bad_devices),
        )
        run = judged(with_time_split(run, engine.device_steps, setting_up), work.if_all_skipped)
        if work.conclude:
            run = work.conclude(run, out.absolute(), lambda line: emit(Notice(line)))
        emit(RunEnded(run))
    if engine.signal:
        return Execution(run, 128 + engine.signal)
    fault = engine.fault
    return Execution(run, fault.exit_status if fault else exit_status(run), fault)


def exit_status(run: Run) -> int:
    if run.passed:
        return 0
    faults = {result.status for result in run.results if result.status.at_fault}
    is_hosts = faults == {Status.ERROR} or (not faults and run.cause is Cause.ENVIRONMENT)
    is_hosts |= run.cause is Cause.NO_DEVICE
    return HostError.exit_status if is_hosts else ToolkitError.exit_status


def unstarted(work: Work, run_id: str, host: str | None = None) -> Run:
    jobs = sorted(work.jobs, key=lambda job: job.id)
    return Run(
        name=work.name,
        kind=work.kind,
        title=work.title,
        part=work.part,
        plan=work.plan,
        run_id=run_id,
        host=host or socket.gethostname(),
        commit=work.commit,
        planned=work.planned or {work.part: tuple(job.id for job in jobs)},
        started=timestamp(datetime.now(UTC)),
        warnings=work.warnings,
        narrowed=work.narrowed,
        results=tuple(JobProgress(job, 0).result(PENDING) for job in jobs),
    )


def _joined_ties(ties: Sequence[Ties]) -> Ties | None:
    present = {name for one in ties for name in one.present}
    lacking = {name for one in ties for name in one.lacking} - present
    return Ties(tuple(sorted(present)), tuple(sorted(lacking))) if ties else None


def _secrets_in_ids(results: Sequence[Result], mask: Mask) -> str:
    """A warning, if a test's id has a value that is masked everywhere else."""
    ids = "\n".join(case.test for result in results for case in result.cases)
    if not any(secret in ids for secret in mask.inferred):
        return ""
    test = next((line for line in ids.splitlines() if mask.text(line) != line), "a test")
    return (
        f"the id of {mask.text(test)} has what may be a secret, and the results keep ids as they "
        "are. Give the parameter an id, or name its variable under `secrets`."
    )


def _check_dependencies(jobs: Sequence[Job]) -> None:
    """A job that waits for an unknown one, or in a circle, would wait for ever."""
    awaited = {job.id: job.after for job in jobs if job.after}
    if unknown := {id for ids in awaited.values() for id in ids} - {job.id for job in jobs}:
        raise InputError(
            f"a job waits for {min(unknown)!r}, which does not exist. Correct `after`."
        )
    try:
        TopologicalSorter(awaited).prepare()
    except CycleError as error:
        cycle = " waits for ".join(reversed(error.args[1]))
        raise InputError(f"{cycle}. Remove one of these from `after`.") from error


def _set_up(engine: Engine, commands: tuple[Job, ...]) -> None:
    for job in commands:
        if engine.halted:
            return
        (result,) = engine.run([job])
        if result.status.at_fault:
            engine.fail(HostError(f"{job.id} failed ({result.reason}). Its log is {result.log}."))


def _is_serial(work: Work) -> bool:
    runnable = [job for job in work.jobs if job.skip is None]
    steps = [step for job in runnable for step in job.steps]
    sizes = {pool.name: len(pool.devices) for pool in work.pools}
    crowded = all(step.seats == 1 and 2 * step.width > sizes[step.pool] for step in steps)
    packings = (step.packing for step in steps if step.packing)
    crowded &= not any(packing.figures or packing.declared_mb for packing in packings)
    return work.limit == 1 or len(runnable) < 2 or (crowded and len({s.pool for s in steps}) < 2)
