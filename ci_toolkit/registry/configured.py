"""Adds what the config says to a scan: the files that join a suite, and measured times."""

import os
from collections.abc import Sequence

from msgspec.structs import replace

from ci_toolkit.model.config import A_YEAR, Config, Registry, Suite, is_suite_glob
from ci_toolkit.model.registration import Registration
from ci_toolkit.registry.candidates import candidate_files
from ci_toolkit.registry.scan import Scan, scan, scan_files
from ci_toolkit.repo.durations import by_file, read_durations


def scan_configured(config: Config) -> Scan:
    found = scan(config.root, config.settings.registry)
    for name, suite in config.settings.suites.items():
        if suite.files and not is_suite_glob(name):
            _add_files(found, name, suite, config)
    found.registrations = with_durations(found.registrations, config)
    return found


def unmarked(file: str, name: str, suite: Suite, backend: str) -> Registration:
    """For a file that has no marker call, and so no place where an estimate could be rewritten."""
    return Registration(file, 1, backend, name, suite.est_time, suite.nightly)


def backend_of(name: str, suite: Suite, registrations: Sequence[Registration]) -> str | None:
    return suite.backend or next((r.backend for r in registrations if r.suite == name), None)


def with_durations(registrations: Sequence[Registration], config: Config) -> list[Registration]:
    by_suite: dict[str, list[str]] = {}
    for registration in registrations:
        by_suite.setdefault(registration.suite, []).append(registration.file)
    seconds = {
        (suite, file): min(time, A_YEAR)
        for suite, files in by_suite.items()
        if (path := config.durations or config.settings.suite(suite).durations)
        for file, time in by_file(read_durations(config.root / path, suite).items(), files).items()
    }
    return [
        replace(r, est_time=seconds[r.suite, r.file]) if (r.suite, r.file) in seconds else r
        for r in registrations
    ]


def _add_files(found: Scan, name: str, suite: Suite, config: Config) -> None:
    """A file's own marker wins, also where the file lies outside the registry's paths."""
    listed = Registry(paths=suite.files, exclude=config.settings.registry.exclude)
    files = candidate_files(config.root, listed, key=f"[suites.{name}] files")
    marked = {r.file for r in found.registrations if r.spans} | {f.file for f in found.findings}
    own = scan_files(config.root, (file for file in files if file not in marked))
    found.registrations += own.registrations
    found.findings += own.findings
    marked |= {r.file for r in own.registrations} | {finding.file for finding in own.findings}
    # A file that is named by itself joins, whatever it is called.
    tests = {*own.unregistered, *map(os.path.normpath, suite.files)} - marked
    backend = backend_of(name, suite, found.registrations) or "cuda"
    found.registrations += (unmarked(file, name, suite, backend) for file in files if file in tests)
    found.unregistered = [file for file in found.unregistered if file not in tests]
