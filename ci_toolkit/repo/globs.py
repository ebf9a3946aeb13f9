"""The one meaning of a path glob: `*` stays within a folder, `**` crosses folders."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from ci_toolkit.model.errors import InputError

_PLAIN = re.compile(r"[^*?[{(\\/]+(?:/[^*?[{(\\/]+)*")
#: The most patterns, once braces are expanded.
_MOST_PATTERNS = 20_000


def is_glob(text: str) -> bool:
    return any(character in text for character in "*?[{")


def matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """Whether a path, relative to the root, matches any pattern. Dot-files are not special."""
    return _compiled(tuple(patterns)) if patterns else lambda path: False


def file_matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """As `matcher`, but a folder stands for all that it holds, and a bare name fits anywhere."""
    whole = [p.removeprefix("./").rstrip("/") if "/" in p else f"**/{p}" for p in patterns]
    # A lock may list thousands of files, and each glob would be tried on each of them.
    plain = {pattern for pattern in whole if _PLAIN.fullmatch(pattern)}
    globs = [pattern for pattern in whole if pattern not in plain]
    by_glob = matcher([*globs, *(f"{pattern}/**" for pattern in globs)])

    def matches(path: str) -> bool:
        folder = path if plain else ""
        while folder and folder not in plain:
            folder = folder.rpartition("/")[0]
        return bool(folder) or by_glob(path)

    return matches


def literally(path: str) -> str:
    """The pattern for just this path."""
    from wcmatch import glob

    return path if _PLAIN.fullmatch(path) else glob.escape(path)


def folders_matching(patterns: Sequence[str], root: Path) -> list[str]:
    """Relative to the root, and sorted. Here `!x` takes matches away, and `*` no dot-folder."""
    from wcmatch import glob

    flags = glob.GLOBSTAR | glob.BRACE | glob.NEGATE
    with _within_limit(patterns):
        found = glob.glob(list(patterns), flags=flags, root_dir=str(root), limit=_MOST_PATTERNS)
    return sorted({Path(path).as_posix() for path in found if (root / path).is_dir()})


@cache
def _compiled(patterns: tuple[str, ...]) -> Callable[[str], bool]:
    from wcmatch import glob

    flags = glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE | glob.EXTGLOB | glob.CASE | glob.FORCEUNIX
    with _within_limit(patterns):
        return glob.compile(patterns, flags=flags, limit=_MOST_PATTERNS).match


@contextmanager
def _within_limit(patterns: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if type(error).__name__ != "PatternLimitException":  # wcmatch does not export it.
            raise
        widest = max(patterns, key=lambda pattern: pattern.count("{"))
        raise InputError(
            f"the config's globs, with {widest!r}, come to over {_MOST_PATTERNS} patterns. "
            "Use * in place of a long list or range."
        ) from error
