"""A digest for each file of a checkout. Ignored files are kept apart, except native libraries."""

import hashlib
import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import msgspec

from ci_toolkit.repo.generated import is_generated
from ci_toolkit.repo.git import git
from ci_toolkit.repo.paths import STATE_FOLDER, compile_cache_folder
from ci_toolkit.reuse.versions import VERSION_FILE, without_commit

NATIVE = re.compile(r"\.(so(\.\d+)*|dylib|pyd|dll|a|cubin|fatbin|ptx|hsaco)$")
ABSENT = ""
#: A larger file is read again only when its size or one of its times has changed.
_LARGE = 2**22

#: A file's inode, size and times.
Signature = tuple[int, int, int, int]


class Unknown(Exception):
    """Something that a pass depends on cannot be found out, so nothing is reused or stored."""


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def signature(path: str) -> Signature | None:
    try:
        facts = os.stat(path)
    except OSError:
        return None
    return facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns


def content_of(path: str) -> str:
    """A digest that also tells an executable file, a link and a folder's list of names."""
    try:
        link = os.fsencode(os.readlink(path)) if os.path.islink(path) else b""
        if link and not os.path.isfile(path):
            return digest_of(link)
        mode = os.stat(path).st_mode
        if stat.S_ISDIR(mode):
            return digest_of(os.fsencode("/".join(sorted({*os.listdir(path)} - {"__pycache__"}))))
        if not stat.S_ISREG(mode):
            return "special"
        with open(path, "rb", buffering=0) as file:
            whole = hashlib.file_digest(file, lambda: hashlib.sha256(link))
        return whole.hexdigest()[:24] + ("x" if mode & stat.S_IXUSR else "")
    except (FileNotFoundError, NotADirectoryError):
        return ABSENT
    except OSError as error:
        raise Unknown(f"{path} cannot be read ({error.strerror})") from error


def beside_code(paths: Iterable[str], everything: Iterable[str]) -> Iterator[str]:
    """The files that lie beside a module or in a package, and so may be read by its code."""
    modules = [path.rpartition("/") for path in everything if path.endswith(".py")]
    folders = {folder for folder, _, _ in modules}
    packages = {folder for folder, _, name in modules if name == "__init__.py"}
    for path in paths:
        above = [path[: slash.start()] for slash in re.finditer("/", path)]
        is_near = path.rpartition("/")[0] in folders or not packages.isdisjoint(above)
        if is_near and not os.path.basename(path).startswith("."):
            yield path


class Tree:
    """Digests by path, in the order of the paths. A trace names a file by its place here."""

    def __init__(self, files: Mapping[str, str]) -> None:
        self.files = dict(sorted(files.items()))

    @cached_property
    def encoded(self) -> bytes:
        return os.fsencode("\0".join(word for entry in self.files.items() for word in entry))

    @classmethod
    def decoded(cls, data: bytes) -> "Tree":
        words = os.fsdecode(data).split("\0")
        return cls(dict(zip(words[::2], words[1::2], strict=False)))

    @cached_property
    def digest(self) -> str:
        return digest_of(self.encoded)

    @cached_property
    def places(self) -> dict[str, int]:
        return {path: place for place, path in enumerate(self.files)}

    @cached_property
    def folders(self) -> set[str]:
        found = fresh = {path.rpartition("/")[0] for path in self.files}
        while fresh := {folder.rpartition("/")[0] for folder in fresh} - found:
            found = found | fresh
        return found


