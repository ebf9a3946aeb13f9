"""Turns what the user named, suites or files, into items."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ci_toolkit.model.config import Config
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.item import Item
from ci_toolkit.model.registration import Registration
from ci_toolkit.model.result import Reason
from ci_toolkit.registry import scan_files
from ci_toolkit.registry.configured import backend_of, scan_configured, unmarked, with_durations
from ci_toolkit.registry.labels import Labels
from ci_toolkit.registry.select import in_suite, of_one_backend, why_skipped


class Targets(Struct, frozen=True, kw_only=True):
    suites: Sequence[str] = ()
    #: Each is FILE or FILE::TEST.
    files: Sequence[str] = ()
    backend: str | None = None
    nightly: bool = False
    with_nightly: bool = False
    labels: Labels | None = None
    strict: bool = False
    #: Gives the backend for a file that nothing gives one.
    usual_backend: Callable[[], str] = lambda: "cuda"


class SuiteFiles(Struct, frozen=True):
    name: str
    by_id: dict[str, Registration]
    #: Files whose rerun command must name the suite and backend.
    ambiguous: set[str]
    notes: tuple[str, ...]
    #: For a file of which only some tests were named, their names.
    tests: dict[str, tuple[str, ...]] = {}
    #: How often each file is in `by_id`.
    times: int = 1
    warnings: tuple[str, ...] = ()
    #: Why no file is left, if the labels have left none.
    why_none: str = ""
    #: Files were named, or labels have left some out.
    narrowed: bool = False

    def repeated(self, times: int) -> "SuiteFiles":
        copies = {f"{id}#{n + 1}": r for id, r in self.by_id.items() for n in range(times)}
        return replace(self, by_id=copies, times=times) if times > 1 else self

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
    if targets.nightly and targets.with_nightly:
        raise InputError("give --nightly for the nightly files alone, or --with-nightly, not both.")
    named: dict[str, list[str]] = {}
    for path, _, test in (target.partition("::") for target in targets.files):
        named.setdefault(_relative(path, config.root), []).append(test)
    if named:
        everything = with_durations(scan_files(config.root, named).checked(), config)
        if bare := sorted(named.keys() - {r.file for r in everything}):
            everything += _without_marker(bare, config, targets, notes)
        picked = [r for file in named for r in _of_file(file, everything, config, targets)]
    else:
        registry = config.settings.registry
        everything = scan_configured(config).checked(targets.strict or registry.strict)
        suites = dict.fromkeys(in_suite(everything, name)[0].suite for name in targets.suites)
        picked = [
            r for suite in suites for r in _of_suite(suite, everything, config, targets, notes)
        ]
    name = "+".join(dict.fromkeys(r.suite for r in picked if r.suite)) or "files"
    warnings, why_none, unlabelled = [], "", picked
    if (labels := targets.labels) and not named:
        warnings = labels.check(everything)
        picked = labels.select(picked)
        why_none = "" if picked else labels.why_none(name, unlabelled)
        if picked and (left_out := len(unlabelled) - len(picked)):
            notes.append(f"{name}: left out {left_out} file(s) whose labels were not asked for")
    times_picked = Counter(r.file for r in picked)
    by_id = {r.file if times_picked[r.file] == 1 else f"{r.file}@{r.suite}": r for r in picked}
    ambiguous = {file for file, count in Counter(r.file for r in everything).items() if count > 1}
    ambiguous |= {
        r.file for r in picked if named and not r.spans and (targets.suites or targets.backend)
    }
    tests = {file: tuple(dict.fromkeys(own)) for file, own in named.items() if all(own)}
    narrowed = bool(named) or len(picked) < len(unlabelled)
    return SuiteFiles(
        name, by_id, ambiguous, tuple(notes), tests, 1, tuple(warnings), why_none, narrowed
    )


def _without_marker(
    files: Sequence[str], config: Config, targets: Targets, notes: list[str]
) -> list[Registration]:
    """A file that is in no suite runs under the settings of the one named, or the defaults."""
    known = scan_configured(config).registrations
    found = [r for r in known if r.file in files and r.suite in (targets.suites or [r.suite])]
    for file in sorted(set(files) - {r.file for r in found}):
        name = targets.suites[0] if targets.suites else ""
        if name and name not in config.settings.suites:
            name = in_suite(known, name)[0].suite
        suite = config.settings.suite(name)
        backend = (
            targets.backend
            or backend_of(name, suite, known if name else ())
            or targets.usual_backend()
        )
        found.append(unmarked(file, name, suite, backend))
        settings = f"the settings of {name}" if name else "the defaults"
        notes.append(f"{file} is not registered, so it runs under {settings}, on {backend}")
    return found


def _of_suite(
    name: str, everything: list[Registration], config: Config, targets: Targets, notes: list[str]
) -> list[Registration]:
    """One suite's registrations. A choice that holds no file is an error, never an empty run."""
    suite = config.settings.suite(name)
    nightly = targets.nightly or suite.nightly
    backend = targets.backend or suite.backend
    members = of_one_backend(in_suite(everything, name), backend, f"suite {name!r}")
    chosen = [r for r in members if targets.with_nightly or r.nightly == nightly]
    if not chosen:
        kind, fix = ("no nightly file", "Drop") if nightly else ("only nightly files", "Add")
        raise InputError(f"suite {name!r} has {kind}. {fix} --nightly.")
    if left_out := len(members) - len(chosen):
        kind = "that are not nightly" if nightly else "that run only with --nightly"
        notes.append(f"{name}: left out {left_out} file(s) {kind}")
    return chosen


def _of_file(
    file: str, everything: list[Registration], config: Config, targets: Targets
) -> list[Registration]:
    own = [r for r in everything if r.file == file]
    asked = {spelling for name in targets.suites for spelling in (name, name.replace("_", "-"))}
    if not (inside := [r for r in own if not asked or r.suite in asked]):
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
