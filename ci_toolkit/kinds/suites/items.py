"""Turns what the user named, suites or files, into items."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct

from ci_toolkit.model.config import Config
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.item import Item
from ci_toolkit.model.registration import Registration
from ci_toolkit.model.result import Reason
from ci_toolkit.registry import scan, scan_files
from ci_toolkit.registry.select import in_suite, of_one_backend, select_suite, why_skipped


class Targets(Struct, frozen=True, kw_only=True):
    suites: Sequence[str] = ()
    files: Sequence[str] = ()
    backend: str | None = None
    nightly: bool = False
    strict: bool = False


class SuiteFiles(Struct, frozen=True):
    name: str
    by_id: dict[str, Registration]
    #: Files whose rerun command must name the suite and backend.
    ambiguous: set[str]
    notes: tuple[str, ...]

    def items(
        self,
        runner_label: str | None = None,
        unchanged: Callable[[str], Reason | None] = lambda suite: None,
    ) -> list[Item]:
        """`unchanged` says why a whole suite need not run."""
        return [
            Item(
                id=id,
                path=r.file,
                est_time=r.est_time,
                suite=r.suite,
                backend=r.backend,
                step_times=(r.est_time,),
                skip=why_skipped(r, runner_label) or unchanged(r.suite),
                # A skip that depends on the runner or on a diff must not move other files.
                weightless=r.disabled is not None,
            )
            for id, r in self.by_id.items()
        ]


def find_files(config: Config, targets: Targets) -> SuiteFiles:
    notes: list[str] = []
    if targets.files:
        files = list(dict.fromkeys(_relative(file, config.root) for file in targets.files))
        everything = scan_files(config.root, files).checked()
        picked = [r for file in files for r in _of_file(file, everything, config, targets)]
    else:
        registry = config.settings.registry
        everything = scan(config.root, registry).checked(targets.strict or registry.strict)
        suites = dict.fromkeys(in_suite(everything, name)[0].suite for name in targets.suites)
        picked = [
            r for suite in suites for r in _of_suite(suite, everything, config, targets, notes)
        ]
    name = "+".join(dict.fromkeys(r.suite for r in picked if r.suite)) or "files"
    times_picked = Counter(r.file for r in picked)
    by_id = {r.file if times_picked[r.file] == 1 else f"{r.file}@{r.suite}": r for r in picked}
    ambiguous = {file for file, count in Counter(r.file for r in everything).items() if count > 1}
    return SuiteFiles(name, by_id, ambiguous, tuple(notes))


def _of_suite(
    name: str, everything: list[Registration], config: Config, targets: Targets, notes: list[str]
) -> list[Registration]:
    suite = config.settings.suite(name)
    nightly = targets.nightly or suite.nightly
    selection = select_suite(everything, name, targets.backend or suite.backend, nightly)
    if selection.left_out:
        kind = "that are not nightly" if nightly else "that run only with --nightly"
        notes.append(f"{name}: left out {selection.left_out} file(s) {kind}")
    return selection.registrations


def _of_file(
    file: str, everything: list[Registration], config: Config, targets: Targets
) -> list[Registration]:
    own = [r for r in everything if r.file == file]
    if not own:
        raise InputError(
            f'{file} is not registered. Add register_cuda_ci(est_time=60, suite="…") to it.'
        )
    if not (inside := [r for r in own if not targets.suites or r.suite in targets.suites]):
        suites = ", ".join(r.suite for r in own)
        raise InputError(f"{file} is registered in {suites}. Change or drop --suite.")
    if targets.backend is None:
        usual = [r for r in inside if config.settings.suite(r.suite).backend in (None, r.backend)]
        inside = [r for r in usual if r.suite] or inside
    return of_one_backend(inside, targets.backend, file)


def _relative(file: str, root: Path) -> str:
    """A file named from the current folder or, as rerun commands do, from the root."""
    path = next((p for p in (Path(file).absolute(), root / file) if p.is_file()), None)
    if path is None:
        raise InputError(f"there is no file {file}. Name it from this folder or from {root}.")
    relative = os.path.relpath(path, root)
    if relative.startswith(".."):
        relative = os.path.relpath(path.parent.resolve() / path.name, root)
    return relative
