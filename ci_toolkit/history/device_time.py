"""The history's table of the time for which each run held devices, warm-up and all."""

import sqlite3
from typing import NamedTuple

from ci_toolkit.history.records import record_of
from ci_toolkit.history.tables import rows
from ci_toolkit.model.result import Run


class Held(NamedTuple):
    suite: str
    run_id: str
    started: str
    device_s: float


def note(database: sqlite3.Connection, run: Run) -> None:
    """Suites that ran together share each backend's time, in proportion to their files' times."""
    weights: dict[str, dict[str, float]] = {}
    for result in (result for result in run.results if result.backend != "cpu"):
        suites = weights.setdefault(result.backend, {})
        suites[result.suite] = suites.get(result.suite, 0) + record_of(run, result).device_s
    seconds = dict.fromkeys((result.suite for result in run.results), 0.0)
    for backend, suites in weights.items():
        # In a merged run, a pool's name begins with that of its part.
        uses = (use for use in run.device_use if use.pool.rpartition(" ")[2] == backend)
        in_files = sum(suites.values())
        besides = max(sum(use.busy_s for use in uses) - in_files, 0)
        for suite, own in suites.items():
            seconds[suite] += own + besides * (own / in_files if in_files else 1 / len(suites))
    database.executemany(
        "INSERT OR REPLACE INTO device_time_1 VALUES (?,?,?,?)",
        (Held(suite, run.run_id, run.started, time) for suite, time in seconds.items()),
    )
    database.execute("DELETE FROM device_time_1 WHERE started < date(?, '-1 year')", [run.started])


def held(database: sqlite3.Connection) -> list[Held]:
    return [Held(*row) for row in rows(database, "device_time_1")]
