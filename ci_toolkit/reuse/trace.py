"""Turns the tracer's records into what is stored with a pass."""

import ast
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from ci_toolkit.repo.generated import CACHES
from ci_toolkit.reuse.checkout import Checkout, Unknown, signature
from ci_toolkit.reuse.outline import Outline
from ci_toolkit.reuse.programs import Program

_TOOLS_OWN = CACHES - {".cache"}
_SPELLINGS = (os.path.normpath, os.path.realpath)
_COVERAGE_DATA = re.compile(r"\.coverage(\..*)?")
_PLAIN_TEXTS = re.compile(r"\('[^'\\]*'(?:, '[^'\\]*')+\)")
#: A pass lists each ignored file in a folder that a program was given, up to this many.
_MOST_IGNORED = 2000


class Trace(Struct, frozen=True, kw_only=True):
    """A number is a file's place in the pass's tree."""

    #: The imported modules. Each has a bit for each function of its outline, as hex digits.
    entered: dict[int, str]
    #: The files of which every byte counts.
    read: frozenset[int]
    listed: frozenset[str]
    #: Folders, each with its slash, that a program was given.
    handed_over: tuple[str, ...]
    #: Names of modules, with spaces between them: those of the files above, and all others sought.
    found_here: str
    sought: str


class Records:
    """All that a job's processes have written, by the kind of record."""

    def __init__(self, files: Iterable[Path], checkout: Checkout) -> None:
        self._checkout = checkout
        self.entered: dict[str, set[str]] = {}
        self.read: set[str] = set()
        self.listed: set[str] = set()
        self.sought = {"sitecustomize", "usercustomize"}
        self.handed_over: set[str] = set()
        self._written: set[str] = set()
        #: What a program was told to write. It may have done so or not.
        self._outputs: set[str] = set()
        #: Why the records may be incomplete, if they may.
        self.blind = ""
        for line in dict.fromkeys(line for file in files for line in _lines(file)):
            try:
                self.add(*_parsed(line))
            except (SyntaxError, ValueError, TypeError, LookupError):
                self.blind = "its trace is damaged"

    def add(self, kind: str, subject: str, *details: object) -> None:
        if kind in ("load", "enter"):
            self.entered.setdefault(subject, set()).update(map(str, details))
        elif kind == "read" and subject not in self._written:
            self.read.add(subject)
        elif kind == "run":
            self.add_program(subject, str(details[0]), bool(details[1]), str(details[2]))
        elif kind == "blind":
            self.blind = f"it met {subject}"
        elif kind != "read":
            {"write": self._written, "list": self.listed, "seek": self.sought}[kind].add(subject)

    def outside_the_tree(self, since_ns: int) -> dict[str, str]:
        """The digests of what it used and git ignores, and of what it looked for in vain."""
        checkout, tree = self._checkout, self._checkout.tree
        listed = self.listed - tree.folders
        given = {path for top in self.handed_over for path in checkout.ignored_below(top)}
        if len(given) > _MOST_IGNORED:
            self.blind, given = "it gave a program a folder with too many ignored files", set()
        names = [top or "./" for top in self.handed_over]
        names += (f"{folder or '.'}/." for folder in self.listed & tree.folders)
        found = {key: checkout.digest_of(key) for key in names}
        # A file that it read before it wrote it is an input.
        used = {*self.read, *({*self.entered, *listed} - self._written)}
        for path in (used | given) - tree.files.keys() - tree.folders:
            steps = path.split("/")
            is_output = _COVERAGE_DATA.fullmatch(steps[-1]) or checkout.is_ours(path)
            if is_output or _TOOLS_OWN.intersection(steps):
                continue
            digest, whole = checkout.digest_of(path), f"{checkout.top}/{path}"
            if os.path.isdir(whole) or (signature(whole) or [0])[-1] <= since_ns:
                found[path] = digest
            elif path in used and path not in self._outputs:
                raise Unknown(f"{path} changed while it was in use")
        return found

    def trace(self, outline: Callable[[str], Outline]) -> Trace:
        tree, entered = self._checkout.tree, {}
        whole = self.read & tree.files.keys()
        for path in self.entered.keys() & tree.files.keys():
            # Bytecode that was compiled elsewhere reports its functions under another path.
            if path.endswith(".py") and "<module>" in self.entered[path]:
                own = self.entered[path]
                bits = (1 << n for n, name in enumerate(outline(path).bodies) if name in own)
                entered[tree.places[path]] = f"{sum(bits):x}"
            else:
                whole.add(path)
        used = [path for path in (*whole, *self.entered) if path in tree.files]
        for path in (path for path in whole if path.endswith(".py")):
            outline(path)
        # Only a name that begins like one of the checkout's folders can lead below its first step.
        folders = {folder.rpartition("/")[2] for folder in tree.folders}
        names = {n for n in self.sought if "." not in n or n.partition(".")[0] in folders}
        here = names.intersection(name for path in used for name in module_names(path))
        return Trace(
            entered=entered,
            read=frozenset(map(tree.places.__getitem__, whole)),
            listed=frozenset(self.listed),
            handed_over=tuple(sorted(self.handed_over)),
            found_here=" ".join(sorted(here)),
            sought=" ".join(sorted(names - here)),
        )

    def add_program(
        self, words: Iterable[str], folder: str, inherits: bool, search_path: str
    ) -> None:
        top = self._checkout.top
        program = Program(tuple(words), folder, inherits, search_path, top)
        self.blind = self.blind or program.blind
        self._outputs.update(self._in_checkout(program.outputs))
        for name in self._in_checkout(program.paths):
            if os.path.isdir(f"{top}/{name}"):
                self.handed_over.add(f"{name}/" if name else "")
            else:
                self.add("read", name)

    def _in_checkout(self, paths: Iterable[str]) -> Iterator[str]:
        """Their names both as they were given and with links followed."""
        top = f"{self._checkout.top}/"
        for path in (f"{spell(path)}/" for path in paths for spell in _SPELLINGS):
            if path.startswith(top) and "/site-packages/" not in path:
                yield path[len(top) : -1]


def module_names(path: str) -> list[str]:
    """Every name by which a file or folder could be imported, the shortest first."""
    steps = path.removesuffix(".py").removesuffix("/__init__").split("/")
    return [".".join(steps[start:]) for start in reversed(range(len(steps)))]


def _lines(file: Path) -> Iterator[str]:
    with suppress(FileNotFoundError):
        yield from file.read_text("ascii", errors="replace").splitlines()


def _parsed(line: str) -> list[str]:
    """Most lines hold only plain texts, and need no parser."""
    if _PLAIN_TEXTS.fullmatch(line):
        return line[2:-2].split("', '")
    return list(ast.literal_eval(line))
