"""Notes about red runs that the history's rows cannot tell `--failed` about.

A run may fail outside its tests, or the history may be too busy or too damaged to take it. Each
note is a small file beside the history, so that writing it waits for no lock.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ci_toolkit.model.errors import HostError
from ci_toolkit.model.result import Cause, Run, Status
from ci_toolkit.repo.writing import write_whole

FORMAT = 1


class Doubt(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    #: The suites, lane or pipeline of the run. With none, it is about all but those in `cleared`.
    suites: tuple[str, ...] = ()
    cleared: tuple[str, ...] = ()
    #: The path of each file or cell that it ran. It is empty if the run never came so far.
    jobs: dict[str, str] = {}
    #: What selected a spread lane's tests.
    selection: str | None = None

    def is_about(self, suite: str) -> bool:
        return suite in self.suites if self.suites else suite not in self.cleared


class Doubts:
    def __init__(self, history: Path) -> None:
        self._folder = history.with_name(f"{history.name}.doubts")

    def about(self, suites: Collection[str]) -> list[Doubt]:
        return [doubt for doubt in self._read().values() if any(map(doubt.is_about, suites))]

    def note(self, run: Run) -> None:
        self._write(self._path_of(run), doubt_of(run))

    def note_loss(self) -> None:
        """All that the history knew is gone."""
        self._write(self._folder / "damaged.json", Doubt())

    def settle(self, run: Run, is_recorded: bool, exists: Callable[[str], bool]) -> None:
        """At the end of a run. A doubt goes once all of its jobs have run together again."""
        own, earlier = doubt_of(run), self._read()
        if earlier.pop(self._path_of(run), None):
            _remove(self._path_of(run))
        if not run.passed and (has_failed_outside_tests(run) or not is_recorded):
            if own not in earlier.values():
                self.note(run)
        elif not any(r.status is Status.CANCELLED for r in run.results):
            for path, doubt in earlier.items():
                suites = list(filter(doubt.is_about, own.suites))
                if suites and _has_repeated(run, doubt, exists):
                    self._clear(path, doubt, suites)

    def _clear(self, path: Path, doubt: Doubt, suites: list[str]) -> None:
        if not doubt.suites:
            self._write(path, replace(doubt, cleared=(*doubt.cleared, *suites)))
        elif others := tuple(suite for suite in doubt.suites if suite not in suites):
            self._write(path, replace(doubt, suites=others))
        else:
            _remove(path)

    def _path_of(self, run: Run) -> Path:
        return self._folder / f"{run.run_id}.json"

    def _read(self) -> dict[Path, Doubt]:
        found = {}
        with suppress(OSError):
            for path in self._folder.glob("*.json"):
                found[path] = Doubt()  # A note that cannot be read may have been about anything.
                with suppress(msgspec.DecodeError, UnicodeError):
                    doubt = msgspec.json.decode(path.read_bytes(), type=Doubt)
                    if doubt.format == FORMAT:
                        found[path] = doubt
        return found

    def _write(self, path: Path, doubt: Doubt) -> None:
        with suppress(HostError):  # The history's own warning has named the cause.
            write_whole(path, msgspec.json.encode(doubt))


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def has_failed_outside_tests(run: Run) -> bool:
    """Whether running only its failed jobs or tests again could pass, and leave it unexplained."""
    if run.cause in (Cause.NO_DEVICE, Cause.SKIPPED_ITSELF):
        return True
    if run.kind == "lane" and any(
        r.status.at_fault and not (r.by_test or r.complete) for r in run.results
    ):
        return True
    is_cut_short = not run.finished or run.cause in (Cause.SIGNAL, Cause.WRONG_USAGE)
    return not (run.passed or is_cut_short) and all(r.status.green for r in run.results)


def doubt_of(run: Run) -> Doubt:
    is_known = [r for r in run.results if r.by_test or run.kind != "lane"]
    return Doubt(
        suites=tuple(sorted({result.suite for result in run.results})) or (run.name,),
        jobs={result.id: result.file or result.example or "." for result in is_known},
        selection=f"{run.part} {run.pytest.selection}" if run.pytest else None,
    )


def _has_repeated(run: Run, doubt: Doubt, exists: Callable[[str], bool]) -> bool:
    if doubt.selection is not None and doubt.selection == doubt_of(run).selection:
        return True
    if not any(result.steps or result.status is Status.REUSED for result in run.results):
        return False
    if not doubt.jobs:
        return not run.narrowed
    whole = {r.id for r in run.results if not r.narrowed and r.status is not Status.REUSED}
    # A file may have left its suite since.
    is_all = run.kind == "suite" and run.part == "1/1" and not run.narrowed
    return is_all or all(id in whole or not exists(path) for id, path in doubt.jobs.items())
