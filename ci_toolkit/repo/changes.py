"""Path filters: has anything that matters changed? When git cannot tell, it has."""

import os
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from pathlib import Path

from ci_toolkit.model.result import Cause, Reason
from ci_toolkit.repo.git import git
from ci_toolkit.repo.path_filters import touches

_NAMES_ONLY = ("--name-only", "--no-renames", "--relative", "-z")


class Changes:
    def __init__(self, root: Path, since: str | None, warn: Callable[[str], None]) -> None:
        self._root = root
        self._since = since
        self._warn = warn

    def why_skip(self, paths: Sequence[str], always: Collection[str]) -> Reason | None:
        """`always` are files that count whatever the globs in `paths` say."""
        if self._since is None or not paths or self._files is None:
            return None
        if touches(self._files, paths) or any(file in always for file in self._files):
            return None
        text = f"nothing in {', '.join(paths)} has changed since {self._since}"
        return Reason(Cause.UNCHANGED, text)

    def recent(self) -> Collection[str]:
        """What this branch has changed, or else the last commit. It only sets an order."""
        if self._since:
            return set(self._files or ())
        target = os.environ.get("GITHUB_BASE_REF") or "HEAD"
        mains = (f"refs/remotes/origin/{target}", "refs/heads/main", "refs/heads/master")
        known = git(self._root, "for-each-ref", "--no-contains=HEAD", "--format=%(refname)", *mains)
        bases = [("--merge-base", name) for name in mains if name in (known or "").split()]
        for base in (*bases[:1], ("HEAD^",), ("HEAD",)) if known is not None else ():
            if (changed := git(self._root, "diff", *_NAMES_ONLY, *base, "--")) is not None:
                untracked = git(self._root, "ls-files", "-z", "-o", "--exclude-standard", "*.py")
                return set((changed + (untracked or "")).split("\0"))
        return ()

    @cached_property
    def _files(self) -> list[str] | None:
        """The changed files, committed or not. A renamed file is listed under both of its names."""
        base = git(self._root, "merge-base", "--end-of-options", self._since or "", "HEAD")
        tracked = git(self._root, "diff", *_NAMES_ONLY, base.strip(), "--") if base else None
        untracked = git(self._root, "ls-files", "-z", "-o", "--exclude-standard")
        if tracked is None or untracked is None:
            self._warn(
                f"git cannot tell what has changed since {self._since!r}, so all of it runs."
            )
            return None
        return (tracked + untracked).split("\0")[:-1]
