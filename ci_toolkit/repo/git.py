"""Runs git commands. A missing git is not an error."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ci_toolkit.repo.programs import output_of

#: These tie a git command to one repository, wherever it runs.
_OF_A_REPOSITORY = """
    GIT_DIR GIT_WORK_TREE GIT_IMPLICIT_WORK_TREE GIT_COMMON_DIR GIT_INDEX_FILE GIT_PREFIX
    GIT_OBJECT_DIRECTORY GIT_ALTERNATE_OBJECT_DIRECTORIES GIT_QUARANTINE_PATH GIT_NAMESPACE
    GIT_SHALLOW_FILE GIT_GRAFT_FILE GIT_REPLACE_REF_BASE GIT_NO_REPLACE_OBJECTS GIT_CONFIG
    GIT_INTERNAL_SUPER_PREFIX
""".split()  # noqa: SIM905
#: A hook gets these too. Outside one they are the user's own.
_OF_A_HOOK = """
    GIT_AUTHOR_NAME GIT_AUTHOR_EMAIL GIT_AUTHOR_DATE GIT_EDITOR GIT_EXEC_PATH GIT_REFLOG_ACTION
    GIT_CONFIG_PARAMETERS GIT_LITERAL_PATHSPECS
""".split()  # noqa: SIM905


def _hook_variables() -> list[str]:
    in_a_hook = not os.environ.keys().isdisjoint(("GIT_PREFIX", "GIT_INDEX_FILE", "GIT_DIR"))
    names = (*_OF_A_REPOSITORY, *(_OF_A_HOOK if in_a_hook else ()))
    if "GIT_COMMITTER_NAME" in os.environ:  # git never sets it, so the author is the user's too.
        names = tuple(n for n in names if n not in ("GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL"))
    return [name for name in names if name in os.environ]


@contextmanager
def without_hook_variables() -> Iterator[None]:
    """Keeps what git gives a hook from reaching any command that we start.

    In triage's copy, in a submodule or in a test's own repository, git would otherwise overwrite
    the index of the commit that is being made.
    """
    removed = {name: os.environ.pop(name) for name in _hook_variables()}
    try:
        yield
    finally:
        os.environ.update(removed)


def git(folder: Path, *arguments: str) -> str | None:
    """The output of a git command, or None when git is absent or refuses."""
    dropped = _hook_variables()
    env = {name: value for name, value in os.environ.items() if name not in dropped}
    return output_of("git", *arguments, cwd=folder, env=env)


def listed_files(folder: Path, *flags: str) -> list[str]:
    """The entries of `git ls-files`, or none when git is absent or refuses."""
    return (git(folder, "ls-files", "-z", *flags) or "").split("\0")[:-1]


def head_commit(folder: Path) -> str:
    """The empty string where there is no git, or no commit yet."""
    return (git(folder, "rev-parse", "--verify", "--quiet", "HEAD") or "").strip()


def default_branch(folder: Path) -> str:
    """The branch that a clone of `origin` starts on, or else the usual one. It may be empty."""
    if target := git(folder, "symbolic-ref", "-q", "refs/remotes/origin/HEAD"):
        return target.strip().removeprefix("refs/remotes/origin/")
    usual = ("main", "master")
    return next((name for name in usual if git(folder, "show-ref", f"refs/heads/{name}")), "")
