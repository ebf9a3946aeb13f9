"""The timing history: one SQLite file. Trouble with it is a warning, never the end of a run."""

import sqlite3
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from ci_toolkit.history.records import Key, Record, key_of, record_of
from ci_toolkit.model.result import Run, Status

T = TypeVar("T")

FORMAT = 1
KEPT_PER_JOB = 50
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

    def add(self, run: Run) -> None:
        def write(database: sqlite3.Connection) -> None:
            with database:
                rows = (_row(key_of(result), record_of(run, result)) for result in run.results)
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


def _row(key: Key, record: Record) -> tuple[object, ...]:
    times = (record.duration_s, record.device_s, msgspec.json.encode(record.steps).decode())
    return (*key, record.run_id, record.started, record.status.value, *times)
