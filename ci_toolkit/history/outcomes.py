"""The outcome of every test in each run. A run is one row, since it may have 50,000 tests."""

import hashlib
import sqlite3
import sys
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ci_toolkit.history.hours import Hours, hours_of
from ci_toolkit.model.grouping import grouped
from ci_toolkit.model.result import Case, Result, Run, Status, device_label
from ci_toolkit.model.test_ids import file_of
from ci_toolkit.rules.rerun_command import rerun_command_of
from ci_toolkit.rules.signature import signature_of, signature_of_case

KEPT_PER_SUITE = 400
#: One letter for each outcome. A whole job is entered like a test, with a capital letter.
PASSED, FAILED, SKIPPED, FLAKY, REUSED, NOT_RUN = "pfskrn"
_LETTERS = {"passed": PASSED, "failed": FAILED, "error": FAILED, "skipped": SKIPPED}
_TRIM = f"""DELETE FROM runs_by_test_1 WHERE suite = ?1 AND run_id <= (
    SELECT run_id FROM runs_by_test_1 WHERE suite = ?1
    ORDER BY run_id DESC LIMIT 1 OFFSET {KEPT_PER_SUITE})"""


class StoredFailure(Struct, frozen=True, array_like=True):
    #: The test, or else the job that failed outside its tests.
    test: str
    signature: str
    device: str
    #: It was on a device that was set aside, and so says nothing about the test.
    is_excused: bool


class Conditions(Struct, frozen=True):
    """Runs are compared only if these agree. Variables differ between any two, and do not count."""

    python: str = ""
    #: A digest of pytest's arguments, without those that only choose tests or reports.
    arguments: str = ""


class RunOfTests(Struct, dict=True, kw_only=True):
    """What one run did in one suite, on one backend."""

    run_id: str
    suite: str
    backend: str
    started: str
    commit: str = ""
    branch: str = ""
    clean: bool = False
    pull_request: bool = False
    host: str = ""
    model: str = ""
    #: The seconds for which it held each device.
    busy: dict[str, float] = {}
    set_aside: tuple[str, ...] = ()
    failures: list[StoredFailure] = []
    #: The names, compressed, and a letter and a time for each.
    packed_names: bytes = b""
    letters: str = ""
    packed_seconds: bytes = b""
    #: None if the stored run does not say.
    conditions: Conditions | None = None
    #: What `-m` said.
    markers: str = ""
    hours: Hours | None = None

    @cached_property
    def names(self) -> Sequence[str]:
        """A damaged row has none, and so says nothing."""
        names = _unpacked(self.packed_names)
        return names if 4 * len(names) == 4 * len(self.letters) == len(self.packed_seconds) else ()

    def outcomes(self) -> dict[str, str]:
        return dict(zip(self.names, self.letters, strict=False))

    @cached_property
    def seconds(self) -> Sequence[float]:
        return array("f", self.packed_seconds if self.names else b"")


@lru_cache(maxsize=16)
def _unpacked(names: bytes) -> Sequence[str]:
    """Runs share their names, or those of all runs together would fill the memory."""
    try:
        return list(map(sys.intern, msgspec.msgpack.decode(zlib.decompress(names), type=list[str])))
    except (msgspec.DecodeError, UnicodeError, zlib.error):
        return ()


def parts_of(run: Run) -> list[Run]:
    """A merged run as the runs that it was made of, so that each of those counts once."""
    parts = grouped(run.results, lambda result: result.run_id or run.run_id)
    if parts.keys() <= {run.run_id}:
        return [run]

    def part(id: str, results: list[Result]) -> Run:
        prefix = f"{results[0].part} "
        return replace(
            run,
            run_id=id,
            host=results[0].host or "",
            results=tuple(results),
            device_use=tuple(use for use in run.device_use if use.pool.startswith(prefix)),
            models={k[len(prefix) :]: v for k, v in run.models.items() if k.startswith(prefix)},
            set_aside=tuple(one[len(prefix) :] for one in run.set_aside if one.startswith(prefix)),
        )

    return [part(id, results) for id, results in parts.items()]


def is_excused(device: str, run: Run, result: Result) -> bool:
    return device in run.set_aside or f"{result.part} {device}" in run.set_aside


def is_flaky(run: Run, result: Result) -> bool:
    """Whether it passed on a retry, for another reason than a bad device."""
    if result.status is not Status.FLAKY or not run.set_aside:
        return result.status is Status.FLAKY
    devices = [case.device for case in result.cases if case.flaky] or [result.failed_on]
    return not all(is_excused(device, run, result) for device in devices)


def name_of(case: Case, result: Result) -> str:
    return case.test or (result.id if case.id == result.id else f"{result.id}::{case.id}")


def summaries(run: Run) -> Iterator[RunOfTests]:
    for part in parts_of(run):
        groups = grouped(part.results, lambda result: (result.suite, result.measured_on))
        yield from (_summary(part, *key, results) for key, results in groups.items())


