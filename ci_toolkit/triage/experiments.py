"""Runs one test in one setting, through the toolkit's own command, and says how that went."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from functools import partial
from itertools import islice
from pathlib import Path

from ci_toolkit.caches.table import CACHES
from ci_toolkit.history.outcomes import name_of
from ci_toolkit.inside import ASIDE_VARIABLE
from ci_toolkit.inside.keeping.libc import end_with_parent
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.result import Cause, Result, Run, Status
from ci_toolkit.model.test_ids import file_of
from ci_toolkit.parsers.results import load_run
from ci_toolkit.repo.git import git
from ci_toolkit.rules.signature import signature_of
from ci_toolkit.triage.copy import Copy
from ci_toolkit.triage.findings import Seen, Setting, Untrusted
from ci_toolkit.triage.subjects import Subject
from ci_toolkit.workers.rerun import REPLAY_SUFFIX, write_replay

#: An experiment is no part of the CI job that may have started the triage.
_NOT_PASSED_ON = ("GITHUB_STEP_SUMMARY", "GITHUB_OUTPUT", "CI_TOOLKIT_BASE_RESULTS")
#: A run at another commit has hung if it takes this many times as long as any before it, and more.
_HUNG_TIMES, _HUNG_SECONDS = 10, 120
_MOST_RIDERS = 50


class Experiments:
    def __init__(
        self, root: Path, copy: Copy | None, scratch: Path, out: Path, seconds: float
    ) -> None:
        """`copy` is None outside git. `seconds` is the time for all runs together."""
        self._root, self._copy, self._scratch, self._out = root, copy, scratch, out
        self._deadline, self._seconds = time.monotonic() + seconds, seconds
        self._longest: dict[tuple[str, str], float] = {}
        #: The failures that run after the present one in its runs, and the outcomes that each has
        #: had in that way. One that has ever differed from the first has none.
        self._riders: list[Subject] = []
        self._shared: dict[tuple[str, str], dict[Setting, list[Seen]]] = {}
        self.count = 0

    def begin(self, subject: Subject, later: Sequence[Subject]) -> None:
        """Tests of one file that fail alike share their runs, to save starts of the process."""
        alike = (
            other
            for other in later
            if (other.signature, other.devices) == (subject.signature, subject.devices)
            and other.result is subject.result
            and "::" in other.test
        )
        is_first = subject.key not in self._shared and "::" in subject.test
        self._riders = list(islice(alike, _MOST_RIDERS if is_first else 0))
        self._shared |= {rider.key: {} for rider in self._riders}

    def run(self, subject: Subject, setting: Setting) -> Seen:
        """It raises Untrusted when the time is up, or if the run did not use the commit's code.

        A test's first run is always its own, since the others may be what makes it fail.
        """
        had = self._shared.get(subject.key, {}).get(setting)
        if had and subject.key in self._longest:
            return had.pop()
        seen = self._run(subject, setting)
        if had and seen is not had[0]:
            del self._shared[subject.key]
        return seen

    def _run(self, subject: Subject, setting: Setting) -> Seen:
        root, env, copy = self._root, {}, self._copy
        if setting.commit:
            assert copy
            if git(root, "ls-tree", setting.commit, "--", subject.path) == "":
                return Seen.ABSENT
            try:
                root, env = copy.root, copy.go_to(setting.commit, subject)
            except InputError:
                return Seen.NO_OUTCOME
            env |= self._own_caches(setting.commit)
        self.count += 1
        folder = self._out / f"{self.count:03}"
        if not self._ran(subject, setting, root, env, folder):
            return Seen.NO_OUTCOME
        seen = _seen_in(folder, subject)
        if copy and setting.commit and seen is not Seen.NO_OUTCOME:
            copy.check_origins(needs_python=not subject.result.example)
        for rider in self._riding(setting):
            if _seen_in(folder, rider) is seen:
                self._shared[rider.key].setdefault(setting, []).append(seen)
            else:
                self._riders.remove(rider)
                del self._shared[rider.key]
        return seen

    def _riding(self, setting: Setting) -> list[Subject]:
        return list(self._riders) if setting.after is None else []

    def _ran(
        self, subject: Subject, setting: Setting, root: Path, env: dict[str, str], folder: Path
    ) -> bool:
        assert subject.command
        inherited = {k: v for k, v in os.environ.items() if k not in _NOT_PASSED_ON}
        own = {
            "CI_TOOLKIT_HISTORY": str(self._scratch / "history.sqlite"),
            "CI_TOOLKIT_PASSES": str(self._scratch / "passes"),
            "PYTHONDONTWRITEBYTECODE": "1",
            "COVERAGE_FILE": str(self._scratch / "coverage"),
            "TESTMON_DATAFILE": str(self._scratch / f"testmon-{folder.name}"),
            ASIDE_VARIABLE: str(self._scratch / "pytest" / folder.name),
        }
        folder.mkdir(parents=True, exist_ok=True)
        riders = [rider.test for rider in self._riding(setting)]
        words = [*_toolkit(), *_words(subject, setting, riders, root, folder)]
        cwd = root / subject.command.folder if subject.command.ours[0] == "pytest" else root
        began, longest = time.monotonic(), self._longest.get(subject.key)
        limit = self._deadline - began
        if setting.commit and longest:
            limit = min(limit, _HUNG_TIMES * longest + _HUNG_SECONDS)
        env = inherited | subject.command.env | own | env
        if limit > 0 and cwd.is_dir() and _ends_within(limit, words, cwd, env, folder):
            self._longest[subject.key] = max(longest or 0, time.monotonic() - began)
            return True
        if time.monotonic() >= self._deadline:
            raise Untrusted(f"the {self._seconds:g} s for this triage are used up (--timeout)")
        return False

    def _own_caches(self, commit: str) -> dict[str, str]:
        """A stale entry would put another commit's code into the run."""
        salted = (cache for cache in CACHES if cache.salted_by)
        return {c.variable: str(self._scratch / f"{c.name}-{commit}") for c in salted}


