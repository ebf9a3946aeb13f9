"""What a chunk's tries add up to: which jobs are settled, and the chunk as one part of the run."""

from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from ci_toolkit.merge.gather import with_data_in, with_logs
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.result import Cause, Reason, Result, Run, Status
from ci_toolkit.parsers.results import load_run
from ci_toolkit.repo.reading import tail
from ci_toolkit.services.slurm.state import State, Submission, ended_jobs

#: Slurm's states for a task that it, or somebody through it, ended.
_TAKEN_AWAY = ("CANCELLED", "NODE_FAIL", "PREEMPTED", "TIMEOUT", "BOOT_FAIL")
#: Slurm signals every process of a task at once, so these may be its doing.
_SIGNALLED = (-15, -9, 143, 137, None)


def _report(folder: Path, submission: Submission) -> Run | None:
    with suppress(InputError):
        return load_run(folder / submission.folder, Run)
    return None


def was_lost(folder: Path, submission: Submission) -> bool:
    """Whether the task ended other than by giving its own verdict."""
    return _is_lost(submission, _report(folder, submission))


def _is_lost(submission: Submission, run: Run | None) -> bool:
    return not run or not run.finished or run.cause is Cause.SIGNAL or submission.end in _TAKEN_AWAY


def settled(folder: Path, tries: list[Submission]) -> dict[str, dict[str, Result]]:
    """The planned jobs that need not run again, each with its result or with those of its files."""
    results: dict[str, dict[str, Result]] = {}
    for submission in tries:
        run = _report(folder, submission)
        lost = _is_lost(submission, run)
        for result in ended_jobs(folder / submission.folder):
            doubtful = result.status is Status.CANCELLED or result.exit_code in _SIGNALLED
            if result.parent and lost:
                continue  # Only a task that ends by itself knows that it has found all its files.
            if result.status.green or result.status is Status.TIMEOUT or not (lost and doubtful):
                moved = with_logs(result, f"{submission.folder}/{{}}".format)
                own = results.setdefault(result.planned_id, {})
                own[result.id] = replace(moved, host=run.host if run else None)
    return results


def as_part(state: State, folder: Path, part: str, stopped: Reason | None) -> Run:
    """`stopped` is why the driver gave up, if it did."""
    tries = state.tries[part]
    done = settled(folder, tries)
    last = _report(folder, tries[-1]) if tries else None
    log = f"{tries[-1].folder}/slurm.log" if tries else None
    if stopped:
        status, cause, reason = Status.CANCELLED, stopped.cause, f"not run: {stopped.text}"
    else:
        why = tail(folder / log, 1) if log and not last else ""
        reason = f"its task was lost {len(tries)} time(s), last as {tries[-1].end}. {why}".strip()
        status, cause = Status.ERROR, Cause.TASK_LOST
    for id in state.run.planned[part]:
        if id not in done:
            done[id] = {
                id: replace(state.pending[id], status=status, cause=cause, reason=reason, log=log)
            }
    results = tuple(result for id in state.run.planned[part] for result in done[id].values())
    return replace(
        with_data_in(last, tries[-1].folder) if last else state.run,
        name=state.run.name,
        part=part,
        plan=state.run.plan,
        planned=state.run.planned,
        finished=True,
        passed=all(result.status.green for result in results),
        reason=stopped.text if stopped else (last or state.run).reason,
        cause=stopped.cause if stopped else (last or state.run).cause,
        results=results,
    )
