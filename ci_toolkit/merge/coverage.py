"""Combines the coverage of a spread lane's parts or a suite's files, and applies its limit."""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from ci_toolkit.inside import COVERAGE_ARTIFACT
from ci_toolkit.inside import combine_coverage as script
from ci_toolkit.model.result import COVERAGE_FILE, Cause, PartCoverage, Run


def with_coverage(
    merged: Run, parts: Sequence[Run], root: Path, folder: Path, say: Callable[[str], None]
) -> Run:
    """The parts' data is named from `folder`. If it cannot be combined, the cause is the host."""
    counted = {result.run_id for result in merged.results if result.cases}
    sessions = {run.part: run.pytest for run in parts if run.run_id in counted}
    measured = {part: s.coverage for part, s in sessions.items() if s and s.coverage}
    if not (measured and merged.pytest):
        return with_coverage_of_files(merged, root, folder, say)
    has_data = {part for part, one in measured.items() if _has_data(one, folder)}
    if lacking := sorted(sessions.keys() - has_data):
        return _failed(merged, f"part {', '.join(lacking)} has no coverage data")
    asked = replace(max(measured.values(), key=lambda one: one.limit), data=COVERAGE_FILE)
    merged = replace(merged, pytest=replace(merged.pytest, coverage=asked))
    return _with_limit(merged, list(measured.values()), root, folder, say)


def with_coverage_of_files(
    run: Run, root: Path, folder: Path, say: Callable[[str], None], pythons: Sequence[str] = ()
) -> Run:
    """For a whole suite. `pythons` are those of its tests, which have coverage.py."""
    measured = []
    for result in (result for result in run.results if result.coverage and run.passed):
        assert result.coverage
        paths = [path for path in result.artifacts if path.endswith(f"/{COVERAGE_ARTIFACT}")]
        # The folder of a later attempt has its number at the end.
        measured.append(replace(result.coverage, data=max(paths, key=len, default="")))
        if not _has_data(measured[-1], folder):
            return _failed(run, f"{result.id} has no coverage data")
    return _with_limit(run, measured, root, folder, say, pythons) if measured else run


def _has_data(coverage: PartCoverage, folder: Path) -> bool:
    folder.mkdir(parents=True, exist_ok=True)  # The path may lead through it, with `..`.
    return (folder / coverage.data).is_file()


def _with_limit(
    run: Run,
    measured: Sequence[PartCoverage],
    root: Path,
    folder: Path,
    say: Callable[[str], None],
    pythons: Sequence[str] = (),
) -> Run:
    asked = max(measured, key=lambda one: one.limit)
    status, output = _combine(asked, measured, root, folder, pythons)
    if status == script.NOT_INSTALLED:
        advice = f"Install coverage.py, with: {sys.executable} -m pip install coverage"
        return _failed(run, f"the coverage cannot be combined. {advice}", is_hosts=True)
    *report, total = output.strip().splitlines() or [""]
    if status not in (0, script.BELOW_THE_LIMIT):
        return _failed(run, f"the coverage cannot be combined: {total}", is_hosts=True)
    for line in report:
        say(line)
    return _failed(run, f"{total}, and its limit is {asked.limit:g}%") if status else run


def _failed(run: Run, problem: str, is_hosts: bool = False) -> Run:
    # A failed test counts for more than a tool that is missing.
    cause = Cause.ENVIRONMENT if is_hosts and run.passed else run.cause
    return replace(run, passed=False, problems=(*run.problems, problem), cause=cause)


def _combine(
    asked: PartCoverage,
    parts: Sequence[PartCoverage],
    root: Path,
    folder: Path,
    pythons: Sequence[str],
) -> tuple[int, str]:
    # A part may come from anywhere, so no path of its choosing may lead out of the checkout.
    def inside(path: Path) -> Path | None:
        return path if path.resolve().is_relative_to(root.resolve()) else None

    cwd = inside(root / asked.cwd) or root
    config = inside(cwd / asked.config)
    settings = {
        "data_file": str(folder / COVERAGE_FILE),
        "config": str(config) if config and config.is_file() else True,
        "tops": list(dict.fromkeys([str(root), *(part.top for part in parts)])),
        "parts": [str((folder / part.data).resolve()) for part in parts],
        "precision": asked.precision,
        "limit": asked.limit,
        "reports": {
            kind: str(inside(cwd / path) or folder / f"coverage.{kind}")
            for kind, path in asked.reports.items()
            if kind in script.REPORTS
        },
    }
    for python in filter(None, map(shutil.which, (*pythons, sys.executable, "python3"))):
        command = [python, "-c", Path(script.__file__).read_text(), json.dumps(settings)]
        done = subprocess.run(
            command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
        )
        if done.returncode != script.NOT_INSTALLED:
            break
    return done.returncode, done.stdout
