"""The timing history: one SQLite file. Trouble with it is a warning, never the end of a run."""

import os
import sqlite3
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from ci_toolkit.history import device_time, figures, outcomes, single_tests, tables
from ci_toolkit.history.doubts import Doubt, Doubts
from ci_toolkit.history.figures import Figures
from ci_toolkit.history.records import Key, Record, key_of, record_of
from ci_toolkit.model.result import Result, Run, Status
from ci_toolkit.model.test_ids import file_of

T = TypeVar("T")

KEPT_PER_JOB = 50
_ADD = "INSERT OR REPLACE INTO runs VALUES (?,?,?,?,?,?,?,?,?)"
#: A job ran, was skipped, or was not reached. Records of one class never push out another's.
_CLASS = "CASE WHEN {0} = 'skipped' THEN 1 WHEN {0} IN ('cancelled', 'pending') THEN 2 ELSE 0 END"
_ALIKE = (
    "job = :job AND suite = :suite AND backend = :backend "
    f"AND {_CLASS.format('status')} = {_CLASS.format(':status')}"
)
_TRIM = f"""
DELETE FROM runs WHERE {_ALIKE} AND run_id <= (
    SELECT run_id FROM runs WHERE {_ALIKE} ORDER BY run_id DESC LIMIT 1 OFFSET {KEPT_PER_JOB})
"""
_READ = f"""
SELECT job, suite, backend, {_CLASS.format("status")},
    run_id, started, status, duration_s, device_s, steps
FROM runs WHERE suite = ? ORDER BY backend DESC, job DESC, run_id DESC
"""


class History:
    def __init__(self, path: Path, warn: Callable[[str], None] = lambda text: None) -> None:
        self._path = path
        self._warn = warn
        self._database: sqlite3.Connection | None = None
        self.doubts = Doubts(path)

    def records(
        self, suites: Iterable[str] | None = None, newest: int = KEPT_PER_JOB
    ) -> dict[Key, list[Record]]:
        """Each job's records, newest first. Skips and jobs not reached are counted separately."""

        def read(database: sqlite3.Connection) -> dict[Key, list[Record]]:
            found: dict[Key, list[Record]] = {}
            taken: Counter[tuple[object, ...]] = Counter()
            names = suites or [
                name for (name,) in database.execute("SELECT DISTINCT suite FROM runs")
            ]
            for row in (row for name in set(names) for row in database.execute(_READ, [name])):
                taken[row[:4]] += 1
                if taken[row[:4]] <= newest:
                    found.setdefault(Key(*map(str, row[:3])), []).append(self._record(row))
            return found

        return self._read(read) or {}

    def unsettled_tests(self, suite: str) -> single_tests.Unsettled | None:
        """The tests of a lane that have failed or not run. None if that cannot be read."""
        return self._read(lambda database: single_tests.unsettled(database, suite))

    def test_outcomes(self, since: str = "") -> dict[single_tests.TestKey, list[str]]:
        """Of the tests that were flaky or in quarantine, newest first."""
        return self._read(lambda database: single_tests.outcomes(database, since)) or {}

    def runs_by_test(
        self, suites: Iterable[str] | None = None, since: str = ""
    ) -> list[outcomes.RunOfTests]:
        return self._read(lambda database: outcomes.read(database, suites, since)) or []

    def test_peaks(self) -> dict[single_tests.TestKey, float]:
        return self._read(single_tests.peaks) or {}

    def figures(self) -> Figures:
        return self._read(figures.figures) or {}

    def shared_runs(self) -> set[tuple[Key, str]]:
        """Each job with the id of a run in which it was packed beside others."""
        return self._read(figures.shared_runs) or set()

    def device_time(self) -> list[device_time.Held]:
        return self._read(device_time.held) or []

    def doubts_about(self, suites: Collection[str]) -> list[Doubt]:
        """Why what it says of these suites may lack a failure."""
        is_usable = os.access(self._path, os.W_OK) and self._read(lambda database: True)
        return [
            *self.doubts.about(suites),
            *([Doubt()] if self._path.exists() and not is_usable else []),
        ]

    def add(self, run: Run, exists: Callable[[str], bool] = lambda path: True) -> bool:
        """Record all of a run's results, in place of what `note` has recorded for them.

        `exists` says whether the checkout still has a path. It returns False after any trouble.
        """

        def write(database: sqlite3.Connection) -> bool:
            database.execute("PRAGMA synchronous = NORMAL")
            for result in _write(database, run, run.results):
                status = record_of(run, result).status.value
                database.execute(_TRIM, key_of(result)._asdict() | {"status": status})
            device_time.note(database, run)
            outcomes.note(database, run)
            if run.pytest and run.passed and not run.narrowed:
                single_tests.forget_deleted(database, run.name, exists)
            return True

        with closing(self):
            return bool(self._use(write, writes=True, again=True))

    def note(self, run: Run, results: Sequence[Result]) -> bool:
        """Record results while their run goes on, quickly. False if that could not be done."""
        return self._use(lambda db: _write(db, run, results), writes=True, again=True) is not None

    def sources(self) -> set[str]:
        """The files or artifacts that have been read into it, where it is made from such."""
        return {name for (name,) in self._read(lambda db: tables.rows(db, "sources_1")) or ()}

    def note_source(self, name: str) -> None:
        insert = "INSERT OR IGNORE INTO sources_1 VALUES (?)"
        with closing(self):
            self._use(lambda database: database.execute(insert, [name]), writes=True)

    def close(self) -> None:
        if self._database:
            self._database.close()
            self._database = None

    def _record(self, row: tuple[Any, ...]) -> Record:
        try:
            return msgspec.convert([*row[4:9], msgspec.json.decode(row[9])], Record)
        except (msgspec.DecodeError, TypeError) as error:
            self._warn(f"{self._path}: a damaged record of {row[0]} is not used ({error}).")
            # Nothing is known about that run, so it must not count as a pass.
            return Record(str(row[4]), "", Status.PENDING, 0, 0, [])

    def _read(self, action: Callable[[sqlite3.Connection], T]) -> T | None:
        with closing(self):
            return self._use(action, writes=False) if self._path.exists() else None

    def _use(
        self, action: Callable[[sqlite3.Connection], T], writes: bool, again: bool = False
    ) -> T | None:
        try:
            self._database = self._database or self._open(writes)
            if self._database:
                with self._database:  # One transaction.
                    return action(self._database)
        # sqlite3 fails to decode its own message, where that quotes a damaged schema.
        except (OSError, sqlite3.DatabaseError, UnicodeDecodeError) as error:
            if _is_passing(error):
                self._warn(f"the timing history {self._path} cannot be used now: {error}.")
                return None
            self.close()
            self.doubts.note_loss()
            aside = self._path.with_name(f"{self._path.name}.damaged")
            with suppress(OSError):
                self._path.replace(aside)
            self._warn(f"the timing history is damaged ({error}); it was set aside as {aside}.")
            if again:
                return self._use(action, writes)
        return None

    def _open(self, writes: bool) -> sqlite3.Connection | None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            database = stack.enter_context(closing(sqlite3.connect(self._path, timeout=1.5)))
            # A killed run loses nothing by this, and the end of a run does wait for the disk.
            database.execute("PRAGMA synchronous = OFF")
            # One file for all of a run's writes, in place of a new one for each job.
            database.execute("PRAGMA journal_mode = TRUNCATE")
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > tables.FORMAT:
                self._warn(f"{self._path} is from a newer ci-toolkit, so it is not used.")
                return None
            tables.make_missing(database, writes)
            stack.pop_all()
        return database


