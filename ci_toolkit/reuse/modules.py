"""Follows a reference through the imports of a checkout's modules, to all that it may mean."""

import os
from collections.abc import Callable, Container, Iterator, Mapping
from functools import cache

from msgspec import Struct

from ci_toolkit.reuse.mentions import ALL, OPENING, extended
from ci_toolkit.reuse.outline import Outline, Statement

#: A module's path, and one of its names.
Name = tuple[str, str]


class Meaning(Struct):
    #: The names on the way, whether or not they are bound.
    names: set[Name] = set()
    #: The names that are defined where they stand, each with the attributes that follow.
    ends: set[tuple[Name, tuple[str, ...]]] = set()
    #: The modules that it may be, each as its stem.
    modules: set[str] = set()
    #: Dotted names from outside the checkout.
    outside: set[str] = set()
    #: The attributes that are taken of something which is not known.
    attributes: set[str] = set()


def stem_of(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__")


def top_of(name: str, path: str) -> tuple[str, str]:
    """The first step of a module's name, and the stem that it stands for."""
    top, *rest = name.split(".")
    return top, stem_of(path).rsplit("/", len(rest))[0]


class Modules:
    """Only a trace tells which packages are the checkout's, so `learn` must come first."""

    def __init__(
        self,
        is_file: Callable[[str], bool],
        folders: Container[str],
        outline: Callable[[str], Outline],
    ) -> None:
        self.is_file, self._folders, self.outline = is_file, folders, outline
        self._tops: dict[str, set[str]] = {}
        self._asked: set[str] = set()
        self.binders, self.meaning = cache(self._binders), cache(self._meaning)
        #: Called when earlier answers no longer hold.
        self.on_change = [self.meaning.cache_clear]

    def learn(self, top: str, stem: str) -> None:
        if stem not in (stems := self._tops.setdefault(top, set())):
            stems.add(stem)
            for forget in self.on_change if top in self._asked else ():
                forget()

    def stems_of_package(self, module: str) -> set[str]:
        """Those of the top-level package, if it is the checkout's."""
        return self._tops.get(module.partition(".")[0], set())

    def file_of(self, stem: str) -> str:
        return next(filter(self.is_file, (f"{stem}/__init__.py", f"{stem}.py")), "")

    def stems(self, importer: str, module: str) -> list[str]:
        """Where a module may be. It is empty for one from outside."""
        steps = [step for step in module.split(".") if step]
        if level := len(module) - len(module.lstrip(".")):
            return [os.path.normpath(os.path.join(importer, *[".."] * level, *steps))]
        self._asked.add(steps[0])
        return ["/".join([stem, *steps[1:]]) for stem in self.stems_of_package(module)]

    def loaded_by(self, importer: str, reference: str) -> Iterator[str]:
        """The files that an import runs, or else the outside package that it loads."""
        module, _, name = reference.partition(":")
        if not (stems := self.stems(importer, module)):
            yield module.partition(".")[0]
        for stem in stems:
            steps = [*stem.split("/"), *filter(None, [name])]
            first = max(stem.count("/") + 2 - len(module.lstrip(".").split(".")), 1)
            files = (self.file_of("/".join(steps[:n])) for n in range(first, len(steps) + 1))
            yield from filter(None, files)

    def exported_by(self, path: str, seen: tuple[str, ...] = ()) -> set[str]:
        """All that `import *` could take from a module. It has `ALL` if that is not known."""
        names = {*self.binders(path), *(self.outline(path).exports or ())} - {ALL}
        for star in () if path in seen else self.binders(path).get(ALL, {}).values():
            names |= self.bound_by(path, star, (*seen, path))
        return names

    def bound_by(self, path: str, statement: Statement, seen: tuple[str, ...] = ()) -> set[str]:
        if not statement.target.endswith(ALL):
            return set(statement.binds)
        files = [self.file_of(stem) for stem in self.stems(path, statement.target[:-2])]
        is_known = files and all(files)
        return {n for file in files for n in self.exported_by(file, seen)} if is_known else {ALL}

    def _binders(self, path: str) -> Mapping[str, dict[int, Statement]]:
        found: dict[str, dict[int, Statement]] = {}
        for number, statement in enumerate(self.outline(path).statements):
            for name in statement.binds:
                found.setdefault(name, {})[number] = statement
        return found

    def _meaning(self, path: str, reference: str) -> Meaning:
        self._follow(path, reference, meaning := Meaning(), set())
        return meaning

    def _follow(self, path: str, reference: str, found: Meaning, seen: set[Name]) -> None:
        # A name may be bound to an attribute of itself, which would grow without end.
        if (path, reference) in seen or len(reference) > 500:
            return
        seen.add((path, reference))
        module, is_imported, rest = reference.rpartition(":")
        chain = tuple(rest.split(".")) if rest else ()
        if not is_imported:
            if not self._look_in(path, chain, found, seen):
                found.outside.add(f"builtins.{reference}")
        elif stems := self.stems(path, module):
            for stem in stems:
                self._descend(stem, chain, found, seen)
        else:
            found.outside.add(".".join([module, *chain]))

    def _descend(self, stem: str, chain: tuple[str, ...], found: Meaning, seen: set[Name]) -> None:
        if not chain:
            found.modules.add(stem)
            return
        file, inner = self.file_of(stem), f"{stem}/{chain[0]}"
        is_bound = file and self._look_in(file, chain, found, seen)
        if inner in self._folders or self.file_of(inner):
            self._descend(inner, chain[1:], found, seen)
        elif not is_bound:  # It is made on demand, or by native code.
            found.attributes.update(chain)
            found.outside.add(".".join([stem, *chain]))

    def _look_in(self, path: str, chain: tuple[str, ...], found: Meaning, seen: set[Name]) -> bool:
        """Returns whether the module is known to bind the chain's first name."""
        name, binders = ALL if chain[0] == OPENING else chain[0], self.binders(path)
        found.names.add((path, name))
        if name == ALL:
            return True
        for statement in binders.get(name, {}).values():
            if statement.target:
                self._follow(path, extended(statement.target, chain[1:]), found, seen)
            else:
                found.ends.add(((path, name), chain[1:]))
                found.attributes.update(chain[1:])
        is_bound = name in binders
        for star in binders.get(ALL, {}).values():
            stems = self.stems(path, module) if (module := star.target[:-2]) else []
            if not (stems or name in binders):
                found.outside.add(".".join([module or path, *chain]))
            for stem in (stem for stem in stems if (stem, ".".join(chain)) not in seen):
                seen.add((stem, ".".join(chain)))
                file, inner = self.file_of(stem), f"{stem}/{name}"
                is_bound |= bool(file) and self._look_in(file, chain, found, seen)
                if inner in self._folders or self.file_of(inner):
                    self._descend(inner, chain[1:], found, seen)
                    is_bound = True
        return is_bound
