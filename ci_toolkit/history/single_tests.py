"""What the history keeps about single tests."""

import sqlite3
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from ci_toolkit.history.outcomes import is_excused
from ci_toolkit.history.tables import rows
from ci_toolkit.model.grouping import grouped
from ci_toolkit.model.result import Case, Result, Run
from ci_toolkit.model.test_ids import file_of, function_of

KEPT_PER_TEST = 50
_TRIM = f"""
DELETE FROM test_runs_1 WHERE suite = :suite AND test = :test AND run_id <= (
    SELECT run_id FROM test_runs_1 WHERE suite = :suite AND test = :test
    ORDER BY run_id DESC LIMIT 1 OFFSET {KEPT_PER_TEST})
"""

#: The tests that are not known to pass. One is `absent` if its file has since run without it.
Unsettled = dict[str, Literal["failed", "pending", "absent"]]


class TestKey(NamedTuple):
    suite: str
    test: str


def note(database: sqlite3.Connection, run: Run, results: Iterable[Result]) -> None:
    """Records the runs of flaky and quarantined tests only, since a lane may have 50,000 tests."""
    for result in results:
        if result.by_test:
            _settle(database, result, run.narrowed)
            _note_peaks(database, result)
        elif result.complete:
            for file, cases in grouped(result.cases, lambda case: file_of(case.test)).items():
                _settle(database, replace(result, id=file, cases=tuple(cases)), run.narrowed)
        for case in filter(_is_watched, result.cases):
            key = TestKey(result.suite, case.test)
            is_flaky = case.flaky and not is_excused(case.device, run, result)
            row = (*key, result.run_id or run.run_id, "flaky" if is_flaky else case.status)
            database.execute("INSERT OR REPLACE INTO test_runs_1 VALUES (?,?,?,?)", row)
            database.execute(_TRIM, key._asdict())


def unsettled(database: sqlite3.Connection, suite: str) -> Unsettled:
    rows = database.execute("SELECT job, tests FROM unsettled_tests_1 WHERE suite = ?", [suite])
    return {test: state for job, tests in rows for test, state in _decoded(job, tests).items()}


def forget_deleted(database: sqlite3.Connection, suite: str, exists: Callable[[str], bool]) -> None:
    """A whole run has passed, so it has run these files' tests wherever they are now."""
    for own, job, _ in rows(database, "unsettled_tests_1"):
        if own == suite and not exists(str(job)):
            database.execute(
                "DELETE FROM unsettled_tests_1 WHERE (suite, job) = (?, ?)", (own, job)
            )


def outcomes(database: sqlite3.Connection, since: str) -> dict[TestKey, list[str]]:
    """Each recorded test's outcomes, newest first."""
    found: dict[TestKey, list[str]] = {}
    query = "SELECT suite, test, outcome FROM test_runs_1 WHERE run_id >= ? ORDER BY run_id DESC"
    first_id = since.replace("-", "").replace(":", "")  # A run's id begins with its time.
    for suite, test, outcome in database.execute(query, [first_id]):
        found.setdefault(TestKey(str(suite), str(test)), []).append(str(outcome))
    return found


def peaks(database: sqlite3.Connection) -> dict[TestKey, float]:
    """The device memory of the large tests, in megabytes."""
    found = rows(database, "test_memory_1")
    return {TestKey(suite, test): mb for suite, test, mb in found if isinstance(mb, float)}


def _note_peaks(database: sqlite3.Connection, result: Result) -> None:
    for test, megabytes in result.peaks.items():
        key = (result.suite, test)
        database.execute("DELETE FROM test_memory_1 WHERE (suite, test) = (?, ?)", key)
        if megabytes:
            database.execute("INSERT INTO test_memory_1 VALUES (?,?,?)", (*key, megabytes))


def after(earlier: Unsettled, result: Result, is_narrowed: bool) -> Unsettled:
    """Only a test's own pass clears its failure.

    A test that was not collected is kept too, since options, markers and devices all decide that.
    If the run `is_narrowed`, a function that is gone may have moved to a file that was left out.
    """
    skipped = {case.test for case in result.cases if case.status == "skipped"}
    ran = {case.test for case in result.cases}
    functions = set(map(function_of, ran)) if earlier else set()
    is_whole = not (result.narrowed or result.unrun)
    tests: Unsettled = dict.fromkeys(result.unrun, "pending")
    for test, state in earlier.items():
        if (test in skipped and state != "pending") or (test not in ran and not is_whole):
            tests[test] = state
        elif test not in ran and test != result.id:  # The file itself has now been collected.
            may_have_moved = is_narrowed and function_of(test) not in functions
            tests[test] = state if may_have_moved else "absent"
    return tests | {case.test: "failed" for case in result.cases if case.failing}


def _settle(database: sqlite3.Connection, result: Result, is_narrowed: bool) -> None:
    key, where = (result.suite, result.id), "WHERE suite = ? AND job = ?"
    row = database.execute(f"SELECT tests FROM unsettled_tests_1 {where}", key).fetchone()
    tests = after(_decoded(result.id, row[0]) if row else {}, result, is_narrowed)
    # A folder that could not be collected has been collected now.
    folders = () if result.narrowed else PurePosixPath(result.id).parents
    keys = [key, *((result.suite, str(folder)) for folder in folders)]
    database.executemany(f"DELETE FROM unsettled_tests_1 {where}", keys)
    if tests:
        encoded = msgspec.json.encode(tests).decode()
        database.execute("INSERT INTO unsettled_tests_1 VALUES (?,?,?)", (*key, encoded))


def _decoded(job: str, text: str) -> Unsettled:
    try:
        return msgspec.json.decode(text, type=Unsettled)
    except (msgspec.DecodeError, TypeError):
        return {str(job): "pending"}  # Nothing is known about the file, so none of it has passed.


def _is_watched(case: Case) -> bool:
    return bool(case.test) and (case.flaky or (case.quarantined and case.status != "skipped"))
