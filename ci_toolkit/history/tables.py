"""The history's tables. A later table's name ends in its format, and older versions ignore it."""

import sqlite3
from typing import Any

FORMAT = 1
_JOB = "job TEXT NOT NULL, suite TEXT NOT NULL, backend TEXT NOT NULL"
_TABLES = {
    "runs": f"""({_JOB}, run_id TEXT NOT NULL, started TEXT NOT NULL, status TEXT NOT NULL,
        duration_s REAL NOT NULL, device_s REAL NOT NULL, steps TEXT NOT NULL,
        PRIMARY KEY (suite, backend, job, run_id)) WITHOUT ROWID""",
    "memory_1": f"""({_JOB}, model TEXT NOT NULL, figure TEXT NOT NULL,
        PRIMARY KEY (suite, backend, job, model)) WITHOUT ROWID""",
    "shared_runs_1": f"""({_JOB}, run_id TEXT NOT NULL,
        PRIMARY KEY (suite, backend, job, run_id)) WITHOUT ROWID""",
    "unsettled_tests_1": """(suite TEXT NOT NULL, job TEXT NOT NULL, tests TEXT NOT NULL,
        PRIMARY KEY (suite, job))""",
    "test_runs_1": """(suite TEXT NOT NULL, test TEXT NOT NULL, run_id TEXT NOT NULL,
        outcome TEXT NOT NULL, PRIMARY KEY (suite, test, run_id)) WITHOUT ROWID""",
    "test_memory_1": """(suite TEXT NOT NULL, test TEXT NOT NULL, peak_mb REAL NOT NULL,
        PRIMARY KEY (suite, test)) WITHOUT ROWID""",
    "runs_by_test_1": """(suite TEXT NOT NULL, run_id TEXT NOT NULL, backend TEXT NOT NULL,
        started TEXT NOT NULL, facts BLOB NOT NULL, PRIMARY KEY (suite, run_id, backend))""",
    "device_time_1": """(suite TEXT NOT NULL, run_id TEXT NOT NULL, started TEXT NOT NULL,
        device_s REAL NOT NULL, PRIMARY KEY (suite, run_id)) WITHOUT ROWID""",
    "sources_1": "(name TEXT PRIMARY KEY)",
}


def make_missing(database: sqlite3.Connection, writes: bool) -> None:
    """A reader gets temporary tables, so that it needs no right to change the file."""
    present = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
    create = "CREATE TABLE IF NOT EXISTS" if writes else "CREATE TEMP TABLE"
    made = "".join(
        f"{create} {name} {body};" for name, body in _TABLES.items() if name not in present
    )
    if made and writes:
        made = f"BEGIN IMMEDIATE; {made} PRAGMA user_version = {FORMAT}; COMMIT;"
    database.executescript(made)


def rows(database: sqlite3.Connection, table: str) -> list[tuple[Any, ...]]:
    return database.execute(f"SELECT * FROM {table}").fetchall()
