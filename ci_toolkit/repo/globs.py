"""The one meaning of a path glob: `*` stays within a folder, `**` crosses folders."""

from collections.abc import Callable, Sequence
from functools import cache


def is_glob(text: str) -> bool:
    return any(character in text for character in "*?[{")


def matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """Whether a path, relative to the root, matches any pattern. Dot-files are not special."""
    return _compiled(tuple(patterns)) if patterns else lambda path: False


def file_matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """As `matcher`, but a folder stands for all that it holds, and a bare name fits anywhere."""
    whole = [p.removeprefix("./").rstrip("/") if "/" in p else f"**/{p}" for p in patterns]
    return matcher([*whole, *(f"{pattern}/**" for pattern in whole)])


@cache
def _compiled(patterns: tuple[str, ...]) -> Callable[[str], bool]:
    from wcmatch import glob

    flags = glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE | glob.EXTGLOB | glob.CASE | glob.FORCEUNIX
    return glob.compile(patterns, flags=flags).match
