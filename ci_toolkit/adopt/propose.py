"""Proposes a config from the registered files, and estimates what it saves."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from ci_toolkit.adopt.hazards import Hazards, find_hazards, find_kills
from ci_toolkit.adopt.imports import Repository
from ci_toolkit.adopt.shortening import areas_of, covering_paths
from ci_toolkit.adopt.workspace import member_lanes
from ci_toolkit.devices import vendor_of
from ci_toolkit.devices.host_limits import cpu_count
from ci_toolkit.model.config import Settings
from ci_toolkit.model.grouping import grouped
from ci_toolkit.model.registration import Registration
from ci_toolkit.repo.git import listed_files
from ci_toolkit.repo.globs import file_matcher
from ci_toolkit.repo.pytest_config import PytestConfigs
from ci_toolkit.suites.sizing import files_at_once, wall_time

#: Most projects have a session or task of their own that is called `test` or `tests`.
LANE = "unit"
_DEVICES_IN_NAME = re.compile(r"(?<![a-z0-9])([1-9]\d?)[-_]?[gntx]pus?(?![a-z])", re.I)
#: Slow to import, and safe to fork after. jax is left out: it reads its platform at import.
_HEAVY = ("numpy", "scipy", "pandas", "sklearn", "torch", "transformers")
_USE_A_GPU = {"torch", "jax", "tensorflow", "cupy", "triton", "cudf"}
#: With more suites than this, they share their preloads, and globs stand for their names.
_FEW_SUITES = 6
_MOST_LOCKS = 4
#: With a larger share of files that may refuse a GPU in use, packing would only cost reruns.
_FEW_WATCHERS = 0.1
_MOST_REASONS = 3
_NOT_FOR_TESTS = (
    *("docs/**", "doc/**", "**/*.md", "**/*.rst", "**/*.ipynb", "CHANGELOG", "changelog.d/**"),
    *("benchmarks/**", "benchmark/**", ".github/**"),
    *(".gitignore", ".pre-commit-config.yaml", ".readthedocs.y*ml"),
)


class Proposal(NamedTuple):
    tables: dict[str, Any]
    #: The comments that explain some of the keys.
    reasons: dict[str, list[str]]


class SideBySideSaving(NamedTuple):
    suite: str
    backend: str
    at_once: int
    before: float
    after: float


def propose(root: Path, registrations: Sequence[Registration]) -> Proposal:
    live = [r for r in registrations if r.disabled is None]
    files = sorted({r.file for r in live})
    repository = Repository(root)
    packages = {file: repository.packages_loaded_by(file) for file in files}
    suites = grouped(live, lambda r: r.suite)
    hazards = find_hazards(repository, files)
    defaults, reasons = _apart(hazards, files)
    packs = len(hazards.watchers) <= _FEW_WATCHERS * len(files)
    wanted = {name: _suite(name, members, packs) for name, members in sorted(suites.items())}
    if any("pack_by_memory" in table for table in wanted.values()):
        reasons["pack_by_memory"] = [
            "each file is measured alone first, and then small ones share a GPU"
        ]
    if len(suites) > _FEW_SUITES:
        defaults |= _preload(files, packages)
        wanted = _by_glob(wanted, {r.suite for r in registrations if r.suite})
    else:
        for name, members in suites.items():
            wanted[name] |= {"nightly": True} if all(r.nightly for r in members) else {}
            wanted[name] |= _preload([r.file for r in members], packages)
    areas = areas_of([r.file for r in registrations])
    tables = {
        "registry": {"paths": areas} if areas else {},
        "defaults": defaults,
        "suites": {name: table for name, table in wanted.items() if table},
        "est_times": {"min_change_seconds": 10, "min_change": 15},
    }
    return Proposal({name: table for name, table in tables.items() if table}, reasons)


def propose_lanes(root: Path, test_files: Sequence[str], has_gpu: bool) -> Proposal:
    """For a repository with no marker call."""
    lanes = member_lanes(root, test_files)
    members = [lane["cwd"] for lane in lanes.values()]
    others = [file for file in test_files if not file.startswith(tuple(f"{m}/" for m in members))]
    if others or not lanes:
        lanes[LANE] = _lane_outside_members(root, others, members)
    repository = Repository(root)
    keys, reasons = _apart(Hazards(find_kills(repository, test_files), {}, set(), {}), test_files)
    if has_gpu or any(repository.packages_loaded_by(file) & _USE_A_GPU for file in test_files):
        keys["pack_by_memory"] = True
        reasons["pack_by_memory"] = ["several workers share each GPU, as with -n auto"]
    tables = {name: {"spread": True} | lane | keys for name, lane in lanes.items()}
    return Proposal({"lanes": tables}, reasons)


def _lane_outside_members(root: Path, files: Sequence[str], members: list[str]) -> dict[str, Any]:
    """pytest's `testpaths` wins over the folders found, unless it could lead into a member."""
    folders = sorted({file.partition("/")[0] for file in files})
    are_usual = {*folders} <= {"test", "tests", "testing"}
    if members:
        return {"tests": folders, "uv": {}} if are_usual else {"ignore": members, "uv": {}}
    if are_usual and not PytestConfigs(root).names_in("").testpaths:
        return {"tests": folders}
    return {}


