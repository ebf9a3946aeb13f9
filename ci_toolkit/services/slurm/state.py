"""All that a driver knows, kept in slurm.json so that another can take over."""

import math
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ci_toolkit.model.config import Slurm
from ci_toolkit.model.errors import InputError, UnknownFormat
from ci_toolkit.model.job import IfAllSkipped, Work
from ci_toolkit.model.result import Result, Run
from ci_toolkit.parsers.released import upgraded_result
from ci_toolkit.partition.plan import MAX_PARTS, shrinking_chunks
from ci_toolkit.plan import Chunk
from ci_toolkit.repo.reading import read_text
from ci_toolkit.repo.writing import write_whole
from ci_toolkit.runner.execute import unstarted
from ci_toolkit.services.slurm import TASK_VARIABLE, node_name
from ci_toolkit.services.slurm.client import JobId

FORMAT = 1
FILE = "slurm.json"
#: By default, there are this many chunks for each task that can run at once.
WAVES = 4
#: Slurm's default MaxArraySize is 1001.
LONGEST_ARRAY = 1000
_SPARE_SECONDS = 600
_LONGEST_LANE = 24 * 3600


class Todo(msgspec.Struct, frozen=True):
    """What one task is to run."""

    part: str
    ids: tuple[str, ...]
    format: int = FORMAT


class Submission(msgspec.Struct):
    #: Its folder is tasks/<round>-<index>.
    round: int
    index: int
    job_id: str
    #: How Slurm last saw it, once it has left the queue.
    end: str | None = None
    cluster: str = ""

    @property
    def job(self) -> JobId:
        return JobId(self.job_id, self.cluster)

    @property
    def folder(self) -> str:
        return f"tasks/{self.round}-{self.index}"


class State(msgspec.Struct, kw_only=True, dict=True):
    format: int = FORMAT
    #: With one part for each chunk, longest first, and every job pending.
    run: Run
    settings: Slurm
    cwd: str
    command: tuple[str, ...]
    tries: dict[str, list[Submission]] = {}
    rounds: int = 0
    if_all_skipped: IfAllSkipped = "warn"
    summary_block: bool = False

    @property
    def job_name(self) -> str:
        return f"ci-toolkit-{self.run.run_id}"

    @cached_property
    def pending(self) -> dict[str, Result]:
        return {result.id: result for result in self.run.results}

    def save(self, folder: Path) -> None:
        write_whole(folder / FILE, msgspec.json.encode(self))

    def sbatch_options(self, count: int) -> list[str]:
        s = self.settings
        given = {"partition": s.partition, "account": s.account, "gres": s.gres, "time": s.time}
        return [
            "--output=/dev/null",
            *(f"--{name}={value}" for name, value in given.items() if value),
            *s.args,
            # These come last and so win, since the tasks are followed by their name and index.
            f"--job-name={self.job_name}",
            f"--array=0-{count - 1}" + (f"%{s.array_limit}" if s.array_limit else ""),
            # We resubmit by ourselves, without the files that have finished.
            "--no-requeue",
        ]

    def script(self, folder: Path) -> str:
        task = shlex.quote(f"{folder}/tasks/{self.rounds}-") + '"$SLURM_ARRAY_TASK_ID"'
        return (
            f"#!/bin/sh\nexport {TASK_VARIABLE}={task}\n"
            f'exec >"${TASK_VARIABLE}/slurm.log" 2>&1\n'
            f"cd {shlex.quote(self.cwd)} && exec {shlex.join(self.command)}\n"
        )


def new_state(
    work: Work, settings: Slurm, tasks_at_once: int, arguments: Sequence[str], run_id: str
) -> State:
    estimates = {job.id: job.est_time for job in work.jobs if job.skip is None}
    links = {job.id: job.after for job in work.jobs}
    tasks_at_once = min(tasks_at_once, settings.chunks or tasks_at_once, MAX_PARTS)
    waves = settings.chunks // tasks_at_once if settings.chunks else WAVES
    if work.coordinator:  # For a spread lane, the planned jobs are the chunks themselves.
        listed: list[tuple[str, ...]] = [(id,) for id in estimates]
    else:
        listed = shrinking_chunks(estimates, links, tasks_at_once, waves)
    longest = max(sum(estimates[id] for id in ids) for ids in listed)
    if work.kind == "lane":  # With no durations, its estimate says nothing.
        longest = max(longest, min(work.jobs[0].steps[-1].timeout, _LONGEST_LANE) / 2)
    listed[-1] += tuple(job.id for job in work.jobs if job.skip is not None)
    chunks = {f"{number + 1}/{len(listed)}": ids for number, ids in enumerate(listed)}
    setup = sum(step.timeout for job in work.setup for step in job.steps)
    minutes = math.ceil((2 * longest + setup + _SPARE_SECONDS) / 60)
    # The tasks' merged result no longer says that it is a part.
    narrowed = work.narrowed or work.part != "1/1"
    submitted = replace(work, planned=chunks, warnings=(), narrowed=narrowed)
    return State(
        run=unstarted(submitted, run_id, node_name()),
        settings=replace(settings, time=settings.time or str(minutes)),
        cwd=str(Path.cwd()),
        command=(sys.executable, "-P", "-m", "ci_toolkit", *arguments),
        tries={part: [] for part in chunks},
        if_all_skipped=work.if_all_skipped,
        summary_block=work.summary_block,
    )


def load_state(folder: Path) -> State:
    try:
        state = msgspec.json.decode(read_text(folder / FILE), type=State)
    except msgspec.DecodeError as error:
        raise InputError(
            f"{folder / FILE} cannot be resumed: {error}. Start the run again."
        ) from error
    if state.format != FORMAT:
        raise UnknownFormat(folder / FILE, state.format)
    return state


def chunk_of(task: Path) -> Chunk:
    todo = msgspec.json.decode(read_text(task / "todo.json"), type=Todo)
    return Chunk(todo.part, todo.ids)


def ended_jobs(task: Path) -> list[Result]:
    """The results in a task's events.jsonl. A kill can damage only its last line."""
    results = []
    with suppress(OSError, msgspec.DecodeError), (task / "events.jsonl").open("rb") as journal:
        for line in journal:
            results.append(upgraded_result(msgspec.json.decode(line, type=Result)))
    return results
