"""What is stored with a pass of all that its job has used."""

import os

from msgspec import Struct

from ci_toolkit.reuse.modules import stem_of


class ModuleUse(Struct, frozen=True, array_like=True):
    """What a job has used of one module. Names have spaces between them."""

    names: str = ""
    #: The functions whose code counts, and those of which even the comments do.
    functions: str = ""
    quoted: str = ""
    #: The numbers of the statements that count for what they do at import.
    effects: tuple[int, ...] = ()
    #: Another module has gone through its names while that was imported.
    is_listed: bool = False
    #: How many of the trace's `packages` had been loaded before it.
    packages_before: int = 0


class Trace(Struct, frozen=True, kw_only=True):
    """A number is a file's place in the pass's tree."""

    modules: dict[int, ModuleUse] = {}
    #: The names that it may have taken from any module, as `mentions.word` gives them.
    words: frozenset[int] = frozenset()
    #: The checkout's top-level packages and modules, each with its stem.
    tops: tuple[tuple[str, str], ...] = ()
    #: All top-level names that it imported, in order.
    packages: str = ""
    #: The files of which every byte counts.
    read: frozenset[int]
    #: The modules of a stored trace that has no names. They count as read.
    entered: dict[int, str] = {}
    listed: frozenset[str]
    #: Folders, each with its slash, that a program was given.
    handed_over: tuple[str, ...]
    #: Names of modules, with spaces between them: those of the files above, and all others sought.
    found_here: str
    sought: str

    def has_read(self, place: int | None) -> bool:
        return place in self.read or place in self.entered

    def name_of(self, path: str) -> str:
        return self.import_of(path)[0]

    def import_of(self, path: str) -> tuple[str, str]:
        """A module's name, and the folder in which that name's first step is found."""
        stem = stem_of(path)
        for top, start in self.tops:
            if f"{stem}/".startswith(f"{start}/"):
                return top + stem[len(start) :].replace("/", "."), os.path.dirname(start)
        return stem.replace("/", "."), ""


def module_names(path: str) -> list[str]:
    """Every name by which a file or folder could be imported, the shortest first."""
    steps = path.removesuffix(".py").removesuffix("/__init__").split("/")
    return [".".join(steps[start:]) for start in reversed(range(len(steps)))]
