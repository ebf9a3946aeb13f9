"""Runs one test in one setting, through the toolkit's own command, and says how that went."""

import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ci_toolkit.caches.table import CACHES
from ci_toolkit.history.outcomes import name_of
from ci_toolkit.kinds.lanes.spread.rerun import REPLAY_SUFFIX, write_replay
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.result import Cause, Result, Run, Status
from ci_toolkit.model.test_ids import file_of
from ci_toolkit.parsers.results import load_run
from ci_toolkit.repo.git import git
from ci_toolkit.rules.signature import signature_of
from ci_toolkit.triage.copy import Copy
from ci_toolkit.triage.findings import Seen, Setting, Untrusted
from ci_toolkit.triage.subjects import Subject

#: An experiment is no part of the CI job that may have started the triage.
_NOT_PASSED_ON = ("GITHUB_STEP_SUMMARY", "GITHUB_OUTPUT", "CI_TOOLKIT_BASE_RESULTS")
#: A run at another commit has hung if it takes this many times as long as any before it, and more.
_HUNG_TIMES, _HUNG_SECONDS = 10, 120


class Experiments:
    def __init__(
        self, root: Path, copy: Copy | None, scratch: Path, out: Path, seconds: float
    ) -> None:
        """`copy` is None outside git. `seconds` is the time for all runs together."""
        self._root, self._copy, self._scratch, self._out = root, copy, scratch, out
        self._deadline, self._seconds = time.monotonic() + seconds, seconds
        self._longest: dict[str, float] = {}
        self.count = 0

    def run(self, subject: Subject, setting: Setting) -> Seen:
        """It raises Untrusted when the time is up, or if the run did not use the commit's code."""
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
        seen = _seen_in(folder, subject) if self._ran(subject, setting, root, env, folder) else None
        if copy and setting.commit and seen not in (None, Seen.NO_OUTCOME):
            copy.check_origins(needs_python=not subject.result.example)
        return seen or Seen.NO_OUTCOME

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
            "PYTEST_ADDOPTS": f"{os.environ.get('PYTEST_ADDOPTS', '')} {self._elsewhere(folder)}",
        }
        folder.mkdir(parents=True, exist_ok=True)
        words = [*_toolkit(), *_words(subject, setting, root, folder)]
        cwd = root / subject.command.folder if subject.command.ours[0] == "pytest" else root
        began, longest = time.monotonic(), self._longest.get(subject.test)
        limit = self._deadline - began
        if setting.commit and longest:
            limit = min(limit, _HUNG_TIMES * longest + _HUNG_SECONDS)
        try:
            if limit > 0 and cwd.is_dir():
                with _started(
                    words, cwd, inherited | subject.command.env | own | env, folder
                ) as run:
                    run.wait(limit)
                self._longest[subject.test] = max(longest or 0, time.monotonic() - began)
                return True
        except subprocess.TimeoutExpired:
            pass
        if time.monotonic() >= self._deadline:
            raise Untrusted(f"the {self._seconds:g} s for this triage are used up (--timeout)")
        return False

    def _own_caches(self, commit: str) -> dict[str, str]:
        """A stale entry would put another commit's code into the run."""
        salted = (cache for cache in CACHES if cache.salted_by)
        return {c.salted_by: str(self._scratch / f"{c.name}-{commit}") for c in salted}

    def _elsewhere(self, folder: Path) -> str:
        return shlex.join(["-o", f"cache_dir={self._scratch / 'pytest' / folder.name}"])


def _toolkit() -> list[str]:
    """It is started as this command was, since that decides which Python runs pytest."""
    on_path = shutil.which("ci-toolkit") == sys.argv[0]
    return [sys.argv[0]] if on_path else [sys.executable, "-P", "-m", "ci_toolkit"]


@contextmanager
def _started(
    words: list[str], cwd: Path, env: dict[str, str], folder: Path
) -> Iterator["subprocess.Popen[bytes]"]:
    with (folder / "console.log").open("wb") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        process = subprocess.Popen(words, cwd=cwd, env=env, **streams)  # type: ignore[call-overload]
        try:
            yield process
        finally:
            process.terminate()  # It ends its own tests before it exits.
            process.wait()


def _words(subject: Subject, setting: Setting, root: Path, folder: Path) -> list[str]:
    assert subject.command
    _, (kind, *ours), theirs, cwd = subject.command
    flags = ["--reuse", "off", "--out", str(folder)]
    flags += ["--devices", ",".join(setting.devices)] if setting.devices else []
    flags += ["--no-compile-cache"] if setting.commit else []
    if kind == "pipeline":
        return [kind, *ours, *flags]
    tests = [*(setting.after or ()), subject.test]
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
    # A report of one test would replace the user's, and its coverage would miss any limit.
    own = ["--maxfail=0", f"--junitxml={folder / 'pytest.xml'}"]
    own += ["--no-cov"] if any(word.startswith("--cov") for word in theirs) else []
    return [kind, *ours, *flags, "--", *theirs, *own, *files]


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
    elif not cases and results and all(map(_lacks_the_test, results)):
        return Seen.ABSENT
    return Seen.OTHER_FAILURE if signatures else Seen.NO_OUTCOME


def _lacks_the_test(result: Result) -> bool:
    return result.status is Status.EMPTY or result.cause is Cause.DESELECTED
