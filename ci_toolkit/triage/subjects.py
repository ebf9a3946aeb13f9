"""The failures of a run, each with the command that runs it again."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from ci_toolkit.history.outcomes import name_of
from ci_toolkit.model.errors import InputError, nearest
from ci_toolkit.model.grouping import grouped
from ci_toolkit.model.result import Case, Result, Run
from ci_toolkit.model.test_ids import file_of, without_copy
from ci_toolkit.repo.paths import shown, slug
from ci_toolkit.rules.rerun_command import RerunCommand, rerun_command_of
from ci_toolkit.rules.signature import shape_of, signature_of_case
from ci_toolkit.workers.rerun import REPLAY_SUFFIX, read_replay


class Subject(NamedTuple):
    #: It stays the same at a commit where the test has another name.
    key: tuple[str, str]
    test: str
    signature: str
    message: str
    seconds: float
    result: Result
    host: str
    #: The ids of the devices on which it failed.
    devices: tuple[str, ...]
    #: Gives the tests that ran before it in its process, in order. They may be all of the run's.
    before: Callable[[], Sequence[str]]
    #: None if it cannot be run again by itself.
    command: RerunCommand | None

    @property
    def path(self) -> str:
        if self.test == self.result.id:
            return self.result.example or self.result.file
        return self.result.example or file_of(self.test)


def subjects_of(run: Run, folder: Path, names: Sequence[str], root: Path) -> list[Subject]:
    """Those that `names` choose, or all. One of each kind comes first, since time may run out."""
    found = list(_failures(run, folder))
    chosen = {one.key for name in names for one in _named(name, found, root)}
    kinds = grouped(
        (one for one in found if not names or one.key in chosen), lambda s: shape_of(s.message)
    )
    return [own[0] for own in kinds.values()] + [one for own in kinds.values() for one in own[1:]]


def _named(name: str, subjects: Sequence[Subject], root: Path) -> list[Subject]:
    file, *rest = name.partition("::")
    ids = (name, shown(Path(os.path.abspath(file)), root) + "".join(rest))
    starts = tuple(id + separator for id in ids for separator in ("::", "["))
    if found := [one for one in subjects if f"{one.test}::".startswith(starts)]:
        return found
    hint = nearest(name, (one.test for one in subjects))
    raise InputError(f"{name} is not among the failures of these results. {hint}")


def _failures(run: Run, folder: Path) -> Iterator[Subject]:
    for result in (result for result in run.results if result.status.at_fault):
        cases = {name_of(case, result): case for case in result.reported_cases() if case.red}
        command = rerun_command_of(result)
        for name, case in cases.items():
            label = case.device or result.failed_on
            is_whole_lane = run.kind == "lane" and not (case.test or result.by_test)
            yield Subject(
                key=(result.id, name),
                test=name,
                signature=signature_of_case(case),
                message=case.message,
                seconds=case.duration_s,
                result=result,
                host=result.host or run.host,
                devices=tuple(filter(None, label.rpartition(" ")[2].split(","))),
                before=cache(partial(_before, case, result, run, folder)),
                command=None if is_whole_lane else command,
            )


def _before(case: Case, result: Result, run: Run, folder: Path) -> list[str]:
    """A replay's list ends at its file's first failure. A merged run has none."""
    own = [one.test for one in result.cases if "::" in one.test]
    if case.test not in own:
        return []
    earlier: list[str] = []
    if result.by_test:
        same_run = (other for other in run.results if other.run_id == result.run_id)
        began = sorted((r for r in same_run if r.start_s is not None), key=lambda r: r.start_s or 0)
        files = began[: began.index(result)] if result in began else []
        earlier = [one.test for other in files for one in other.cases if "::" in one.test]
        with suppress(InputError, OSError):
            path = folder / "replay" / f"{slug(result.id)}{REPLAY_SUFFIX}"
            earlier = list(map(without_copy, read_replay(path)))
            # What the list lacks of this file ran on another worker.
            own = own[own.index(earlier[-1]) :] if earlier and earlier[-1] in own else own
    tests = list(dict.fromkeys([*earlier, *own, case.test]))
    return tests[: tests.index(case.test)]
