"""Says what of the checkout is copied into a container, as a script that entry.sh runs there."""

import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from ci_toolkit.model.config import Container
from ci_toolkit.repo.generated import is_generated
from ci_toolkit.repo.git import git, listed_files
from ci_toolkit.repo.globs import file_matcher
from ci_toolkit.repo.paths import STATE_FOLDER

#: Where a container sees the repository that a worktree belongs to.
GIT_FOLDER = "/ci-toolkit/git"
_MOST_AT_ONCE = 500


def git_folders(root: Path) -> tuple[Path, Path] | None:
    """The shared folder and its own, for a worktree or a submodule, whose .git is a file."""
    if not (root / ".git").is_file():
        return None
    lines = (git(root, "rev-parse", "--git-common-dir", "--git-dir") or "").splitlines()
    return ((root / lines[0]).resolve(), (root / lines[1]).resolve()) if len(lines) == 2 else None


def copy_script(root: Path, container: Container) -> str:
    lines = list(_Checkout(root, container).commands(""))
    if folders := git_folders(root):
        lines.append(
            shlex.join(["ci_repository", GIT_FOLDER, os.path.relpath(folders[1], folders[0])])
        )
    return "".join(f"{line}\n" for line in lines)


class _Checkout:
    def __init__(self, root: Path, container: Container) -> None:
        self._root = root
        self._included, self._excluded = map(file_matcher, (container.include, container.exclude))
        self._has_globs = bool(container.include or container.exclude)
        ignored = listed_files(root, "-o", "-i", "--exclude-standard", "--directory")
        self._ignored = {entry.rstrip("/") for entry in ignored}
        self._above_ignored = {str(f) for entry in self._ignored for f in Path(entry).parents}
        folders = set(map(os.path.dirname, listed_files(root)))
        self._above_tracked = {str(f) for d in folders for f in (d, *Path(d).parents)}

    def commands(self, folder: str, ignored: bool = False) -> Iterator[str]:
        """One cp for all that a folder holds, except for the subfolders that need a closer look."""
        required: list[str] = []
        optional: list[str] = []
        deeper = []
        for entry in sorted(os.scandir(self._root / folder), key=lambda entry: entry.name):
            path = os.path.join(folder, entry.name)
            is_ignored = ignored or path in self._ignored
            if self._is_left_out(path, entry):
                continue
            looks_inside = path in self._above_ignored or (self._has_globs and path != ".git")
            if (
                looks_inside
                and entry.is_dir(follow_symlinks=False)
                and os.access(entry, os.R_OK | os.X_OK)
            ):
                deeper.append((path, is_ignored))
            else:
                (optional if is_ignored else required).append(f"./{path}")
        yield shlex.join(["ci_folder", folder or "."])
        yield from _in_batches("ci_take", required)
        yield from _in_batches("ci_try", optional)
        for path, is_ignored in deeper:
            yield from self.commands(path, is_ignored)

    def _is_left_out(self, path: str, entry: os.DirEntry[str]) -> bool:
        # The state folder holds the logs of this very run.
        if path == STATE_FOLDER or (path == ".git" and entry.is_file()):
            return True
        if self._included(path):
            return False
        if self._excluded(path):
            return True
        if not entry.is_dir(follow_symlinks=False):
            return False
        return is_generated(entry.path) and path not in self._above_tracked


def _in_batches(command: str, paths: Sequence[str]) -> Iterator[str]:
    for start in range(0, len(paths), _MOST_AT_ONCE):
        yield shlex.join([command, *paths[start : start + _MOST_AT_ONCE]])
