"""Turns the tracer's records into what is stored with a pass."""

import ast
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from ci_toolkit.repo.generated import CACHES
from ci_toolkit.reuse.checkout import Checkout, Unknown, signature
from ci_toolkit.reuse.mentions import ALL, ALSO_OPENING, OPENING
from ci_toolkit.reuse.modules import top_of
from ci_toolkit.reuse.programs import Program
from ci_toolkit.reuse.trace import ModuleUse, Trace, module_names
from ci_toolkit.reuse.uses import Seen, UseFinder

T = TypeVar("T")

_TOOLS_OWN = CACHES - {".cache"}
_SPELLINGS = (os.path.normpath, os.path.realpath)
_COVERAGE_DATA = re.compile(r"\.coverage(\..*)?")
_PLAIN_TEXTS = re.compile(r"\('[^'\\]*'(?:, '[^'\\]*')+\)")
#: A pass lists each ignored file in a folder that a program was given, up to this many.
_MOST_IGNORED = 2000


class Records:
    """All that a job's processes have written, by the kind of record."""

    def __init__(self, files: Iterable[Path], checkout: Checkout, workspace: str = "") -> None:
        """A container sees only the config's root, as `workspace`."""
        self._checkout, self._workspace = checkout, workspace
        #: The modules that were loaded, and the functions that were entered in each.
        self.entered: dict[str, set[str]] = {}
        self._seen: defaultdict[str, Seen] = defaultdict(Seen)
        #: For each module that has begun to run, how many packages had been sought by then.
        self._begun: dict[str, int] = {}
        self._done: set[str] = set()
        self.tops: set[tuple[str, str]] = set()
        self._packages: dict[str, None] = {}
        #: The names in each piece of code that is not the checkout's.
        self._mentions: list[set[str]] = []
        #: The names of the modules that were gone through, each with the module being imported.
        self._gone_through: set[tuple[str, str]] = set()
        self._names: dict[str, str] = {}
        #: The version of a Python that could not trace functions.
        self.coarse = ""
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
                self.add(*(self._from_container(_parsed(line)) if workspace else _parsed(line)))
            except (SyntaxError, ValueError, TypeError, LookupError):
                self.blind = "its trace is damaged"

    def add(self, kind: str, subject: str, *details: object) -> None:
        match kind:
            case "load" | "enter":
                self.entered.setdefault(subject, set()).update(map(str, details))
            case "module":
                self._add_module(subject, str(details[0]))
            case "done":
                self._done.add(subject)
            case "source":
                self._seen[subject].quoted.add(str(details[0]))
            case "peek":
                peeked, name = self._seen[subject].peeked, str(details[0])
                peeked[name] = peeked.get(name) or details[1] == "source"
            case "use":
                self._seen[subject].looked_up.add(str(details[0]))
            case "all":
                self._gone_through.add((subject, str(details[0])))
            case "mention":
                self._mentions.append(set(subject.split()))
            case "read":
                self.read.update(() if subject in self._written else [subject])
            case "seek":
                self.sought.add(subject)
                self._packages[subject.partition(".")[0]] = None
            case "run":
                self.add_program(subject, str(details[0]), bool(details[1]), str(details[2]))
            case "blind":
                self.blind = f"it met {subject}"
            case "coarse":
                self.coarse = subject
            case _:
                {"write": self._written, "list": self.listed}[kind].add(subject)

    def _from_container(self, record: list[Any]) -> list[Any]:
        kind, subject, *details = record
        if kind == "run":
            inside = re.compile(rf"(?<![\w./]){re.escape(self._workspace)}(?![\w.-])")
            root = f"{self._checkout.top}/{self._checkout.root}"[:-1]
            *words, folder, path = (
                inside.sub(lambda _: root, w) for w in (*subject, *details[::2])
            )
            return [kind, words, folder, details[1], path]
        if kind == "all":
            return [kind, subject, self._checkout.root + details[0]]
        is_path = kind not in ("mention", "seek", "blind", "coarse")
        return [kind, (self._checkout.root + subject).rstrip("/") if is_path else subject, *details]

    def _add_module(self, path: str, name: str) -> None:
        self.entered.setdefault(path, set())
        self._begun.setdefault(path, len(self._packages))
        if name in ("__main__", "__mp_main__") or path.rpartition("/")[2] == "conftest.py":
            self._seen[path].is_whole = True
        if not name.startswith("__m"):
            self._names[path] = name
            self.tops.add(top_of(name, path))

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

    def trace(self, finder: UseFinder, own: str) -> Trace:
        """`own` is the job's test file."""
        tree = self._checkout.tree
        # Bytecode that was compiled elsewhere reports its functions under another path.
        unknown = {p for p in self.entered if p not in self._begun or not p.endswith(".py")}
        whole = (
            self.read | unknown | (self._begun.keys() - self._done - {own})
        ) & tree.files.keys()
        whole -= {p for p in whole - self.read - unknown if self._seen[p].is_whole}
        used = [path for path in (*whole, *self.entered) if path in tree.files]
        for path in (path for path in whole if path.endswith(".py")):
            finder.modules.outline(path)  # This stores it, so that a new est_time changes nothing.
        modules, words = self._uses(finder, own)
        # Only a name that begins like one of the checkout's folders can lead below its first step.
        folders = {folder.rpartition("/")[2] for folder in tree.folders}
        names = {n for n in self.sought if "." not in n or n.partition(".")[0] in folders}
        here = names.intersection(name for path in used for name in module_names(path))
        return Trace(
            modules={tree.places[p]: use for p, use in modules.items() if p in tree.files},
            words=words,
            tops=tuple(sorted(self.tops, key=lambda top: (len(top[1]), top))),
            packages=" ".join(self._packages),
            read=frozenset(map(tree.places.__getitem__, whole)),
            listed=frozenset(self.listed),
            handed_over=tuple(sorted(self.handed_over)),
            found_here=" ".join(sorted(here)),
            sought=" ".join(sorted(names - here)),
        )

    def _uses(self, finder: UseFinder, own: str) -> tuple[dict[str, ModuleUse], frozenset[int]]:
        seen = {p: self._seen[p] for p in self.entered if p.endswith(".py")}
        for path, one in seen.items():
            functions = finder.modules.outline(path).functions
            one.entered = self.entered[path] if path in self._begun else set(functions)
            one.is_whole |= path == own or path not in self._done
            if one.quoted or one.peeked:  # The source of a class has that of its methods.
                one.quoted = {f for f in functions for name in one.quoted if _has(name, f)}
                pairs = sorted(one.peeked.items(), key=lambda pair: pair[1])
                one.peeked = {f: how for name, how in pairs for f in functions if _has(name, f)}
            if path in self.read:  # Whoever has read it may compile any function of it.
                one.peeked = dict.fromkeys(functions, True)
        listed = set()
        for module, importer in self._gone_through:
            for path in (p for p, name in self._names.items() if f".{name}".endswith(module)):
                if importer in seen and not seen[importer].is_whole:
                    listed.add(path)
                else:
                    self._seen[path].looked_up.add(ALL)
        words = set[str]().union(*self._mentions)
        opening = (one for one in self._mentions if not one.isdisjoint(ALSO_OPENING))
        if any(finder.modules.stems_of_package(name) for one in opening for name in one):
            words.add(OPENING)
        uses = finder.uses(seen, words)
        names, bodies = _by_path(uses.names), _by_path(uses.functions)
        effects = _by_path(uses.effects)
        modules = {
            path: ModuleUse(
                " ".join(names.get(path, ())),
                " ".join(bodies.get(path, ())),
                " ".join(sorted(one.quoted)),
                tuple(effects.get(path, ())),
                path in listed,
                self._begun.get(path, 0),
            )
            for path, one in seen.items()
        }
        return modules, frozenset(uses.words)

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


def _has(name: str, function: str) -> bool:
    return f"{function}.".startswith(f"{name}.")


def _by_path(pairs: Iterable[tuple[str, T]]) -> dict[str, list[T]]:
    found: dict[str, list[T]] = {}
    for path, value in pairs:
        found.setdefault(path, []).append(value)
    return found


def _lines(file: Path) -> Iterator[str]:
    with suppress(FileNotFoundError):
        yield from file.read_text("ascii", errors="replace").splitlines()


def _parsed(line: str) -> list[str]:
    """Most lines hold only plain texts, and need no parser."""
    if _PLAIN_TEXTS.fullmatch(line):
        return line[2:-2].split("', '")
    return list(ast.literal_eval(line))
