"""The timing history: one SQLite file. Trouble with it is a warning, never the end of a run."""

import sqlite3
import statistics
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from ci_toolkit.model.job import Job
from ci_toolkit.model.result import Result, Run, Status

T = TypeVar("T")

FORMAT = 1
KEPT_PER_JOB = 50
_RECENT = 5
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS runs (
    job TEXT NOT NULL, suite TEXT NOT NULL, backend TEXT NOT NULL, run_id TEXT NOT NULL,
    started TEXT NOT NULL, status TEXT NOT NULL, duration_s REAL NOT NULL,
    device_s REAL NOT NULL, steps TEXT NOT NULL,
    PRIMARY KEY (suite, backend, job, run_id)
) WITHOUT ROWID;
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_SAME_JOB = "job = :job AND suite = :suite AND backend = :backend"
_TRIM = f"""
DELETE FROM runs WHERE {_SAME_JOB} AND run_id <= (
    SELECT run_id FROM runs WHERE {_SAME_JOB} ORDER BY run_id DESC LIMIT 1 OFFSET {KEPT_PER_JOB})
"""


class Key(NamedTuple):
    job: str
    suite: str
    backend: str


class Record(NamedTuple):
    run_id: str
    started: str
    status: Status
    duration_s: float
    #: Seconds times devices held, over all attempts.
    device_s: float
    #: The seconds of each step of the last attempt.
    steps: list[float]


def key_of(job: Job | Result) -> Key:
    return Key(job.id.removesuffix(f"@{job.suite}"), job.suite, job.backend)


class History:
    def __init__(self, path: Path, warn: Callable[[str], None] = lambda text: None) -> None:
        self._path = path
        self._warn = warn

    def records(
        self, suites: Iterable[str] | None = None, newest: int = KEPT_PER_JOB
    ) -> dict[Key, list[Record]]:
        """Each job's records, newest first."""

        def read(database: sqlite3.Connection) -> dict[Key, list[Record]]:
            found: dict[Key, list[Record]] = {}
            names = suites or [
                name for (name,) in database.execute("SELECT DISTINCT suite FROM runs")
            ]
            query = (
                "SELECT * FROM runs WHERE suite = ? ORDER BY backend DESC, job DESC, run_id DESC"
            )
            for row in (row for name in set(names) for row in database.execute(query, [name])):
                records = found.setdefault(Key(*row[:3]), [])
                if len(records) < newest:
                    steps = msgspec.json.decode(row[8], type=list[float])
                    records.append(Record(row[3], row[4], Status(row[5]), row[6], row[7], steps))
            return found

        return (self._use(read) if self._path.exists() else None) or {}

    def with_measured_times(self, jobs: Sequence[Job]) -> list[Job]:
        """The jobs, with each step's estimate replaced by the median of its recent passes."""
        records = self.records({job.suite for job in jobs}, newest=2 * _RECENT)
        return [_measured(job, records.get(key_of(job), [])) for job in jobs]

    def add(self, run: Run) -> None:
        def write(database: sqlite3.Connection) -> None:
            with database:
                rows = (_row(run, result) for result in run.results)
                database.executemany("INSERT OR REPLACE INTO runs VALUES (?,?,?,?,?,?,?,?,?)", rows)
                database.executemany(_TRIM, (key_of(result)._asdict() for result in run.results))

        self._use(write, again=True)

    def _use(self, action: Callable[[sqlite3.Connection], T], again: bool = False) -> T | None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self._path, timeout=1.5)) as database:
                database.execute("PRAGMA synchronous = NORMAL")
                (version,) = database.execute("PRAGMA user_version").fetchone()
                if version > FORMAT:
                    self._warn(f"{self._path} is from a newer ci-toolkit, so it is not used.")
                    return None
                if version < FORMAT:
                    database.executescript(_SCHEMA)
                return action(database)
        except (OSError, sqlite3.OperationalError) as error:
            self._warn(f"the timing history {self._path} cannot be used now: {error}.")
        except (sqlite3.DatabaseError, ValueError, TypeError) as error:
            aside = self._path.with_name(f"{self._path.name}.damaged")
            with suppress(OSError):
                self._path.replace(aside)
            self._warn(f"the timing history is damaged ({error}); it was set aside as {aside}.")
            if again:
                return self._use(action)
        return None


def _row(run: Run, result: Result) -> tuple[object, ...]:
    last = [step.duration_s for step in result.steps if step.attempt == result.attempts]
    device_s = sum(
        step.duration_s * len(step.slots) / step.seats
        for step in result.steps
        if step.pool == result.backend != "cpu"
    )
    steps = msgspec.json.encode(last).decode()
    return (
        *key_of(result),
        result.run_id or run.run_id,
        run.started,
        result.status.value,
        result.duration_s,
        device_s,
        steps,
    )


def _measured(job: Job, records: list[Record]) -> Job:
    passes = [r.steps for r in records if r.status.succeeded and len(r.steps) == len(job.steps)]
    if not passes:
        return job
    medians = map(statistics.median, zip(*passes[:_RECENT], strict=True))
    steps = (replace(step, est_time=time) for step, time in zip(job.steps, medians, strict=True))
    return replace(job, steps=tuple(steps))
