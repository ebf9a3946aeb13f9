"""The history's tables for packing: each file's newest figures, and the runs that shared."""

import sqlite3
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from ci_toolkit.history.records import Key, key_of
from ci_toolkit.history.tables import rows
from ci_toolkit.model.memory import MemoryProfile
from ci_toolkit.model.result import Result, Run

_TRIM = """
DELETE FROM shared_runs_1 WHERE (job, suite, backend) = (?1, ?2, ?3) AND run_id NOT IN (
    SELECT run_id FROM runs WHERE (job, suite, backend) = (?1, ?2, ?3))
"""

#: A file has one figure for each model of device.
Figures = dict[Key, list[MemoryProfile]]


def note(database: sqlite3.Connection, run: Run, results: Iterable[Result]) -> None:
    for result in results:
        key = key_of(result)
        if figure := result.memory:
            row = (*key, figure.model, msgspec.json.encode(figure).decode())
            database.execute("INSERT OR REPLACE INTO memory_1 VALUES (?,?,?,?,?)", row)
        if result.shared:
            run_id = result.run_id or run.run_id
            database.execute("INSERT OR IGNORE INTO shared_runs_1 VALUES (?,?,?,?)", (*key, run_id))
            database.execute(_TRIM, key)


def figures(database: sqlite3.Connection) -> Figures:
    found: Figures = {}
    for *key, _, text in rows(database, "memory_1"):
        with suppress(msgspec.DecodeError, TypeError):  # Its file is measured again.
            figure = msgspec.json.decode(text, type=MemoryProfile)
            found.setdefault(Key(*key), []).append(figure)
    return found


def shared_runs(database: sqlite3.Connection) -> set[tuple[Key, str]]:
    return {(Key(*key), run_id) for *key, run_id in rows(database, "shared_runs_1")}
