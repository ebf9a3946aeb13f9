"""Proposes a config from the registered files, and estimates what it saves."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from ci_toolkit.devices.pools import cpu_count
from ci_toolkit.kinds.suites.sizing import files_at_once, wall_time
from ci_toolkit.model.config import Settings
from ci_toolkit.model.registration import Registration
from ci_toolkit.registry.lexer import Code
from ci_toolkit.repo.globs import literally
from ci_toolkit.repo.pytest_config import PytestConfigs
from ci_toolkit.repo.reading import read_bytes

#: Most projects have a session or task of their own that is called `test` or `tests`.
LANE = "unit"
_DEVICES_IN_NAME = re.compile(r"(?<![a-z0-9])([1-9]\d?)[-_]?[gntx]pus?(?![a-z])", re.I)
#: Slow to import, and safe to fork after. jax is left out: it reads its platform at import.
_HEAVY = ("numpy", "scipy", "pandas", "sklearn", "torch", "transformers")
_IMPORTED = re.compile(rb"(?m)^(?:import|from)[ \t]+(\w+)")
_PORT = re.compile(
    rb"""(?:(?:localhost|127\.0\.0\.1|0\.0\.0\.0)(?::|["'],\s*)"""
    rb"""|(?<![a-z])port["'\]]*(?:\s*[=:,]\s*|\s+)["']?)(\d{4,5})(?![\d.])""",
    re.I,
)
_COMMENT_LINE = re.compile(rb"(?m)^[ \t]*#.*")


class Saving(NamedTuple):
    suite: str
    backend: str
    at_once: int
    before: float
    after: float


def propose(root: Path, registrations: Sequence[Registration]) -> dict[str, Any]:
    """The config, as TOML tables."""
    live = [r for r in registrations if r.disabled is None]
    sources = {r.file: read_bytes(root / r.file) for r in live}
    imports = {file: _imports(data) for file, data in sources.items()}
    suites = {
        name: _suite(name, members, imports) for name, members in sorted(_grouped(live).items())
    }
    locks = _locks(sources)
    return {
        **({"defaults": {"locks": locks}} if locks else {}),
        "suites": suites,
        "est_times": {"min_change_seconds": 10, "min_change": 15},
    }


def propose_lane(root: Path, test_files: Sequence[str]) -> dict[str, Any]:
    """For a repository with no marker call. pytest's `testpaths` wins over the folders found."""
    lane: dict[str, Any] = {"spread": True}
    folders = sorted({file.partition("/")[0] for file in test_files})
    usual = [folder for folder in folders if folder in ("test", "tests", "testing")]
    if usual == folders and not PytestConfigs(root).names_in("").testpaths:
        lane["tests"] = usual
    return {"lanes": {LANE: lane}}


def savings(
    settings: Settings, registrations: Sequence[Registration], devices: Mapping[str, int]
) -> Iterator[Saving]:
    """By the estimates, one file at a time against side by side. `devices` counts by backend."""
    for name, members in _grouped([r for r in registrations if r.disabled is None]).items():
        suite = settings.suite(name)
        for backend in sorted({r.backend for r in members}):
            files = sorted((r for r in members if r.backend == backend), key=lambda r: -r.est_time)
            at_once = files_at_once(replace(suite, devices_per_host=devices[backend]))
            before = sum(file.est_time for file in files)
            yield Saving(name, backend, at_once, before, wall_time(files, suite, at_once))


def _grouped(registrations: Sequence[Registration]) -> dict[str, list[Registration]]:
    suites: dict[str, list[Registration]] = {}
    for registration in registrations:
        suites.setdefault(registration.suite, []).append(registration)
    return suites


def _suite(
    name: str, members: list[Registration], imports: Mapping[str, set[str]]
) -> dict[str, Any]:
    table: dict[str, Any] = {}
    if all(r.backend == "cpu" for r in members):
        table["jobs"] = min(cpu_count(), 8)
    elif counted := _DEVICES_IN_NAME.search(name):
        table["devices"] = int(counted[1])
    if all(r.nightly for r in members):
        table["nightly"] = True
    users = Counter(module for r in members for module in imports[r.file])
    if preload := [module for module in _HEAVY if users[module] >= max(len(members) / 2, 2)]:
        table["preload"] = preload
    return table


def _imports(data: bytes) -> set[str]:
    code = Code(data)
    code.read_to(len(data))
    return {name.decode() for name in _IMPORTED.findall(code.bare)}


def _locks(sources: Mapping[str, bytes]) -> dict[str, list[str]]:
    users: dict[int, list[str]] = {}
    for file, data in sources.items():
        for port in set(map(int, _PORT.findall(_COMMENT_LINE.sub(b"", data)))):
            users.setdefault(port, []).append(literally(file))
    return {
        f"port-{port}": files
        for port, files in sorted(users.items())
        if len(files) > 1 and port < 65536
    }
