"""Which code a run tests: its branch, whether the checkout is clean, and what it is based on."""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from ci_toolkit.repo.generated import is_generated
from ci_toolkit.repo.git import git
from ci_toolkit.repo.paths import STATE_FOLDER

#: The variables in which CI services other than GitHub name a pull request.
_PULL_REQUESTS = (
    *("CI_MERGE_REQUEST_IID", "CI_EXTERNAL_PULL_REQUEST_IID", "BUILDKITE_PULL_REQUEST"),
    *("CIRCLE_PULL_REQUEST", "CHANGE_ID", "SYSTEM_PULLREQUEST_PULLREQUESTID"),
)
#: Untracked files that test runs leave behind, and that are no change to the code.
_REPORTS = re.compile(r"\.(xml|log)$|(^|/)(\.coverage(\..*)?|htmlcov/|[^/]*\.egg-info/)$")
_MOST_ANCESTORS = 1000


class Revision(NamedTuple):
    branch: str
    clean: bool
    pull_request: bool


def pull_request_in(env: Mapping[str, str]) -> str | None:
    """Its number, which may be empty. None if this is no pull request's run."""
    named = [env[name] for name in _PULL_REQUESTS if env.get(name, "false") not in ("", "false")]
    ref = env.get("GITHUB_REF", "")
    if env.get("GITHUB_EVENT_NAME", "").startswith("pull_request") or ref.startswith("refs/pull/"):
        named.append(ref)
    return "".join(re.findall(r"\d{1,12}", named[0])[-1:]) if named else None


def revision_of(root: Path, env: Mapping[str, str], out: Path | None = None) -> Revision:
    flags = ("--porcelain=v2", "--branch", "--no-ahead-behind", "--untracked-files=normal")
    status = git(root, "--no-optional-locks", "-c", "core.quotePath=off", "status", *flags)
    lines = (status or "").splitlines()
    heads = (line.removeprefix("# branch.head ") for line in lines if "# branch.head " in line)
    branch = next((head for head in heads if head != "(detached)"), "")
    changes = (line for line in lines if not line.startswith("#"))
    clean = status is not None and all(_is_output(line, root, out) for line in changes)
    branch = env.get("GITHUB_HEAD_REF") or branch or env.get("GITHUB_REF_NAME", "")
    return Revision(branch, clean, pull_request_in(env) is not None)


def merge_base(root: Path, commit: str, env: Mapping[str, str], mains: Sequence[str]) -> str:
    """Where `commit` left the main branch, or the empty string. `mains` are that branch's names."""
    if commit == env.get("GITHUB_SHA") and env.get("GITHUB_REF", "").endswith("/merge"):
        # GitHub tests a merge into the base. Its parents are named even in a shallow clone.
        head = (git(root, "cat-file", "commit", commit) or "").partition("\n\n")[0]
        if len(parents := re.findall(r"(?m)^parent (\w+)", head)) == 2:
            return str(parents[0])
    if env.get("GITHUB_EVENT_NAME") == "push" and env.get("GITHUB_REF_NAME") in mains:
        return commit
    names = list(filter(None, [env.get("GITHUB_BASE_REF"), *mains, "HEAD", "main", "master"]))
    for ref in (ref for name in names for ref in (f"remotes/origin/{name}", f"heads/{name}")):
        if base := git(root, "merge-base", f"refs/{ref}", commit):
            return base.strip()
    return ""


def ancestors(root: Path, commit: str) -> list[str]:
    """Nearest first, beginning with the commit itself."""
    listed = git(root, "rev-list", "--topo-order", f"-{_MOST_ANCESTORS}", commit, "--")
    return listed.split() if listed else [commit]


def is_commit(text: str) -> bool:
    """Results may come from anywhere, and their commit goes into git's command line."""
    return bool(re.fullmatch(r"[0-9a-f]{40,64}", text))


def _is_output(line: str, root: Path, out: Path | None) -> bool:
    if not line.startswith("? "):
        return False
    path = Path(os.path.normpath(root / line[2:]))
    is_ours = path.name == STATE_FOLDER or (out and out.is_relative_to(path))
    if is_ours or _REPORTS.search(line[2:]) or is_generated(str(path)):
        return True
    return any(chain(path.glob("results.json"), path.glob("*/results.json")))
