"""Makes an item of each test file that a lane is expected to have."""

import os
import statistics
from pathlib import Path

from ci_toolkit.kinds.lanes.durations import by_file, read_durations
from ci_toolkit.model.config import Lane, Registry
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.item import Item
from ci_toolkit.registry.candidates import candidate_files
from ci_toolkit.repo.pytest_config import PytestConfigs, PytestNames


def lane_items(name: str, lane: Lane, root: Path, parts: int) -> list[Item]:
    """Files are named from the lane's folder, and one with no duration counts as average.

    Nothing is imported, so pytest may collect other files too. The probe shares those out.
    """
    folder = root / lane.cwd
    if not folder.is_dir():
        raise InputError(f"lane {name}: cwd {lane.cwd!r} is not a folder in {root}.")
    files = expected_files(lane, root) if parts > 1 else []
    if not files:
        # No file need be known, or none can be, as with --pyargs. Every part still has to run.
        return [Item(id=f"{name} {n}", path=".", est_time=0) for n in range(parts)]
    known = by_file(read_durations(folder / lane.durations).items(), files)
    average = statistics.fmean(known.values()) if known else 1.0
    return [Item(id=file, path=file, est_time=known.get(file, average)) for file in files]


def expected_files(lane: Lane, root: Path) -> list[str]:
    folder = root / lane.cwd
    paths = tuple(path.partition("::")[0] for path in lane.tests)
    if "--pyargs" in lane.args:
        return []
    if missing := [path for path in paths if not (folder / path).exists()]:
        raise InputError(f"`tests` names {missing[0]!r}, which is not in {folder}. Correct it.")
    ignored = tuple(f"{os.path.normpath(path)}/" for path in lane.ignore)
    names = PytestNames(lane.python_files)
    if names == PytestNames():
        names = PytestConfigs(root).names_for(os.path.normpath(f"{lane.cwd}/file"))
    return [
        file
        for file in candidate_files(folder, Registry(paths=paths))
        if not f"{file}/".startswith(ignored) and (file in paths or names.is_test_file(file))
    ]
