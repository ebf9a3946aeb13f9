"""Runs git commands. A missing git is not an error."""

import os
import subprocess
from pathlib import Path


def git(folder: Path, *arguments: str) -> str | None:
    """The output of a git command, or None when git is absent or refuses."""
    try:
        done = subprocess.run(
            ["git", *arguments], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True
        )
    except OSError:
        return None
    return os.fsdecode(done.stdout) if done.returncode == 0 else None


def head_commit(folder: Path) -> str:
    """The empty string where there is no git, or no commit yet."""
    return (git(folder, "rev-parse", "--verify", "--quiet", "HEAD") or "").strip()
