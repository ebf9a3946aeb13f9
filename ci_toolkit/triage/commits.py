"""The commits among which triage looks for a cause. It only reads the user's repository."""

import os
from collections.abc import Sequence
from pathlib import Path

from ci_toolkit.model.errors import InputError
from ci_toolkit.repo.git import git
from ci_toolkit.repo.revision import merge_base

#: On the main branch itself, a pass is sought this many commits back.
_STEPS_BACK = (1, 4, 16, 64, 256, 1024)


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

    def bases(self) -> list[str]:
        """Where to look for a pass, nearest first. The last is the base."""
        if not self.head or self._is_given or self.is_dirty or self._base not in (self.head, ""):
            return [self._base] if self._base else []
        line = self._listed("--first-parent", f"-{_STEPS_BACK[-1] + 1}", self.head)
        return list(dict.fromkeys(line[min(back, len(line) - 1)] for back in _STEPS_BACK if line))

    def between(self, bad: str, good: Sequence[str]) -> list[str]:
        """The commits that may be the first bad one. Those that halve them best come first."""
        return self._listed("--bisect-all", bad, *(f"^{commit}" for commit in good))

    def parents(self, commit: str) -> list[str]:
        return (git(self._root, "rev-parse", f"{commit}^@") or "").split()

    def _listed(self, *arguments: str) -> list[str]:
        lines = (git(self._root, "rev-list", *arguments, "--") or "").splitlines()
        return [line.split()[0] for line in lines]