class Checkout:
    """git's whole work tree, even where the config's root is a folder inside it."""

    def __init__(self, root: Path, left_out: Iterable[Path]) -> None:
        if not (top := git(root, "rev-parse", "--show-toplevel")):
            raise Unknown(f"git knows no checkout at {root}")
        self.top = top.removesuffix("\n")
        #: The config's root as a prefix of paths.
        self.root = "" if os.path.samefile(root, self.top) else f"{self._relative(root)}/"
        ours = (*left_out, compile_cache_folder(os.environ))
        self._left_out = tuple(f"{self._relative(path)}/" for path in ours)
        self._ignored: list[str] = []
        self._signatures = {path: signature(f"{self.top}/{path}") for path in self._listed("")}
        self._memo = root / STATE_FOLDER / "large-files-1.json"
        self._watched = {path: signature(f"{self.top}/{path}") for path in self._likely_inputs()}
        contents = self._contents(self._signatures | self._watched)
        self.tree = Tree({path: d for path, d in contents.items() if path in self._signatures})
        #: The ignored files that count where no trace says which were used.
        self.ignored = Tree({path: d for path, d in contents.items() if path in self._watched})

    def ignored_below(self, prefix: str) -> list[str]:
        return [path for path in self._ignored if path.startswith(prefix)]

    def digest_of(self, key: str) -> str:
        """Of a path, or of the ignored names below `FOLDER/` or directly in `FOLDER/.`."""
        if not key.endswith(("/", "/.")):
            return self._content(key)
        prefix = key.removesuffix(".").removeprefix("./")
        names = {path[len(prefix) :] for path in self.ignored_below(prefix)}
        names = {name.partition("/")[0] for name in names} if key.endswith(".") else names
        return digest_of(os.fsencode("\0".join(sorted(names))))

    def without_outputs(self) -> Tree:
        """`ignored`, less the data files that the run has written so far."""
        return Tree(
            {
                path: digest
                for path, digest in self.ignored.files.items()
                if path.endswith(".py")
                or digest.endswith("x")
                or signature(f"{self.top}/{path}") == self._watched[path]
            }
        )

    def is_ours(self, path: str) -> bool:
        return f"{path}/".startswith(self._left_out) or f"/{STATE_FOLDER}/" in f"/{path}/"

    def first_change(self) -> str | None:
        """A file that is no longer as it was."""
        for path, before in self._signatures.items():
            if (now := signature(whole := f"{self.top}/{path}")) != before:
                if content_of(whole) != self.tree.files.get(path, ABSENT):
                    return path
                self._signatures[path] = now
        return None

    def _content(self, path: str) -> str:
        whole = f"{self.top}/{path}"
        if path not in self._signatures and VERSION_FILE.search(path):
            with suppress(OSError):
                return digest_of(os.fsencode(without_commit(os.fsdecode(Path(whole).read_bytes()))))
        return content_of(whole)

    def _relative(self, path: Path) -> str:
        return os.path.relpath(path.resolve(), self.top)

    def _listed(self, folder: str) -> Iterator[str]:
        """`folder` is the top, a submodule or another repository inside it."""

        def listing(*flags: str) -> list[str]:
            if (text := git(Path(self.top, folder), "ls-files", "-z", *flags)) is None:
                raise Unknown(f"git cannot list the files of {self.top}/{folder}")
            return text.split("\0")[:-1]

        for entry in listing("--stage"):
            path = folder + entry.partition("\t")[2]
            is_module = entry.startswith("160000") and os.path.exists(f"{self.top}/{path}/.git")
            yield from self._listed(f"{path}/") if is_module else [path]
        untracked = [folder + name for name in listing("--others", "--exclude-standard")]
        unwanted = tuple(p.rpartition("/")[0] + "/" for p in untracked if self._marks(p))
        for path in untracked:
            if not (self.is_ours(path) or path.startswith(unwanted) or "__pycache__/" in path):
                yield from self._listed(path) if path.endswith("/") else [path]
        for name in listing("--others", "--ignored", "--exclude-standard", "--directory"):
            yield from self._libraries(folder + name.rstrip("/"))

    def _marks(self, path: str) -> bool:
        """Whether this file shows its folder to be a run's results or a virtual environment."""
        folder = f"{self.top}/{path.rpartition('/')[0]}"
        return path.endswith(("/events.jsonl", "/slurm.json", "/pyvenv.cfg")) and (
            not path.endswith(".jsonl") or os.path.exists(f"{folder}/results.json")
        )

    def _libraries(self, path: str) -> Iterator[str]:
        """Yields the native libraries at an ignored path, and notes all the other files."""
        whole = f"{self.top}/{path}"
        if self.is_ours(path):
            return
        if NATIVE.search(path) and os.path.isfile(whole):
            yield path
        elif os.path.islink(whole) or not os.path.isdir(whole):
            self._ignored.append(path)
        elif not is_generated(whole):
            with suppress(OSError):
                for entry in list(os.scandir(whole)):
                    if entry.is_dir(follow_symlinks=False) or NATIVE.search(entry.name):
                        yield from self._libraries(f"{path}/{entry.name}")
                    else:
                        self._ignored.append(f"{path}/{entry.name}")

    def _likely_inputs(self) -> set[str]:
        """Modules, programs and their data. Reports and logs usually land in the top folder."""
        near = beside_code(self._ignored, [*self._signatures, *self._ignored])
        found = {path for path in near if f"{os.path.dirname(path)}/" not in ("/", self.root)}
        found.update(
            path
            for path in self._ignored
            if path.endswith(".py") or os.access(f"{self.top}/{path}", os.X_OK)
        )
        return {path for path in found if os.access(f"{self.top}/{path}", os.R_OK)}

    def _contents(self, signatures: Mapping[str, Signature | None]) -> dict[str, str]:
        known: dict[str, str] = {}
        with suppress(OSError, msgspec.DecodeError):
            known = msgspec.json.decode(self._memo.read_bytes(), type=dict[str, str])
        files, large = {}, {}
        for path, own in signatures.items():
            if own and own[1] > _LARGE:
                files[path] = known.get(repr(own)) or content_of(f"{self.top}/{path}")
                large[repr(own)] = files[path]
            elif digest := self._content(path):
                files[path] = digest
        if large != known:
            with suppress(OSError):
                self._memo.write_bytes(msgspec.json.encode(large))
        return files
