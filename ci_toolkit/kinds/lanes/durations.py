"""A lane's committed file of durations, which decides its parts."""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from ci_toolkit.model.config import Lane
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.result import MERGED, Cause, Run
from ci_toolkit.repo.paths import slug, state_folder
from ci_toolkit.repo.reading import read_text
from ci_toolkit.repo.writing import write_whole

FORMAT = 1
_WAITING_FORMAT = 1


class _Ours(msgspec.Struct):
    format: int
    files: dict[str, float]


class _Measured(msgspec.Struct):
    """What one part has measured, while it waits for the others."""

    format: int = _WAITING_FORMAT
    #: The seconds of each file whose tests have all run, and of each file that was cut short.
    whole: dict[str, float] = {}
    partial: dict[str, float] = {}


def read_durations(path: Path) -> dict[str, float]:
    """Seconds by file or by test: our own format, or either of pytest-split's."""
    if not path.exists():
        return {}
    try:
        content = msgspec.json.decode(read_text(path))
        if isinstance(content, dict) and "format" in content:
            if content["format"] != FORMAT:
                raise InputError(f"{path} has format {content['format']}. Upgrade ci-toolkit.")
            content = msgspec.convert(content, _Ours).files
        if isinstance(content, list):
            content = dict(msgspec.convert(content, list[tuple[str, float]]))
        return {k: max(v, 0.0) for k, v in msgspec.convert(content, dict[str, float]).items()}
    except msgspec.DecodeError as error:
        raise InputError(
            f"{path}: {error}. Delete it, and write it again with --store-durations."
        ) from error


def by_file(durations: Iterable[tuple[str, float]], files: Collection[str]) -> dict[str, float]:
    """pytest names files from its rootdir, which may lie above the lane's folder."""
    known = set(files)
    totals: dict[str, float] = {}
    for test, seconds in durations:
        parts = test.partition("::")[0].split("/")
        suffixes = ("/".join(parts[n:]) for n in range(len(parts)))
        if file := next((suffix for suffix in suffixes if suffix in known), None):
            totals[file] = totals.get(file, 0) + seconds
    return totals


def store_durations(
    lane: Lane, root: Path, files: Collection[str], run: Run, narrowed: bool
) -> str:
    """Returns what was done. `narrowed` means that the user left some of the tests out.

    The file decides the parts, so it changes only when every part has run in this checkout.
    """
    path, measured = root / lane.cwd / lane.durations, [_measure(lane, root, run, narrowed)]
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
    seconds = by_file(read_durations(path).items(), files)
    for one in measured:
        seconds |= one.whole | {f: max(s, seconds.get(f, 0)) for f, s in one.partial.items()}
    content = _Ours(
        FORMAT, {file: round(seconds[file], 3) for file in sorted(seconds) if file in files}
    )
    write_whole(path, msgspec.json.format(msgspec.json.encode(content), indent=1) + b"\n")
    return f"durations: {path}"


def _measure(lane: Lane, root: Path, run: Run, narrowed: bool) -> _Measured:
    measured = _Measured()
    for result in run.results:
        seconds: dict[str, float] = {}
        for case in result.cases:
            file = os.path.relpath(root / case.test.partition("::")[0], root / lane.cwd)
            seconds[file] = seconds.get(file, 0) + case.duration_s
        stopped = result.cause not in (None, Cause.TESTS_FAILED, Cause.SKIPPED_ITSELF)
        # With -x, pytest stops at a failure, in the middle of its file.
        if seconds and (stopped or result.cases[-1].red):
            measured.partial[file] = seconds.pop(file)
        (measured.partial if narrowed else measured.whole).update(seconds)
    return measured


def _waiting(path: Path) -> _Measured | None:
    with suppress(OSError, msgspec.DecodeError):
        measured = msgspec.json.decode(path.read_bytes(), type=_Measured)
        return measured if measured.format == _WAITING_FORMAT else None
    return None