def _is_passing(error: Exception) -> bool:
    """A lock or a full disk passes. An error in our own statements comes from a damaged schema."""
    code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF
    is_outside = isinstance(error, sqlite3.OperationalError) and code != sqlite3.SQLITE_ERROR
    return is_outside or isinstance(error, OSError)


def _write(database: sqlite3.Connection, run: Run, results: Sequence[Result]) -> list[Result]:
    """Returns the results that got a row."""
    recorded = _recorded(run, results)
    database.executemany(_ADD, (_row(run, result) for result in recorded))
    single_tests.note(database, run, results)
    figures.note(database, run, results)
    return recorded


def _recorded(run: Run, results: Sequence[Result]) -> list[Result]:
    """A pass of some tests says nothing about their file. An ordinary lane's files get records."""
    kept = [result for result in results if result.status.at_fault or not result.narrowed]
    lanes = (r for r in kept if run.kind == "lane" and not r.by_test)
    return [*kept, *(file for lane in lanes for file in _files_of(lane))]


def _files_of(lane: Result) -> list[Result]:
    """All files of a lane that has passed, or else the red ones of one that is complete."""
    red = {file_of(case.test) for case in lane.cases if case.red} if lane.complete else ()
    return [
        replace(lane, id=file, duration_s=seconds, steps=())
        for file, seconds in lane.seconds_by_file().items()
        if file and (lane.status.succeeded or file in red)
    ]


def _row(run: Run, result: Result) -> tuple[object, ...]:
    record = record_of(run, result)
    times = (record.duration_s, record.device_s, msgspec.json.encode(record.steps).decode())
    return (*key_of(result), record.run_id, record.started, record.status.value, *times)