def note(database: sqlite3.Connection, run: Run) -> None:
    for one in summaries(run):
        row = (one.suite, one.run_id, one.backend, one.started, msgspec.msgpack.encode(one))
        database.execute("INSERT OR REPLACE INTO runs_by_test_1 VALUES (?,?,?,?,?)", row)
        database.execute(_TRIM, [one.suite])


def read(
    database: sqlite3.Connection, suites: Iterable[str] | None, since: str
) -> list[RunOfTests]:
    """Newest first."""
    found, wanted = [], None if suites is None else set(suites)
    query = "SELECT suite, facts FROM runs_by_test_1 WHERE started >= ?"
    for suite, facts in database.execute(query, [since]):
        with suppress(msgspec.DecodeError, TypeError, UnicodeError):
            if wanted is None or suite in wanted:
                found.append(msgspec.msgpack.decode(facts, type=RunOfTests))
    return sorted(found, key=lambda one: (one.started, one.run_id), reverse=True)


def _summary(run: Run, suite: str, backend: str, results: Sequence[Result]) -> RunOfTests:
    entries: dict[str, tuple[str, float]] = {}
    failures, busy = list[StoredFailure](), dict[str, float]()
    for result in results:
        own = list(_failures(run, result))
        failures += own
        entries |= dict.fromkeys(result.unrun, (NOT_RUN, 0))
        for case in result.cases:
            letter, name = _LETTERS[case.status], name_of(case, result)
            if case.flaky and not is_excused(case.device, run, result):
                letter = FLAKY
            if name not in entries or letter == FAILED:  # A test with subtests has several cases.
                entries[name] = letter, case.duration_s
        if letter := _letter_of(run, result):
            entries[result.id] = letter.upper(), result.duration_s
        for failure in own:
            if failure.is_excused and entries.get(failure.test, "p")[0].lower() == FAILED:
                del entries[failure.test]
        for step in (step for step in result.steps if result.devices and step.pool == backend):
            for label in (device_label(step.pool, [slot]) for slot in step.slots):
                busy[label] = busy.get(label, 0) + step.device_s / len(step.slots)
    models = {model for label, model in run.models.items() if label in busy}
    command = next(filter(None, map(rerun_command_of, results)), None)
    files = {file_of(name) for name in entries}
    arguments = "\0".join(command.settings(files) if command else ()).encode(errors="replace")
    python = run.pytest.python if run.pytest else max(result.python for result in results)
    return RunOfTests(
        run_id=run.run_id,
        suite=suite,
        backend=backend,
        started=run.started,
        commit=run.commit,
        branch=run.branch,
        clean=run.clean,
        pull_request=run.pull_request,
        host=run.host,
        model=", ".join(sorted(models)),
        busy=busy,
        set_aside=run.set_aside,
        failures=failures,
        packed_names=zlib.compress(msgspec.msgpack.encode(list(entries)), 1),
        letters="".join(letter for letter, _ in entries.values()),
        packed_seconds=array("f", (seconds for _, seconds in entries.values())).tobytes(),
        conditions=Conditions(python, hashlib.sha256(arguments).hexdigest()[:12]),
        markers=(command and command.value_of("-m")) or "",
        hours=hours_of(run, results),
    )


def _letter_of(run: Run, result: Result) -> str:
    """Only a whole job has one. An error is the host's, and a skip by the config is no outcome."""
    if result.narrowed or result.status is Status.ERROR:
        return ""
    if result.status.at_fault:
        return "" if is_excused(result.failed_on, run, result) else FAILED
    if result.status.succeeded:
        return FLAKY if is_flaky(run, result) else PASSED
    if result.status is Status.SKIPPED and result.attempts and not result.cases:
        return SKIPPED
    return REUSED if result.status is Status.REUSED else ""


def _failures(run: Run, result: Result) -> Iterator[StoredFailure]:
    """Those that a later attempt cleared too."""
    cases = result.reported_cases() if result.status.at_fault else result.cases
    failed = [case for case in cases if case.failing or case.flaky]
    if result.status is Status.FLAKY and not failed:
        failed = [Case(result.id, "passed", flaky=True)]
    # A test that passed on a retry has its failure in an earlier step.
    steps = [step for step in result.steps if step.status.at_fault]
    earlier = {name_of(c, result): c for step in steps for c in step.cases if c.failing}
    for case in failed:
        device = case.device or (result.failed_on if case.id == result.id else "")
        failure = case if case.failing else earlier.get(name_of(case, result))
        signature = signature_of_case(failure) if failure else ""
        if steps and case.id == result.id and not failure:
            signature = signature_of(steps[-1].reason)
        yield StoredFailure(
            name_of(case, result), signature, device, is_excused(device, run, result)
        )
