"""Makes an item of each test file that a lane is expected to have."""

import math
import os
import re
import statistics
from collections.abc import Sequence
from contextlib import suppress
from glob import iglob
from pathlib import Path

from msgspec.structs import replace

from ci_toolkit.inside.probing.part import lies_in
from ci_toolkit.lanes.commands import given_paths
from ci_toolkit.lanes.steps import LaneRun
from ci_toolkit.model.config import Lane, Registry
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.item import Item
from ci_toolkit.plan import split
from ci_toolkit.registry.candidates import candidate_files
from ci_toolkit.repo.durations import by_file, read_durations
from ci_toolkit.repo.pytest_config import PytestConfigs, PytestNames
from ci_toolkit.repo.reading import read_bytes
from ci_toolkit.services.github import MATRIX_LIMIT

#: The marks of pytest-dependency and pytest-order, and a scope that reaches other files.
_ORDERING_MARK = re.compile(rb"mark\.(?:dependency|order)\b|pytest_dependency")
_WIDE_SCOPE = re.compile(rb"""depend(?:ency|s)\([^@]*?["'](?:session|package)["']""")


def lane_items(name: str, lane: Lane, root: Path, parts: int, listed: bool = False) -> list[Item]:
    """Files are named from the lane's folder, and one with no duration counts as average.

    Nothing is imported, so pytest may collect other files too. The probe shares those out.
    A lane that is not split needs no list of its files, unless `listed` asks for one.
    """
    folder = root / lane.cwd
    if not folder.is_dir():
        raise InputError(f"lane {name}: cwd {lane.cwd!r} is not a folder in {root}.")
    is_cut_later = lane.spread and lane.split_files and parts > 1
    files = expected_files(lane, root) if (parts > 1 or listed) and not is_cut_later else []
    if not files:
        # No file need be known, or none can be, as with --pyargs. Every part still has to run.
        return [Item(id=f"{name} {n}", path=".", est_time=0) for n in range(parts)]
    known = by_file(read_durations(folder / lane.durations).items(), files)
    average = statistics.fmean(known.values()) if known else 1.0
    items = [Item(id=file, path=file, est_time=known.get(file, average)) for file in files]
    return _with_ties(items, folder)


def expected_files(lane: Lane, root: Path) -> list[str]:
    folder = root / lane.cwd
    paths = tuple(path.partition("::")[0] for path in lane.tests)
    if "--pyargs" in lane.args:
        return []
    if missing := [path for path in paths if not (folder / path).exists()]:
        raise InputError(f"`tests` names {missing[0]!r}, which is not in {folder}. Correct it.")
    ignored = tuple(f"{os.path.normpath(path)}/" for path in lane.ignore)
    names = PytestNames(lane.python_files)
    own = PytestConfigs(root).names_for(os.path.normpath(f"{lane.cwd}/file"))
    names = own if names == PytestNames() else names
    # With no path, pytest goes by `testpaths`, if it is started where they are declared.
    usual = (
        []
        if paths
        else [
            p
            for glob in own.testpaths
            for p in sorted(iglob(glob, root_dir=folder, recursive=True))
        ]
    )
    return [
        file
        for file in candidate_files(folder, Registry(paths=paths or tuple(usual)))
        if not f"{file}/".startswith(ignored) and (file in paths or names.is_test_file(file))
    ]


def files_if_known(lane: Lane, root: Path) -> list[str]:
    """Running the lane says which of its paths is wrong, so here that is no error."""
    with suppress(InputError):
        return expected_files(lane, root)
    return []


def narrowed_to_paths(run: LaneRun, root: Path) -> Lane:
    """A lane with no `tests` runs the paths that it is given, so its parts balance those."""
    lane = run.lane
    paths = given_paths(run.pytest_args, str(root / lane.cwd))
    return lane if lane.tests or not paths else replace(lane, tests=tuple(paths))


def maybe_named(files: Sequence[str], run: LaneRun, root: Path) -> Sequence[str]:
    """The files that the arguments may select. So does what only looks like a flag's value."""
    cwd, words = str(root / run.lane.cwd), (*run.lane.args, *run.pytest_args)
    ignored = re.findall(r"(?m)^--ignore[=\n](.*)", "\n".join(words))
    files = [file for file in files if not lies_in(file, ignored, cwd)]
    if not given_paths(run.pytest_args, cwd):
        return files
    return [file for file in files if lies_in(file, run.pytest_args, cwd)]


def names_only_some(run: LaneRun, root: Path) -> bool:
    """Whether paths narrow the lane. Without `tests`, a folder is how people name them all."""
    lane = run.lane
    paths = given_paths(run.pytest_args, str(root / lane.cwd))
    if not paths or not (lane.tests or all((root / lane.cwd / path).is_file() for path in paths)):
        return False
    if lane.tests and not all(lies_in(path, lane.tests, "/") for path in paths):
        return False
    return not all(lies_in(f, paths, str(root / lane.cwd)) for f in files_if_known(lane, root))


def _with_ties(items: list[Item], folder: Path) -> list[Item]:
    """Links the files that marks may tie together, so that they stay in one part.

    The text only suggests that. `merge` checks what pytest-dependency really lacked.
    """
    texts = {item.id: read_bytes(path) for item in items if (path := folder / item.path).is_file()}
    marked = {file: text for file, text in texts.items() if _ORDERING_MARK.search(text)}
    users = [file for file, text in marked.items() if b"depend" in text]
    linked = []
    for item in items:
        text, others = marked.get(item.id, b""), set[str]()
        if text:
            others = {file for file in texts if os.fsencode(f"{os.path.basename(file)}::") in text}
        if item.id in users and _WIDE_SCOPE.search(text):
            others.update(users)
        linked.append(replace(item, after=tuple(sorted(others - {item.id}))))
    return linked


def workers_on(lane: Lane, devices: int) -> int:
    return min(max(devices // lane.width, 1), lane.jobs or devices) if lane.spread else 1


def parts_for(items: Sequence[Item], lane: Lane, target: float, devices: int) -> int:
    """The fewest parts that each end within `target` seconds, or one for each file."""
    workers = workers_on(lane, devices)
    most = min(len(items), MATRIX_LIMIT)
    least = math.ceil(sum(item.est_time for item in items) / workers / target)
    # A part cannot be smaller than its largest file.
    limit = max(target * workers, *(item.est_time for item in items)) + 1e-3
    fitting = (
        n for n in range(max(least, 1), most) if max(split(items, n).est_times.values()) <= limit
    )
    return next(fitting, most)
