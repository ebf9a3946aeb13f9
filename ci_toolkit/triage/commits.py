"""The commits among which triage looks for a cause. It only reads the user's repository."""

import os
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from ci_toolkit.model.errors import InputError
from ci_toolkit.repo.git import git
from ci_toolkit.repo.revision import merge_base

#: On the main branch itself, a pass is sought this many commits back.
_STEPS_BACK = (1, 4, 16, 64, 256, 1024)
FETCH_MORE = (
    "this clone is shallow. Fetch more with `git fetch --unshallow`, or give actions/checkout "
    "`fetch-depth: 0`"
)
#: Of the later commits that change a suspect's files, this many are read, and this many are run.
_MOST_READ, _MOST_UNDOING = 200, 6
_CHANGED_LINE = re.compile(r"(?m)^(?!---|\+\+\+)([-+])[ \t]*([^#\s].{2,})$")
_CONTENTS = re.compile(r"(?m)^index (\w+)\.\.(\w+)")


class GitCommits:
    def __init__(
        self, root: Path, head: str, is_dirty: bool, base: str | None, mains: Sequence[str]
    ) -> None:
        """`head` was tested, and is empty outside git. `is_dirty` means with further changes."""
        self._root, self.head, self.is_dirty = root, head, is_dirty
        self._is_given = base is not None
        self._base = merge_base(root, head, os.environ, mains) if head else ""
        if base is not None:
            self._base = (git(root, "merge-base", "--end-of-options", base, head) or "").strip()
            if not self._base:
                raise InputError(
                    f"--base {base} has no commit in common with the tested one. Correct it, or "
                    "fetch more with `git fetch --unshallow`."
                )

    @property
    def looks_back(self) -> bool:
        """There is no branch to compare with, so a pass is sought among the earlier commits."""
        return not self._is_given and self._base in (self.head, "")

    @cached_property
    def bases(self) -> list[str]:
        """Where to look for a pass, nearest first. The last is the base."""
        found = [self._base]
        if self.head and self.looks_back:
            line = self._listed("--first-parent", f"-{_STEPS_BACK[-1] + 1}", self.head)
            found = [line[min(back, len(line) - 1)] for back in (0, *_STEPS_BACK) if line]
        others = (one for one in dict.fromkeys(found) if self.is_dirty or one != self.head)
        return [one for one in others if git(self._root, "cat-file", "-e", one) is not None]

    @cached_property
    def obstacle(self) -> str:
        """Why there is no commit to compare with, if there is none."""
        if self.bases:
            return ""
        if git(self._root, "rev-parse", "--is-shallow-repository") == "true\n":
            return FETCH_MORE
        return "no earlier commit is known" + ". Give --base" * self._is_given

    def is_cut(self, commit: str) -> bool:
        """It has parents, and a shallow clone lacks them."""
        head = (git(self._root, "cat-file", "commit", commit) or "").partition("\n\n")[0]
        return "\nparent " in head and not self.parents(commit)

    def undoing(self, commit: str) -> list[str]:
        """The later commits that take back some of it. Those that restore most come first."""
        names = self._shown(commit, "--name-only", "--no-renames", "-z").split("\0")[:-1]
        paths = [f":(top,literal){name}" for name in names] if len(names) < _MOST_READ else []
        flags = (f"-{_MOST_READ}", "--ancestry-path", f"{commit}..{self.head}")
        later, (gone, come) = self._listed(*flags, paths=paths), self._changes(commit)
        changes = {one: self._changes(one) for one in later}
        # Any later change starts from this commit's content, so only its lines count for that.
        lines = {one for one in come if not one.startswith("\0")}
        scores = {one: (len(new & gone), len(old & lines)) for one, (old, new) in changes.items()}
        found = (one for one in later if any(scores[one]))
        return sorted(found, key=scores.__getitem__, reverse=True)[:_MOST_UNDOING]

    def between(self, bad: str, good: Sequence[str]) -> list[str]:
        """The commits that may be the first bad one. Those that halve them best come first."""
        return self._listed("--bisect-all", bad, *(f"^{commit}" for commit in good))

    def parents(self, commit: str) -> list[str]:
        return (git(self._root, "rev-parse", f"{commit}^@") or "").split()

    def _changes(self, commit: str) -> tuple[set[str], set[str]]:
        """The lines and the files' contents that it removes, and those that it adds."""
        text = self._shown(commit, "-U0", "--full-index", "--no-ext-diff", "--no-textconv")
        lines, contents = _CHANGED_LINE.findall(text), _CONTENTS.findall(text)
        gone, come = (
            {line for own, line in lines if own == sign} | {f"\0{pair[n]}" for pair in contents}
            for n, sign in enumerate("-+")
        )
        return gone - come, come - gone

    def _shown(self, commit: str, *flags: str) -> str:
        plain = ("--format=", "--no-color", "--first-parent", "-m")
        return git(self._root, "show", *plain, *flags, commit, "--") or ""

    def _listed(self, *arguments: str, paths: Sequence[str] = ()) -> list[str]:
        lines = (git(self._root, "rev-list", *arguments, "--", *paths) or "").splitlines()
        return [line.split()[0] for line in lines]
