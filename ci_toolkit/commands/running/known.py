"""Adds to a run which code it tested, and what earlier runs know about its failures."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from threading import Thread

import msgspec
from msgspec.structs import replace

from ci_toolkit.commands.running.history import history_of
from ci_toolkit.history.outcomes import RunOfTests, summaries
from ci_toolkit.model.config import Config
from ci_toolkit.model.errors import HostError, InputError
from ci_toolkit.model.job import Work
from ci_toolkit.model.result import Run, timestamp
from ci_toolkit.repo.git import git
from ci_toolkit.repo.paths import slug
from ci_toolkit.repo.revision import Revision, ancestors, is_commit, merge_base, revision_of
from ci_toolkit.repo.writing import write_whole

#: A folder with the main branch's newest results, for a runner that has no history of its own.
BASE_VARIABLE = "CI_TOOLKIT_BASE_RESULTS"
_MOST_CARRIED = 10
_WORD = re.compile(r"\w+")


def explaining(work: Work, config: Config, out: Path | None, asks_history: bool = True) -> Work:
    """git is asked at once, before the tests can change the checkout, but nothing waits for it."""
    found: list[Revision] = []
    folder = out.absolute() if out else None
    asking = Thread(target=lambda: found.append(revision_of(config.root, os.environ, folder)))
    asking.start()

    def conclude(run: Run, out: Path, say: Callable[[str], None]) -> Run:
        asking.join()
        run = replace(run, **found[0]._asdict()) if found else run
        run = work.conclude(run, out, say) if work.conclude else run
        return with_what_is_known(run, config) if asks_history else run

    return replace(work, conclude=conclude)


def with_what_is_known(run: Run, config: Config) -> Run:
    run = _explained(run, config)
    if (folder := os.environ.get(BASE_VARIABLE)) and not run.pull_request:
        with suppress(HostError):
            path = Path(folder, f"kept-{slug(run.run_id)}", "results.json")
            write_whole(path, msgspec.json.encode(run))
        for old in sorted(Path(folder).glob("kept-*/results.json"))[:-_MOST_CARRIED]:
            with suppress(OSError):
                old.unlink()
                old.parent.rmdir()
    return run


def _explained(run: Run, config: Config) -> Run:
    failed = [result for result in run.results if result.status.at_fault or result.counts.failed]
    if not failed:
        return run
    from ci_toolkit.history.known import Base, explained

    root, history = config.root, history_of(config.root, lambda text: None)
    found = (*_carried(), *history.runs_by_test({result.suite for result in failed}))
    once = {(one.run_id, one.suite, one.backend): one for one in found}
    earlier = sorted(once.values(), key=lambda one: one.started, reverse=True)
    commits: list[str] = []
    if earlier and is_commit(run.commit):
        base = merge_base(root, run.commit, os.environ, config.settings.workflow.branches)
        commits = ancestors(root, base) if base else []
        commits += _beyond_a_shallow_clone(run, base, earlier, root) if base else ()

    @cache
    def new_words(file: str) -> set[str] | bool | None:
        """True if the base lacks the file, and None if git cannot tell."""
        listed = git(root, "ls-tree", commits[0], "--", file) if file.endswith(".py") else None
        if not listed:
            return None if listed is None else True
        lines = (git(root, "diff-index", "-U999999", commits[0], "--", file) or "").splitlines()
        old = "\n".join(line for line in lines if line[:1] != "+")
        return set(_WORD.findall("\n".join(lines))) - set(_WORD.findall(old))

    def lacks(test: str) -> bool | None:
        """A test is new if its name or a parameter is. The base may have deselected any other."""
        file, _, names = test.partition("::")
        words = new_words(file)
        return not words.isdisjoint(_WORD.findall(names)) if isinstance(words, set) else words

    return explained(run, earlier, Base(list(dict.fromkeys(commits)), lacks))


def _carried() -> list[RunOfTests]:
    if not (folder := os.environ.get(BASE_VARIABLE)):
        return []
    from ci_toolkit.parsers.results import load_run

    found: list[RunOfTests] = []
    for path in sorted(Path(folder).rglob("results.json")):
        with suppress(InputError):  # Without it, the run's failures are `unknown`.
            found += summaries(load_run(path, Run))
    return found


def _beyond_a_shallow_clone(
    run: Run, base: str, earlier: Sequence[RunOfTests], root: Path
) -> list[str]:
    """A push, and GitHub's merge of a pull request, build on their branch's newest commit. So each
    run of that branch from before them was of an ancestor.
    """
    is_merge = os.environ.get("GITHUB_REF", "").endswith("/merge")
    branch = os.environ.get("GITHUB_BASE_REF") if is_merge else base == run.commit and run.branch
    if not branch or git(root, "rev-parse", "--is-shallow-repository") != "true\n":
        return []
    seconds = int(git(root, "show", "-s", "--format=%ct", run.commit) or 0)
    made = timestamp(datetime.fromtimestamp(seconds, UTC))
    if not is_merge and os.environ.get("GITHUB_RUN_ATTEMPT") == "1":
        made = run.started  # A commit may have been pushed long after it was made.
    return [one.commit for one in earlier if one.branch == branch and one.started < made]