def propose_ignore(root: Path, proposal: Proposal) -> None:
    """Most commits touch the docs or the changelog, which would otherwise run everything."""
    files = listed_files(root, "--cached", "--others", "--exclude-standard")
    if globs := [glob for glob in _NOT_FOR_TESTS if any(map(file_matcher([glob]), files))]:
        proposal.tables["reuse"] = {"ignore": globs}
        proposal.reasons["reuse.ignore"] = [
            "a change to these paths runs only the tests that read them"
        ]


def savings(
    settings: Settings, registrations: Sequence[Registration], devices: Mapping[str, int]
) -> Iterator[SideBySideSaving]:
    """Each suite's estimated time with one file at a time, and with files side by side.

    `devices` is the number of devices for each backend.
    """
    for name, members in grouped(
        [r for r in registrations if r.disabled is None], lambda r: r.suite
    ).items():
        suite = settings.suite(name)
        for backend in sorted({r.backend for r in members}):
            files = sorted((r for r in members if r.backend == backend), key=lambda r: -r.est_time)
            at_once = files_at_once(replace(suite, devices_per_host=devices[backend]))
            before = sum(file.est_time for file in files)
            yield SideBySideSaving(name, backend, at_once, before, wall_time(files, suite, at_once))


def _suite(name: str, members: Sequence[Registration], packs: bool) -> dict[str, Any]:
    table: dict[str, Any] = {}
    if all(r.backend == "cpu" for r in members):
        table["jobs"] = min(cpu_count(), 8)
    elif counted := _DEVICES_IN_NAME.search(name):
        table["devices"] = int(counted[1])
        if packs and table["devices"] == 1 and all(vendor_of(r.backend).sampler for r in members):
            table["pack_by_memory"] = True
    return table


def _preload(files: Sequence[str], packages: Mapping[str, set[str]]) -> dict[str, Any]:
    users = Counter(package for file in files for package in packages[file])
    modules = [module for module in _HEAVY if users[module] >= max(len(files) / 2, 2)]
    return {"preload": modules} if modules else {}


def _with_neighbours(
    files: Collection[str], paths: Sequence[str], everything: Sequence[str]
) -> list[str]:
    more = sum(map(file_matcher(paths), everything)) - len(files)
    return (
        [f"to keep the list short, it names folders, which hold {more} other file(s)"]
        if more
        else []
    )


def _apart(
    hazards: Hazards, everything: Sequence[str]
) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """The keys that keep files from harming each other, and the reasons for them."""
    keys: dict[str, Any] = {}
    reasons: dict[str, list[str]] = {}
    if killers := {file for files in hazards.kills.values() for file in files}:
        keys["exclusive"] = covering_paths(killers, everything)
        commonest = sorted(hazards.kills.items(), key=lambda entry: -len(entry[1]))[:_MOST_REASONS]
        reasons["exclusive"] = [
            f"{len(killers)} file(s) kill processes by name, so they run one at a time:",
            *(
                f"{len(files)} reach `{command}` at {place}"
                for (command, place), files in commonest
            ),
            *_with_neighbours(killers, keys["exclusive"], everything),
        ]
    locks = {f"port-{port}": files for port, files in hazards.ports.items()}
    if len(locks) > _MOST_LOCKS:
        locks = {"fixed-ports": set().union(*locks.values())}
    if locks:
        keys["locks"] = {name: covering_paths(files, everything) for name, files in locks.items()}
        reasons["locks"] = [
            f"{len(files)} files share {name} and never overlap; CI_PORT_BASE would free them"
            for name, files in locks.items()
        ]
        places = list(hazards.places.items())[:_MOST_LOCKS]
        reasons["locks"] += (f"port {port} stands at {place}" for port, place in places)
        locked = {file for files in locks.values() for file in files}
        paths = [path for listed in keys["locks"].values() for path in listed]
        reasons["locks"] += _with_neighbours(locked, paths, everything)
    return keys, reasons


def _by_glob(wanted: Mapping[str, dict[str, Any]], everything: Collection[str]) -> dict[str, Any]:
    """Gives suites such as `a-2gpu` and `b-2gpu` one glob table for their number of devices."""
    tables: dict[str, dict[str, Any]] = {}
    for name, table in sorted(
        wanted.items(), key=lambda entry: (entry[1].get("devices", 0), entry[0])
    ):
        counted = _DEVICES_IN_NAME.search(name) if "devices" in table else None
        glob = (
            f"*{name[counted.start() - 1 : counted.end()]}*"
            if counted and counted.start()
            else name
        )
        matching = [other for other in everything if fnmatchcase(other, glob)]
        # A suite whose files are all disabled has no settings, and so no objection.
        fits = len(matching) > 1 and all(wanted.get(other, table) == table for other in matching)
        if table:
            tables[glob if fits else name] = table
    return tables
