"""The failures of a run, each with the command that runs it again."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ci_toolkit.history.outcomes import name_of
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.result import Case, Result, Run
from ci_toolkit.model.test_ids import file_of, without_copy
from ci_toolkit.repo.paths import slug
from ci_toolkit.rules.signature import signature_of
from ci_toolkit.runner.mask import split_with_secrets
from ci_toolkit.workers.rerun import REPLAY_SUFFIX, read_replay


class RerunCommand(NamedTuple):
    """A rerun line, without the tests that it names."""

    env: dict[str, str]
    #: From `run`, `pytest`, `lane` or `pipeline` on.
    ours: list[str]
    theirs: list[str]
    #: pytest's folder, named from the root.
    folder: str

    def value_of(self, flag: str) -> str | None:
        return self.ours[self.ours.index(flag) + 1] if flag in self.ours[:-1] else None


class Subject(NamedTuple):
    test: str
    signature: str
    result: Result
    host: str
    #: The ids of the devices on which it failed.
    devices: tuple[str, ...]
    #: The tests that ran before it in its process, in order.
    before: Sequence[str]
    #: None if it cannot be run again by itself.
    command: RerunCommand | None

    @property
    def key(self) -> tuple[str, str]:
        return self.result.id, self.test

    @property
    def path(self) -> str:
        return self.result.example or (file_of(self.test) if "::" in self.test else self.test)


def subjects_of(run: Run, folder: Path) -> Iterator[Subject]:
    for result in (result for result in run.results if result.status.at_fault):
        cases = {name_of(case, result): case for case in result.reported_cases() if case.red}
        for name, case in cases.items():
            label = case.device or result.failed_on
            yield Subject(
                test=name,
                signature=signature_of(case.message),
                result=result,
                host=result.host or run.host,
                devices=tuple(filter(None, label.rpartition(" ")[2].split(","))),
                before=_before(case, result, run, folder),
                command=_command(case, result),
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


def _command(case: Case, result: Result) -> RerunCommand | None:
    try:
        words = split_with_secrets(result.rerun)
        start = words.index("ci-toolkit")
    except ValueError:
        return None
    env = dict(w.split("=", 1) for w in words[:start] if w.startswith("PYTHONHASHSEED="))
    end = words.index("--") if "--" in words else len(words)
    ours, theirs = words[start + 1 : end], words[end + 1 :]
    if ours[:1] in (["run"], ["pipeline"]):
        return RerunCommand(env, [w for w in ours if file_of(w) != result.file], theirs, ".")
    if ours[:1] not in (["pytest"], ["lane"]) or not (case.test or result.by_test):
        return None
    files, folder = {file_of(one.test) for one in result.cases} | {result.file}, "."
    for word in list(theirs):
        path = file_of(word)
        if file := next((f for f in sorted(files) if path and f"/{f}".endswith(f"/{path}")), None):
            theirs.remove(word)
            folder = file.removesuffix(path) or "."
    if "--part" in ours:
        del ours[ours.index("--part") : ours.index("--part") + 2]
    return RerunCommand(env, ours, theirs, os.path.normpath(folder))
