"""Runs one test in one setting, through the toolkit's own command, and says how that went."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate, islice
from pathlib import Path

from ci_toolkit.caches.table import CACHES
from ci_toolkit.history.outcomes import name_of
from ci_toolkit.inside import ASIDE_VARIABLE
from ci_toolkit.inside.keeping.libc import end_with_parent
from ci_toolkit.model.config import Config
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.result import Cause, Result, Run, Status
from ci_toolkit.model.test_ids import file_of
from ci_toolkit.parsers.results import load_run
from ci_toolkit.rules.signature import is_same_signature, signature_of_case
from ci_toolkit.runner.mask import split_with_secrets
from ci_toolkit.triage.copy import Copy
from ci_toolkit.triage.findings import EDITS, Outcome, OutOfTime, Seen, Setting, Untrusted
from ci_toolkit.triage.packages import Packages
from ci_toolkit.triage.renames import Renames
from ci_toolkit.triage.subjects import Subject
from ci_toolkit.workers.rerun import REPLAY_SUFFIX, write_replay

#: An experiment is no part of the CI job that may have started the triage.
_NOT_PASSED_ON = ("GITHUB_STEP_SUMMARY", "GITHUB_OUTPUT", "CI_TOOLKIT_BASE_RESULTS")
#: A run at another commit has hung if it takes this many times as long as any before it, and more.
_HUNG_TIMES, _HUNG_SECONDS = 10, 120
#: Riders put off the first answer, so there are only so many, which take only so long together.
_MOST_RIDERS, _RIDERS_SECONDS = 50, 10


class Experiments:
    def __init__(
        self,
        config: Config,
        tested: str | None,
        copy: Copy | None,
        scratch: Path,
        out: Path,
        seconds: float,
    ) -> None:
        """`copy` is None outside git. `seconds` is the time for all runs together."""
        self._config, self._copy, self._scratch, self._out = config, copy, scratch, out
        self._renames = Renames(config.root, tested)
        self._deadline, self._seconds = time.monotonic() + seconds, seconds
        self._longest: dict[tuple[str, str], float] = {}
        #: The failures that run after the present one in its runs, and the outcomes that each has
        #: had in that way. One that has ever differed from the first has none.
        self._riders: list[Subject] = []
        self._shared: dict[tuple[str, str], dict[Setting, list[Outcome]]] = {}
        self.count = 0

    def begin(self, subject: Subject, alike: Iterable[Subject]) -> list[Subject]:
        """Quick tests share their runs, to save starts. It returns those that will."""
        is_lane = subject.command and subject.command.ours[0] != "run"
        others = (
            other
            for other in alike
            if (is_lane or other.result is subject.result) and "::" in other.test
            if not (other is subject or other.key in self._longest or other.key in self._shared)
        )
        is_first = subject.key not in self._shared and "::" in subject.test
        first = list(islice(others, _MOST_RIDERS if is_first else 0))
        totals = zip(first, accumulate(other.seconds for other in first), strict=True)
        self._riders = [other for other, seconds in totals if seconds <= _RIDERS_SECONDS]
        self._shared |= {rider.key: {} for rider in self._riders}
        return list(self._riders)

    def check_time(self) -> None:
        if time.monotonic() >= self._deadline:
            raise OutOfTime(f"the {self._seconds:g} s for this triage are used up (--timeout)")

    def run(self, subject: Subject, setting: Setting) -> Outcome:
        """It raises Untrusted when the time is up, or if the run did not use the commit's code.

        A test's first run is always its own, since the others may be what makes it fail.
        """
        had = self._shared.get(subject.key, {}).get(setting)
        if had and subject.key in self._longest:
            return had.pop()
        outcome = self._run(subject, setting)
        if had and outcome.seen is not had[0].seen:
            del self._shared[subject.key]
        return outcome

    def _run(self, subject: Subject, setting: Setting) -> Outcome:
        self.check_time()
        root, env, copy, commit = self._config.root, {}, self._copy, setting.commit
        if not (named := self._as_at(commit, subject)):
            return Outcome(Seen.ABSENT)
        if commit:
            assert copy
            packages = Packages(self._config, subject)
            if packages.obstacle:
                raise Untrusted(packages.obstacle)
            if commit != EDITS and not packages.fit(commit):
                return Outcome(Seen.OTHER_PACKAGES)
            try:
                root, env = copy.root, copy.go_to(commit, subject)
            except InputError:
                return Outcome(Seen.NO_OUTCOME)
            env |= self._own_caches(commit) | packages.variables
        self.count += 1
        folder, riders = self._out / f"{self.count:03}", self._riding(subject, setting)
        words = _words(named, setting, [rider.test for rider in riders], root, folder)
        if not self._ran(named, setting, words, root, env, folder):
            return Outcome(Seen.NO_OUTCOME)
        results = _results_in(folder)
        outcome = _outcome_of(named, results)
        if copy and commit and outcome.seen is not Seen.NO_OUTCOME:
            copy.check_origins(needs_python=not subject.result.example)
        for rider in riders:
            if (own := _outcome_of(rider, results)).seen is outcome.seen:
                self._shared[rider.key].setdefault(setting, []).append(own)
            else:
                self._riders = [other for other in self._riders if other.key != rider.key]
                del self._shared[rider.key]
        return outcome

    def _as_at(self, commit: str | None, subject: Subject) -> Subject | None:
        """With the id that it had at the commit. None if its file did not exist."""
        if not commit or commit == EDITS:
            return subject
        if "::" in subject.test and not subject.result.example:
            test = self._renames.test_at(commit, subject.test)
            return subject._replace(test=test) if test else None
        path = self._renames.path_at(commit, subject.path)
        return subject if path == subject.path else subject._replace(test=path) if path else None

    def _riding(self, subject: Subject, setting: Setting) -> list[Subject]:
        """In the checkout, no other file is imported, since that may be what makes it fail."""
        riders = self._riders if setting.after is None else []
        near = (one for one in riders if setting.commit or one.path == subject.path)
        return list(filter(None, (self._as_at(setting.commit, rider) for rider in near)))

    def _ran(
        self,
        subject: Subject,
        setting: Setting,
        words: list[str],
        root: Path,
        env: dict[str, str],
        folder: Path,
    ) -> bool:
        command = subject.command
        assert command
        inherited = {k: v for k, v in os.environ.items() if k not in _NOT_PASSED_ON}
        seed = dict(word.split("=", 1) for word in command.start if "PYTHONHASHSEED=" in word)
        own = {
            "CI_TOOLKIT_HISTORY": str(self._scratch / "history.sqlite"),
            "CI_TOOLKIT_PASSES": str(self._scratch / "passes"),
            "PYTHONDONTWRITEBYTECODE": "1",
            "COVERAGE_FILE": str(self._scratch / "coverage"),
            "TESTMON_DATAFILE": str(self._scratch / f"testmon-{folder.name}"),
            ASIDE_VARIABLE: str(self._scratch / "pytest" / folder.name),
        }
        folder.mkdir(parents=True, exist_ok=True)
        cwd = root / (command.folder or ".") if command.ours[0] == "pytest" else root
        began, longest = time.monotonic(), self._longest.get(subject.key)
        limit = self._deadline - began
        if setting.commit and longest:
            limit = min(limit, _HUNG_TIMES * longest + _HUNG_SECONDS)
        env, words = inherited | seed | own | env, [*_toolkit(), *words]
        if limit > 0 and cwd.is_dir() and _ends_within(limit, words, cwd, env, folder):
            self._longest[subject.key] = max(longest or 0, time.monotonic() - began)
            return True
        self.check_time()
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
    quoted, cwd = (subject.command.ours, subject.command.theirs), subject.command.folder or "."
    (kind, *ours), theirs = (split_with_secrets(" ".join(words)) for words in quoted)
    flags = ["--reuse", "off", "--out", str(folder)]
    flags += ["--devices", ",".join(setting.devices)] if setting.devices else []
    flags += ["--no-compile-cache"] if setting.commit else []
    if kind == "pipeline":
        return [kind, *ours, *flags]
    tests = [*(setting.after or ()), subject.test, *riders]
    if kind == "run":
        targets = [subject.path] if "::" not in subject.test else tests
        return [kind, *targets, *ours, *flags, "--no-enable-retry", "--", *theirs]
    write_replay(replay := folder / f"tests{REPLAY_SUFFIX}", tests)
    flags += ["--failed-from", str(replay), *(["--spread"] if kind == "lane" else [])]
    flags += ["--devices-per-worker", str(len(setting.devices))] if setting.devices else []
    names = dict.fromkeys(
        map(file_of, tests if setting.after is None else [*subject.before(), *tests])
    )
    files = [os.path.relpath(root / name, root / cwd) for name in names if (root / name).exists()]
    theirs += ["--maxfail=0", *["--continue-on-collection-errors"] * (len(files) > 1)]
    return [kind, *ours, *flags, "--", *theirs, *files]


def _results_in(folder: Path) -> Sequence[Result]:
    try:
        return load_run(folder, Run).results
    except (InputError, OSError):
        return ()


def _outcome_of(subject: Subject, everything: Sequence[Result]) -> Outcome:
    # Among several files, only the test's own can tell whether it is absent.
    results = [one for one in everything if one.by_test and one.file == subject.path] or everything
    cases = [
        case
        for result in results
        for case in (result.reported_cases() if result.status.at_fault else result.cases)
        if name_of(case, result) == subject.test
    ]
    failing = [case for case in cases if case.failing]
    for case in failing:
        if is_same_signature(signature_of_case(case), subject.signature):
            return Outcome(Seen.FAILURE, case.message)
    if any(case.status == "passed" for case in cases) and not failing:
        return Outcome(Seen.PASS)
    if "::" not in subject.test:  # It was the whole file or cell that failed.
        if any(result.status.succeeded for result in results):
            return Outcome(Seen.PASS)
    elif not cases and results and all(_lacks(result, subject.test) for result in results):
        return Outcome(Seen.ABSENT)
    return Outcome(Seen.OTHER_FAILURE if failing else Seen.NO_OUTCOME)


def _lacks(result: Result, test: str) -> bool:
    """Other tests may have run, but neither its file nor its class may have failed or skipped."""
    if result.status is Status.EMPTY or result.cause is Cause.DESELECTED:
        return True
    is_covered = any(test.startswith(f"{case.test}::") for case in result.cases)
    has_ended = result.cause in (None, Cause.TESTS_FAILED) and test not in result.unrun
    return has_ended and bool(result.cases) and not is_covered
