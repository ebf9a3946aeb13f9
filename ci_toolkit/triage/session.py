"""One triage: it settles which code and devices were tested, and inquires into each failure."""

import os
import socket
from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from ci_toolkit.devices.pools import DevicePools
from ci_toolkit.devices.vendors import models_of
from ci_toolkit.model.config import Config
from ci_toolkit.model.errors import InputError
from ci_toolkit.model.result import Run, device_label
from ci_toolkit.repo.git import git, head_commit
from ci_toolkit.repo.revision import is_commit, revision_of
from ci_toolkit.rules.bad_devices import BadDevices
from ci_toolkit.triage.commits import GitCommits
from ci_toolkit.triage.copy import Copy
from ci_toolkit.triage.experiments import Experiments
from ci_toolkit.triage.findings import Setting, TriageFinding
from ci_toolkit.triage.inquiry import FailedTest, Inquiry
from ci_toolkit.triage.subjects import Subject, subjects_of


class Request(NamedTuple):
    run: Run
    results: Path
    base: str | None
    device_ids: str | None
    out: Path
    seconds: float


def triage(
    request: Request, config: Config, say: Callable[[str], None]
) -> Generator[TriageFinding, None, None]:
    root, subjects = config.root, list(subjects_of(request.run, request.results))
    if not subjects:
        return
    tested, commits = _tested_code(request, config)
    top = git(root, "rev-parse", "--show-toplevel")
    culprits: list[str] = []
    with TemporaryDirectory(prefix="ci-triage-", ignore_cleanup_errors=True) as folder:
        scratch = Path(folder).resolve()
        copy = Copy(config, Path(top.removesuffix("\n")), scratch) if top else None
        experiments = Experiments(root, copy, scratch, request.out, request.seconds)

        def show(text: str) -> None:
            say(f"  {experiments.count:>3}  {text}")

        for number, subject in enumerate(subjects, 1):
            say(f"[{number}/{len(subjects)}] {subject.test}")
            failure = _failure(subject, tested, request, config)
            if isinstance(failure, str):
                yield TriageFinding(test=subject.test, cause="unknown", evidence=[failure])
                continue
            experiments.begin(subject, subjects[number:])
            run = partial(experiments.run, subject)
            finding = Inquiry(failure, run, commits, show, culprits).conclude()
            culprits += filter(None, [finding.commit])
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


def _failure(
    subject: Subject, tested: str | None, request: Request, config: Config
) -> FailedTest | str:
    """Or else why no experiment can be made."""
    if not subject.command:
        return f"it cannot be run by itself. Its reason was: {subject.result.reason}"
    backend, width = subject.result.backend, len(subject.devices)
    own = elsewhere = tuple[str, ...]()
    if width:
        is_here = subject.host == socket.gethostname()
        given = request.device_ids or (subject.command.value_of("--devices") if is_here else None)
        pool = DevicePools(given, os.environ, False, config.settings).found(backend)
        if not pool or len(pool.devices) < width:
            return f"it failed on {width} {backend} device(s), which this host does not have"
        models = models_of(pool)
        own = subject.devices if models.keys() >= {*subject.devices} else tuple(models)[:width]
        elsewhere = BadDevices[None](backend, models, pool.aligned).other_than(own) or ()
    label = partial(device_label, backend)
    return FailedTest(subject.test, Setting(tested, own), tuple(subject.before), elsewhere, label)
