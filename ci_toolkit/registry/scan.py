"""Scans a tree. No file is imported or run."""

import re
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from ci_toolkit.model.config import Registry
from ci_toolkit.model.errors import Finding, FindingsError
from ci_toolkit.model.registration import Registration
from ci_toolkit.registry.candidates import candidate_files
from ci_toolkit.registry.markers import read_markers
from ci_toolkit.repo.pytest_config import PytestConfigs

_UNDECODED = re.compile("[\udc80-\udcff]")


class Scan(Struct):
    registrations: list[Registration] = []
    findings: list[Finding] = []
    #: Files that pytest would call test files, and that have no marker.
    unregistered: list[str] = []

    def checked(self, strict: bool = False) -> list[Registration]:
        """The registrations, or one error with every fault."""
        if faults := self.findings + (self.unregistered_findings() if strict else []):
            raise FindingsError(faults)
        return self.registrations

    def unregistered_findings(self) -> list[Finding]:
        backends = [r.backend for r in self.registrations] or ["cuda"]
        usual = max(sorted(set(backends)), key=backends.count)
        fix = f'Add register_{usual}_ci(est_time=60, suite="…"), '
        fix += "or list it in a suite's `files` or in [registry] exclude."
        problem = "this test file is not registered, so CI never runs it."
        return [Finding(file, 1, problem, fix) for file in self.unregistered]


def scan(root: Path, registry: Registry | None = None) -> Scan:
    """Scan the repository at `root`."""
    submodules: list[str] = []
    found = scan_files(root, candidate_files(root, registry or Registry(), submodules.append))
    # A submodule that registers nothing is another project, whose tests are not for us to run.
    foreign = tuple(
        s for s in submodules if not any(r.file.startswith(s) for r in found.registrations)
    )
    found.unregistered = [file for file in found.unregistered if not file.startswith(foreign)]
    return found


def scan_files(root: Path, files: Iterable[str]) -> Scan:
    """Scan the given files, which are relative to `root`."""
    result = Scan()
    folder, configs = f"{root}/", PytestConfigs(root)
    for file in files:
        try:
            with open(folder + file, "rb", buffering=0) as stream:
                data = stream.readall()
        except FileNotFoundError:
            continue  # git still lists a deleted file.
        except OSError as error:
            fix = "Make it readable, or list it in [registry] exclude."
            result.findings.append(Finding(file, 1, f"cannot read it: {error.strerror}.", fix))
            continue
        registrations, findings = read_markers(file, data)
        if registrations and not file.isascii() and _UNDECODED.search(file):
            fix = "Rename it: results hold UTF-8 names only."
            registrations, findings = [], [Finding(ascii(file), 1, "its name is not UTF-8.", fix)]
        result.registrations += registrations
        result.findings += findings
        if not (registrations or findings) and configs.names_for(file).is_test_file(file):
            result.unregistered.append(file)
    return result
