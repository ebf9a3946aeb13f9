"""Works out which names of the checkout's modules a job has used, from what its trace saw. Pure.

It starts from the functions that were entered, and from the statements of the job's own files. It
follows what they mention, on through the statements that define those names.
"""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import NamedTuple

from msgspec import Struct

from ci_toolkit.reuse.effects import Effects
from ci_toolkit.reuse.mentions import ALL, OPENING, Code, word
from ci_toolkit.reuse.modules import Modules, Name, stem_of
from ci_toolkit.reuse.outline import Kind


class Seen(Struct):
    """What a trace says about one module. Functions are called by their qualified names."""

    entered: set[str] = set()
    #: Those whose source was read outside an import.
    quoted: set[str] = set()
    #: Those that were only looked at during an import, each with whether its source was read.
    peeked: dict[str, bool] = {}
    looked_up: set[str] = set()
    #: A test file, a conftest, a script, or a module whose import did not come to its end.
    is_whole: bool = False


class Uses(Struct):
    names: set[Name] = set()
    #: The functions whose bodies count, and the statements that count for their effects.
    functions: set[Name] = set()
    effects: set[tuple[str, int]] = set()
    words: set[int] = set()


class _Mentioned(NamedTuple):
    names: frozenset[Name]
    words: frozenset[int]
    modules: frozenset[str]


class _Index(NamedTuple):
    """What is asked of a module for every job."""

    by_word: dict[int, list[str]]
    reaching_all: list[int]
    touching: list[tuple[Name, int]]


class UseFinder:
    """Most of the work is the same for all jobs of a run, and is done once."""

    def __init__(self, modules: Modules) -> None:
        self.modules, self._effects = modules, Effects(modules)
        self.mentioned, self.index = cache(self._mentioned), cache(self._index)
        modules.on_change += (self.mentioned.cache_clear, self.index.cache_clear)

    def uses(self, seen: Mapping[str, Seen], words: Iterable[str]) -> Uses:
        return _Search(self, seen).run(words)

    def _mentioned(self, path: str, code: Code) -> _Mentioned:
        meanings = [self.modules.meaning(path, reference) for reference in code.mentions]
        attributes = (word(name) for one in meanings for name in one.attributes)
        return _Mentioned(
            frozenset(name for one in meanings for name in one.names),
            frozenset([*code.words, *attributes]),
            frozenset(stem for one in meanings for stem in one.modules),
        )

    def _index(self, path: str) -> _Index:
        index = _Index({}, [], [])
        for name in self.modules.binders(path):
            index.by_word.setdefault(word(name), []).append(name)
        for number in range(len(self.modules.outline(path).statements)):
            effect = self._effects.of(path, number)
            index.reaching_all.extend([number] if effect.reaches_all else ())
            index.touching.extend((name, number) for name in effect.touches)
        return index


class _Search:
    def __init__(self, finder: UseFinder, seen: Mapping[str, Seen]) -> None:
        self._finder, self._modules, self._seen = finder, finder.modules, seen
        self._uses = Uses()
        self._waiting: list[Name] = []
        self._reached: set[tuple[str, int, bool]] = set()
        #: The modules that are mentioned as values, and so may be passed anywhere.
        self._passed: set[str] = set()
        self._touchers: dict[Name, list[tuple[str, int]]] = {}

    def run(self, words: Iterable[str]) -> Uses:
        uses, matched = self._uses, set[int]()
        for name in words:
            uses.words.add(word(name))
            # Code that has no outline may pass on whatever package it names.
            self._passed.update(self._modules.stems_of_package(name))
        for path, seen in self._seen.items():
            self._begin(path, seen)
        while self._waiting or uses.words - matched:
            while self._waiting:
                self._expand(*self._waiting.pop())
            new, matched = uses.words - matched, set(uses.words)
            for path in self._seen:
                by_word = self._finder.index(path).by_word
                for name in (name for one in by_word.keys() & new for name in by_word[one]):
                    self._use_name(path, name)
            if word(OPENING) in uses.words:
                opened = tuple(f"{stem}/" for stem in self._passed)
                self._add({(p, ALL) for p in self._seen if f"{stem_of(p)}/".startswith(opened)})
            if word("__subclasses__") in uses.words:
                self._reach_subclasses()
        return uses

    def _begin(self, path: str, seen: Seen) -> None:
        outline, index = self._modules.outline(path), self._finder.index(path)
        for name, number in index.touching:
            self._touchers.setdefault(name, []).append((path, number))
        for number in range(len(outline.statements)) if seen.is_whole else index.reaching_all:
            self._reach_effect(path, number)
        for function in outline.functions.keys() & {*seen.entered, *seen.quoted}:
            self._add({(path, function.partition(".")[0])})
            self._use_function(path, function)
        for own in [ALL] if seen.is_whole else seen.looked_up:
            self._use_name(path, own)

    def _expand(self, path: str, name: str) -> None:
        for toucher in self._touchers.get((path, name), ()):
            self._reach_effect(*toucher)
        if path not in self._seen:
            return
        binders = self._modules.binders(path)
        if name == ALL:
            for other in binders:
                self._use_name(path, other)
            for star in binders.get(ALL, {}).values():
                self._add(self._modules.meaning(path, star.target or ALL).names)
        for number in binders.get(name, ()):
            self._reach(path, number, by_name=True)

    def _reach_effect(self, path: str, number: int) -> None:
        self._uses.effects.add((path, number))
        self._reach(path, number, by_name=False)

    def _reach(self, path: str, number: int, by_name: bool) -> None:
        """A decorator can run a function without entering it only if it has read its source."""
        if (path, number, by_name) in self._reached:
            return
        self._reached.add((path, number, by_name))
        statement, seen = self._modules.outline(path).statements[number], self._seen[path]
        if statement.kind is not Kind.MAIN or seen.is_whole:
            self._use_code(path, statement.code)
        for function in seen.peeked.keys() & statement.functions:
            if by_name or seen.peeked[function]:
                self._use_function(path, function)

    def _reach_subclasses(self) -> None:
        for path in self._seen:
            for statement in self._modules.outline(path).statements:
                self._add({(path, name) for name in statement.binds if statement.bases})

    def _use_function(self, path: str, function: str) -> None:
        if (path, function) not in self._uses.functions:
            self._uses.functions.add((path, function))
            self._use_code(path, self._modules.outline(path).functions[function].code)

    def _use_code(self, path: str, code: Code) -> None:
        mentioned = self._finder.mentioned(path, code)
        self._add(mentioned.names)
        self._uses.words |= mentioned.words
        self._passed |= mentioned.modules

    def _use_name(self, path: str, name: str) -> None:
        self._add(self._modules.meaning(path, name).names)

    def _add(self, names: set[Name] | frozenset[Name]) -> None:
        new = names - self._uses.names
        self._uses.names |= new
        self._waiting += new
