"""Runs git commands. A missing git is not an error."""

from pathlib import Path

from ci_toolkit.repo.programs import output_of


def git(folder: Path, *arguments: str) -> str | None:
    """The output of a git command, or None when git is absent or refuses."""
    return output_of("git", *arguments, cwd=folder)


def listed_files(folder: Path, *flags: str) -> list[str]:
    """The entries of `git ls-files`, or none when git is absent or refuses."""
    return (git(folder, "ls-files", "-z", *flags) or "").split("\0")[:-1]


def head_commit(folder: Path) -> str:
    """The empty string where there is no git, or no commit yet."""
    return (git(folder, "rev-parse", "--verify", "--quiet", "HEAD") or "").strip()
