"""Stores a lane's measured times in its file of durations."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import msgspec

from ci_toolkit.model.config import Lane
from ci_toolkit.model.result import MERGED, Cause, Run
from ci_toolkit.model.test_ids import file_of
from ci_toolkit.repo.durations import (
    by_file,
    read_durations,
    read_profiles,
    with_test_times,
    with_times,
)
from ci_toolkit.repo.paths import shown, slug, state_folder
from ci_toolkit.repo.writing import write_whole

_WAITING_FORMAT = 1


class _Measured(msgspec.Struct):
    """What one part has measured, while it waits for the others."""

    format: int = _WAITING_FORMAT
    #: The seconds of each file whose tests have all run, and of each file that was cut short.
    whole: dict[str, float] = {}
    partial: dict[str, float] = {}
    #: The seconds of each test, by pytest's id. They are kept only for pytest-split's format.
    tests: dict[str, float] = {}
    peaks: dict[str, float | None] = {}


def store_durations(
    lane: Lane, root: Path, files: Collection[str], run: Run, narrowed: bool
) -> str:
    """Returns what was done. `narrowed` means that the user left some of the tests out.

    The file decides the parts, so it changes only when every part has run in this checkout.
    """
    path, measured = root / lane.cwd / lane.durations, [_measure(lane, root, run, narrowed)]
    split = root / run.pytest.split_durations if run.pytest and run.pytest.split_durations else None
    if split and split != root / lane.cwd / Lane().durations:
        path = split  # The user gave this path with --durations-path.
    if path.exists() and any(result.lacked_devices for result in run.results):
        return f"{path.name} stays as it is, since this run had no accelerator."
    parts = [part for part, jobs in run.planned.items() if jobs]
    if run.part != MERGED and len(parts) > 1:
        folder = state_folder(root) / "durations" / slug(f"{run.name} {run.plan}")
        write_whole(folder / slug(run.part), msgspec.json.encode(measured[0]))
        measured = list(filter(None, (_waiting(folder / slug(part)) for part in parts)))
        if len(measured) < len(parts):
            return (
                f"{path.name} stays as it is until all {len(parts)} parts have run here. For parts "
                "on several hosts, use `ci-toolkit merge --store-durations`."
            )
        for part in parts:
            (folder / slug(part)).unlink(missing_ok=True)
    if split and not read_profiles(path):
        tests = {test: time for one in measured for test, time in one.tests.items()}
        write_whole(path, with_test_times(path, tests))
        return f"durations: {shown(path, root)}"
    seconds = by_file(read_durations(path).items(), files)
    for one in measured:
        seconds |= one.whole | {f: max(s, seconds.get(f, 0)) for f, s in one.partial.items()}
    peaks = {test: mb for one in measured for test, mb in one.peaks.items()}
    write_whole(path, with_times(path, seconds, {}, files, peaks))
    return f"durations: {shown(path, root)}"


def _measure(lane: Lane, root: Path, run: Run, narrowed: bool) -> _Measured:
    measured = _Measured()
    if run.pytest and run.pytest.split_durations:
        for case in (c for result in run.results for c in result.cases if "::" in c.test):
            file, _, names = case.test.partition("::")
            file = os.path.relpath(root / file, root / run.pytest.rootdir)
            measured.tests[f"{file}::{names}"] = case.duration_s
    for result in run.results:
        measured.peaks |= result.peaks
        by_root = result.seconds_by_file().items()
        seconds = {os.path.relpath(root / file, root / lane.cwd): time for file, time in by_root}
        stopped = result.cause not in (None, Cause.TESTS_FAILED, Cause.SKIPPED_ITSELF)
        # With -x, pytest stops at a failure, in the middle of its file.
        at_failure = not result.by_test and result.cases and result.cases[-1].red
        if seconds and (stopped or at_failure or (result.by_test and result.unrun)):
            last = root / file_of(result.cases[-1].test)
            file = os.path.relpath(last, root / lane.cwd)
            measured.partial[file] = seconds.pop(file)
        (measured.partial if narrowed or result.narrowed else measured.whole).update(seconds)
    return measured


def _waiting(path: Path) -> _Measured | None:
    with suppress(OSError, msgspec.DecodeError):
        measured = msgspec.json.decode(path.read_bytes(), type=_Measured)
        return measured if measured.format == _WAITING_FORMAT else None
    return None