def _toolkit() -> list[str]:
    """It is started as this command was, since that decides which Python runs pytest."""
    on_path = shutil.which("ci-toolkit") == sys.argv[0]
    return [sys.argv[0]] if on_path else [sys.executable, "-P", "-m", "ci_toolkit"]


def _ends_within(
    limit: float, words: list[str], cwd: Path, env: dict[str, str], folder: Path
) -> bool:
    with (folder / "console.log").open("wb") as log:
        process = subprocess.Popen(
            words,
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            preexec_fn=partial(end_with_parent, os.getpid()),
        )
        try:
            process.wait(limit)
            return True
        except subprocess.TimeoutExpired:
            return False
        finally:
            process.terminate()  # It ends its own tests before it exits.
            process.wait()


def _words(
    subject: Subject, setting: Setting, riders: Sequence[str], root: Path, folder: Path
) -> list[str]:
    assert subject.command
    _, (kind, *ours), theirs, cwd = subject.command
    flags = ["--reuse", "off", "--out", str(folder)]
    flags += ["--devices", ",".join(setting.devices)] if setting.devices else []
    flags += ["--no-compile-cache"] if setting.commit else []
    if kind == "pipeline":
        return [kind, *ours, *flags]
    tests = [*(setting.after or ()), subject.test, *riders]
    if kind == "run":
        targets = [subject.result.file] if "::" not in subject.test else tests
        return [kind, *targets, *ours, *flags, "--no-enable-retry", "--", *theirs]
    write_replay(replay := folder / f"tests{REPLAY_SUFFIX}", tests)
    flags += ["--failed-from", str(replay), *(["--spread"] if kind == "lane" else [])]
    flags += ["--devices-per-worker", str(len(setting.devices))] if setting.devices else []
    names = dict.fromkeys(
        map(file_of, tests if setting.after is None else [*subject.before, *tests])
    )
    files = [os.path.relpath(root / name, root / cwd) for name in names if (root / name).exists()]
    return [kind, *ours, *flags, "--", *theirs, "--maxfail=0", *files]


def _seen_in(folder: Path, subject: Subject) -> Seen:
    try:
        results = load_run(folder, Run).results
    except (InputError, OSError):
        return Seen.NO_OUTCOME
    cases = [
        case
        for result in results
        for case in (result.reported_cases() if result.status.at_fault else result.cases)
        if name_of(case, result) == subject.test
    ]
    signatures = {signature_of(case.message) for case in cases if case.failing}
    if subject.signature in signatures:
        return Seen.FAILURE
    if any(case.status == "passed" for case in cases) and not signatures:
        return Seen.PASS
    if "::" not in subject.test:  # It was the whole file or cell that failed.
        if any(result.status.succeeded for result in results):
            return Seen.PASS
    elif not cases and results and all(_lacks(result, subject.test) for result in results):
        return Seen.ABSENT
    return Seen.OTHER_FAILURE if signatures else Seen.NO_OUTCOME


def _lacks(result: Result, test: str) -> bool:
    """Other tests may have run, but neither its file nor its class may have failed or skipped."""
    if result.status is Status.EMPTY or result.cause is Cause.DESELECTED:
        return True
    is_covered = any(test.startswith(f"{case.test}::") for case in result.cases)
    has_ended = result.cause in (None, Cause.TESTS_FAILED) and test not in result.unrun
    return has_ended and bool(result.cases) and not is_covered
