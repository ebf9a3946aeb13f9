"""Lists what goes into a bundle. Every fault is found here, before anything is written."""

import os
import posixpath
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ci_toolkit.bundle.templates import fill_path, fill_template
from ci_toolkit.model.config import Bundle, BundleFile
from ci_toolkit.model.errors import InputError, nearest
from ci_toolkit.repo.globs import file_matcher, is_glob, matcher
from ci_toolkit.repo.paths import STATE_FOLDER
from ci_toolkit.repo.reading import read_bytes

MANIFEST = "MANIFEST.toml"
ALL = "all"
FILE, PROGRAM = stat.S_IFREG | 0o644, stat.S_IFREG | 0o755
LINK, FOLDER = stat.S_IFLNK | 0o777, stat.S_IFDIR | 0o755


class Entry(NamedTuple):
    #: Its path in the archive.
    path: str
    mode: int
    size: int
    source: Path | None = None
    #: Where it is not read from `source`: a generated or filled file, or a link's target.
    content: bytes | None = None


def list_entries(
    bundle: Bundle, root: Path, variant: str | None, values: Mapping[str, str], out: Path | None
) -> list[Entry]:
    """Sorted by path. `out`, the zip to be, is never among them."""
    variant = variant or bundle.variant
    known = {ALL, *(name for file in bundle.files for name in file.variants)}
    if variant not in known:
        raise InputError(
            f"the bundle has no variant {variant!r} (--test). {nearest(variant, known)}"
        )
    values = {**bundle.values, **values}
    itself = out and os.path.realpath(out)
    entries = [
        _filled(entry, values) if file.template else entry
        for file in bundle.files
        if variant == ALL or not file.variants or variant in file.variants
        for entry in _entries_of(file, bundle, root, values)
        if not (entry.source and os.path.realpath(entry.source) == itself)
    ]
    if not entries:
        raise InputError("the bundle would be empty. List its `files`.")
    return _checked(entries)


def _entries_of(
    file: BundleFile, bundle: Bundle, root: Path, values: Mapping[str, str]
) -> list[Entry]:
    if file.source is None:
        content = (file.content or "").encode()
        mode = PROGRAM if content.startswith(b"#!") else FILE
        return [Entry(file.to or "", mode, len(content), None, content)]
    pieces = PurePosixPath(file.source).parts
    fixed = list(takewhile(lambda piece: not is_glob(piece), pieces))
    if (root / file.source).exists():
        fixed = list(pieces)
    named = fill_path(str(PurePosixPath(*fixed)), values)
    source, pattern = root / named, "/".join(pieces[len(fixed) :])
    to = file.to if file.to is not None else source.name if os.path.isabs(named) else named
    if not source.exists():
        raise InputError(f"the bundle's input {source} is missing. Build it, or correct `from`.")
    if not source.is_dir():
        return [_file(to + source.name if to.endswith("/") or not to else to, source)]
    follow = bundle.follow_links if file.follow_links is None else file.follow_links
    excluded = file_matcher([*bundle.exclude, *file.exclude, STATE_FOLDER])
    wanted = matcher([pattern, f"{pattern}/**"]) if pattern else lambda path: True
    found = list(_walk(source, "", _Rules(source.resolve(), follow, excluded, wanted), ()))
    if not found:
        raise InputError(f"the bundle's input {source / pattern} holds no file. Build it first.")
    return [entry._replace(path=posixpath.join(to, entry.path)) for entry in found]


class _Rules(NamedTuple):
    top: Path
    follow: bool
    excluded: Callable[[str], bool]
    wanted: Callable[[str], bool]


def _walk(folder: Path, prefix: str, rules: _Rules, above: tuple[Path, ...]) -> Iterator[Entry]:
    if (real := folder.resolve()) in above:
        raise InputError(f"the link {folder} leads in a circle. Exclude it.")
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}. Exclude it.") from error
    if not names and prefix and rules.wanted(prefix[:-1]):
        yield Entry(prefix[:-1], FOLDER, 0, folder, b"")
    for name in names:
        path, relative = folder / name, prefix + name
        kept_link = path.is_symlink() and not rules.follow
        if rules.excluded(relative):
            continue
        if path.is_dir() and not kept_link:
            yield from _walk(path, f"{relative}/", rules, (*above, real))
        elif rules.wanted(relative):
            yield _link(relative, path, rules.top) if kept_link else _file(relative, path)


def _file(path: str, source: Path) -> Entry:
    if not source.is_file() or not os.access(source, os.R_OK):
        raise InputError(f"{source} is not a readable file, or is a broken link. Exclude it.")
    facts = source.stat()
    return Entry(path, PROGRAM if facts.st_mode & 0o111 else FILE, facts.st_size, source)


def _link(path: str, source: Path, top: Path) -> Entry:
    real, here = Path(os.path.realpath(source)), source.parent.resolve()
    if not real.is_relative_to(top):
        raise InputError(
            f"the link {source} leaves its source folder, for {real}. Exclude it, or set "
            "follow_links = true."
        )
    written = os.readlink(source)
    target = os.fsencode(os.path.relpath(real, here) if "/" in written else written)
    return Entry(path, LINK, len(target), source, target)


def _filled(entry: Entry, values: Mapping[str, str]) -> Entry:
    if not stat.S_ISREG(entry.mode):
        return entry
    text = read_bytes(entry.source) if entry.source else entry.content or b""
    content = fill_template(str(entry.source or entry.path), entry.path, text, values)
    return entry._replace(content=content, size=len(content))


def _checked(entries: Iterable[Entry]) -> list[Entry]:
    by_path = {MANIFEST: Entry(MANIFEST, FILE, 0)}
    for entry in entries:
        path = posixpath.normpath(entry.path)
        if path.split("/")[0] in ("", ".", "..") or path.encode(errors="replace").decode() != path:
            raise InputError(
                f"{entry.path!r} is not a valid path inside an archive. Correct `to`, or rename it."
            )
        if path in by_path and not entry.mode == by_path[path].mode == FOLDER:
            _clash(path, by_path[path], entry)
        by_path[path] = entry._replace(path=path)
    folders = {str(folder): e for e in by_path.values() for folder in PurePosixPath(e.path).parents}
    for path, entry in by_path.items():
        if path in folders and entry.mode != FOLDER:
            _clash(path, entry, folders[path])
        if entry.mode == LINK:
            target = posixpath.normpath(f"{path}/../{os.fsdecode(entry.content or b'')}")
            if target not in by_path and target not in folders:
                raise InputError(
                    f"the link {entry.source} would point to nothing. Include {target} too."
                )
    del by_path[MANIFEST]
    return sorted(by_path.values(), key=lambda entry: entry.path)


def _clash(path: str, one: Entry, other: Entry) -> None:
    sources = " and ".join(str(entry.source or "a generated file") for entry in (one, other))
    raise InputError(f"{sources} would both be at {path} in the bundle. Change one's `to`.")
