"""One triage: it settles which code and devices were tested, and inquires into each failure."""

import os
import socket
from collections.abc import Callable, Generator, Sequence
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from ci_toolkit.devices.pools import DevicePools
from ci_toolkit.devices.vendors import models_of
from ci_toolkit.model.config import Config
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.grouping import grouped
from ci_toolkit.model.job import Pool
from ci_toolkit.model.result import Run, device_label
from ci_toolkit.repo.git import git, head_commit
from ci_toolkit.repo.revision import is_commit, revision_of
from ci_toolkit.rules.bad_devices import BadDevices
from ci_toolkit.triage.commits import GitCommits
from ci_toolkit.triage.copy import Copy
from ci_toolkit.triage.experiments import Experiments
from ci_toolkit.triage.findings import Setting, TriageFinding, Untrusted
from ci_toolkit.triage.inquiry import FailedTest, Inquiry
from ci_toolkit.triage.packages import Packages
from ci_toolkit.triage.subjects import Subject, subjects_of


class Request(NamedTuple):
    run: Run
    results: Path
    #: The failures to look into. Empty for all.
    tests: Sequence[str]
    base: str | None
    device_ids: str | None
    out: Path
    seconds: float


def triage(
    request: Request, config: Config, say: Callable[[str], None]
) -> Generator[TriageFinding, None, None]:
    root = config.root
    if not (subjects := subjects_of(request.run, request.results, request.tests, root)):
        return
    tested, commits = _tested_code(request, config)
    top = git(root, "rev-parse", "--show-toplevel")
    by_suite = grouped((one for one in subjects if one.command), lambda one: one.result.suite)
    obstacles = {name: Packages(config, own[0]).obstacle for name, own in by_suite.items()}
    for why in dict.fromkeys(filter(None, (one or commits.obstacle for one in obstacles.values()))):
        say(f"no other commit can be tried: {why}.")
    alike, pools = (
        grouped(subjects, lambda one: (one.result.suite, one.devices)),
        cache(partial(_pool, config)),
    )
    culprits: list[str] = []
    #: A test that has shared another's runs must ask for the same ones.
    suspects: dict[tuple[str, str], Sequence[str]] = {}
    with TemporaryDirectory(prefix="ci-triage-", ignore_cleanup_errors=True) as folder:
        scratch = Path(folder).resolve()
        copy = Copy(config, Path(top.removesuffix("\n")), scratch) if top else None
        experiments = Experiments(config, tested, copy, scratch, request.out, request.seconds)
        shown = 0

        def show(text: str) -> None:
            nonlocal shown
            if shown < (shown := experiments.count):
                say(f"  {shown:>3}  {text}")

        for number, subject in enumerate(subjects, 1):
            try:
                experiments.check_time()
                failure = _failure(subject, tested, request.device_ids, pools)
            except Untrusted as why:
                yield TriageFinding(test=subject.test, cause="unknown", evidence=[str(why)])
                continue
            say(f"[{number}/{len(subjects)}] {subject.test}")
            own = suspects.get(subject.key, tuple(culprits))
            suspects |= {
                one.key: own
                for one in experiments.begin(subject, alike[subject.result.suite, subject.devices])
            }
            failure = failure._replace(obstacle=obstacles[subject.result.suite])
            run = partial(experiments.run, subject)
            finding = Inquiry(failure, run, commits, show, own).conclude()
            culprits += (
                [finding.commit] if finding.commit and finding.commit not in culprits else []
            )
            yield finding


def _tested_code(request: Request, config: Config) -> tuple[str | None, GitCommits]:
    """The commit to repeat the failures at, or None for the checkout; and the commits before it."""
    root, run = config.root, request.run
    head, is_clean = head_commit(root), revision_of(root, os.environ, request.out).clean
    tested = None
    # What a run of a changed checkout has tested is kept nowhere else.
    if run.clean and is_commit(run.commit) and not (is_clean and head == run.commit):
        if git(root, "cat-file", "-e", f"{run.commit}^{{commit}}") is None:
            raise InputError(
                f"these results are of the commit {run.commit}, which this repository lacks. "
                f"Fetch it: git fetch origin {run.commit}"
            )
        tested = head = run.commit
    is_dirty = not (tested or is_clean)
    return tested, GitCommits(root, head, is_dirty, request.base, config.settings.workflow.branches)


def _pool(config: Config, backend: str, ids: str | None) -> Pool | None:
    return DevicePools(ids, os.environ, False, config.settings).found(backend)


def _failure(
    subject: Subject,
    tested: str | None,
    device_ids: str | None,
    pools: Callable[[str, str | None], Pool | None],
) -> FailedTest:
    """It raises Untrusted if no experiment can be made."""
    if not subject.command:
        raise Untrusted(f"it cannot be run by itself. Its reason was: {subject.result.reason}")
    backend, width = subject.result.backend, len(subject.devices)
    own = elsewhere = tuple[str, ...]()
    if width:
        is_here = subject.host == socket.gethostname()
        given = device_ids or (subject.command.value_of("--devices") if is_here else None)
        if not (pool := pools(backend, given)) or len(pool.devices) < width:
            raise Untrusted(f"it failed on {width} {backend} device(s), which this host lacks")
        models = models_of(pool)
        own = subject.devices if models.keys() >= {*subject.devices} else tuple(models)[:width]
        elsewhere = BadDevices[None](backend, models, pool.aligned).other_than(own) or ()
    alone, label = Setting(tested, own), partial(device_label, backend)
    return FailedTest(subject.test, subject.message, alone, subject.before, elsewhere, label)
