"""Shortens a long list of files to a few paths. Pure."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from ci_toolkit.model.grouping import grouped
from ci_toolkit.repo.globs import literally

_FEW_PATHS, _MOST_PATHS = 12, 64
_LONGEST_GLOB = 92


def covering_paths(files: Collection[str], everything: Collection[str]) -> list[str]:
    """The files, with folders in place of some until the list is short.

    Those folders are taken that add the fewest other tests. That costs time, and never safety.
    """
    paths, others = set(files), set(everything) - set(files)
    while len(paths) > _FEW_PATHS:
        saved = Counter(folder for path in paths for folder in _folders_above(path))
        added = Counter(folder for file in others for folder in _folders_above(file))
        useful = [folder for folder, count in saved.items() if count > 1]
        if not useful:
            return sorted(map(literally, files)) if len(files) <= _MOST_PATHS else ["**"]
        best = min(
            useful,
            key=lambda f: (added[f] / (saved[f] - 1), -len(f), f),
        )
        if len(paths) <= _MOST_PATHS and added[best] > saved[best]:
            break
        paths = {path for path in paths if not path.startswith(f"{best}/")} | {best}
        others = {file for file in others if not file.startswith(f"{best}/")}
    listed = sorted(literally(path) if path in files else f"{literally(path)}/" for path in paths)
    return listed if len(listed) <= _FEW_PATHS else _in_braces(listed)


def _in_braces(paths: Sequence[str]) -> list[str]:
    """Writes the paths that share a folder as folder/{a,b}."""
    groups: dict[str, list[list[str]]] = {}
    for path in paths:
        folder, slash, name = path.rstrip("/").rpartition("/")
        rows = groups.setdefault(folder + slash, [])
        joined = rows and ",".join([*rows[-1], name])
        if (
            joined
            and len(folder + joined) < _LONGEST_GLOB
            and re.fullmatch(r"[\w.,-]+", joined)
            and joined.count(",") == len(rows[-1])
        ):
            rows[-1].append(name)
        else:
            rows.append([name])
    return [
        f"{folder}{{{','.join(row)}}}" if len(row) > 1 else f"{folder or './'}{row[0]}"
        for folder, rows in groups.items()
        for row in rows
    ]


def _folders_above(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def areas_of(files: Collection[str]) -> list[str]:
    """For each top-level folder with some of the files, the deepest one that holds them all.

    There are no areas if a file lies in the root.
    """
    by_top = grouped(map(os.path.dirname, files), lambda folder: folder.partition("/")[0])
    return [] if "" in by_top else sorted(map(os.path.commonpath, by_top.values()))
