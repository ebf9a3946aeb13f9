"""Makes an item of each of a lane's test files, weighed by a committed file of durations."""

import os
import statistics
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec

from ci_toolkit.model.config import Lane, Registry
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.item import Item
from ci_toolkit.model.result import Case
from ci_toolkit.registry.candidates import candidate_files
from ci_toolkit.repo.reading import read_text
from ci_toolkit.repo.writing import write_whole

FORMAT = 1


class _Ours(msgspec.Struct):
    format: int
    files: dict[str, float]


def lane_items(name: str, lane: Lane, root: Path, parts: int) -> list[Item]:
    """Files are named from the lane's folder, and one with no duration counts as average.

    A lane that is not split is one item, since only pytest need know its files.
    """
    folder = root / lane.cwd
    if not folder.is_dir():
        raise InputError(f"lane {name}: cwd {lane.cwd!r} is not a folder in {root}.")
    if parts == 1:
        return [Item(id=name, path=".", est_time=0)]
    files = _test_files(lane, folder)
    known = _by_file(read_durations(folder / lane.durations).items(), files)
    average = statistics.fmean(known.values()) if known else 1.0
    return [Item(id=file, path=file, est_time=known.get(file, average)) for file in files]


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


def store_durations(lane: Lane, folder: Path, cases: Iterable[Case]) -> Path:
    path, files = folder / lane.durations, _test_files(lane, folder)
    measured = _by_file(((case.file, case.duration_s) for case in cases), files)
    merged = _by_file(read_durations(path).items(), files) | measured
    content = _Ours(FORMAT, {file: round(merged[file], 3) for file in sorted(merged)})
    write_whole(path, msgspec.json.format(msgspec.json.encode(content), indent=1) + b"\n")
    return path


def _test_files(lane: Lane, folder: Path) -> list[str]:
    paths = tuple(path.partition("::")[0] for path in lane.tests)
    if missing := [path for path in paths if not (folder / path).exists()]:
        raise InputError(f"`tests` names {missing[0]!r}, which is not in {folder}. Correct it.")
    ignored = tuple(f"{os.path.normpath(path)}/" for path in lane.ignore)
    return [
        file
        for file in candidate_files(folder, Registry(paths=paths))
        if not f"{file}/".startswith(ignored)
        and (
            file in paths or any(fnmatchcase(os.path.basename(file), p) for p in lane.python_files)
        )
    ]


def _by_file(durations: Iterable[tuple[str, float]], files: list[str]) -> dict[str, float]:
    """pytest names files from its rootdir, which may lie above the lane's folder."""
    known = set(files)
    totals: dict[str, float] = {}
    for test, seconds in durations:
        parts = test.partition("::")[0].split("/")
        if file := next(
            (s for n in range(len(parts)) if (s := "/".join(parts[n:])) in known), None
        ):
            totals[file] = totals.get(file, 0) + seconds
    return totals
