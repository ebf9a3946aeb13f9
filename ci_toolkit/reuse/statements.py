"""Says whether the edit of a module matters to a job that has imported it. Pure."""

import sys
from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import cache, cached_property

from ci_toolkit.reuse.effects import Effects
from ci_toolkit.reuse.mentions import ALL, word
from ci_toolkit.reuse.modules import Modules, Name
from ci_toolkit.reuse.outline import EXPORTS, Kind, Outline, Statement
from ci_toolkit.reuse.trace import ModuleUse, Trace

#: Gives what a job has used of a module, or None if it has not imported that.
UseOf = Callable[[str], ModuleUse | None]


class NewCode:
    """The modules of the checkout as it is now."""

    def __init__(self, modules: Modules) -> None:
        self.modules, self.effects = modules, Effects(modules)
        self.surely_loaded = cache(self._surely_loaded)
        modules.on_change.append(self.surely_loaded.cache_clear)

    def _surely_loaded(self, path: str) -> set[str]:
        """The files and packages that come with a module, whatever the conditions."""
        above = (f"{path[:n]}/__init__.py" for n, letter in enumerate(path) if letter == "/")
        waiting = [path, *filter(self.modules.is_file, above)]
        found = set(waiting)
        for file in waiting:
            for statement in self.modules.outline(file).statements:
                if statement.loads and not statement.code.mentions:
                    new = set(self.modules.loaded_by(file, statement.loads)) - found
                    found |= new
                    waiting += (one for one in new if one.endswith(".py"))
        return found


class ModuleEdit:
    def __init__(
        self, path: str, old: Outline, new: Outline, code: NewCode, paths: Sequence[str]
    ) -> None:
        """`paths` are those of the tree by whose places a trace names its modules."""
        self._path, self._old, self._new, self._code = path, old, new, code
        self._modules, self._paths = code.modules, paths
        self.names = cache(self._names)
        self._modules.on_change.append(self.names.cache_clear)

    @cached_property
    def _differing(self) -> tuple[list[int], list[int]]:
        """The numbers of the statements that have gone, and of those that have come."""
        old, new = ([one.digest for one in side.statements] for side in (self._old, self._new))
        blocks = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
        ranges = [block[1:] for block in blocks if block[0] != "equal"]
        gone = [n for start, end, _, _ in ranges for n in range(start, end)]
        return gone, [n for _, _, start, end in ranges for n in range(start, end)]

    @cached_property
    def _functions(self) -> list[tuple[str, bool]]:
        """Those whose text has changed, each with whether its code has."""
        pairs = (
            (name, one, self._new.functions.get(name)) for name, one in self._old.functions.items()
        )
        return [
            (name, not new or new.body != old.body)
            for name, old, new in pairs
            if not new or new.text != old.text
        ]

    @property
    def changes_top_level(self) -> bool:
        return any(self._differing)

    def _names(self) -> dict[str, int]:
        """The names that are bound in another way, each with its word."""
        gone, come = self._differing
        statements = [
            *(self._old.statements[n] for n in gone),
            *(self._new.statements[n] for n in come),
        ]
        names = {
            name
            for one in statements
            if one.kind is not Kind.MAIN
            for name in self._modules.bound_by(self._path, one)
        }
        old, new = self._old.exports, self._new.exports
        if old is not None and new is not None:
            names |= {*old} ^ {*new}
        elif EXPORTS in names or old != new:
            names.add(ALL)
        return {name: word(name) for name in sorted(names)}

    def harm_to(self, trace: Trace, use: ModuleUse, use_of: UseOf) -> str:
        """How the job has used what changed. Empty if it has not."""
        module, used = trace.name_of(self._path), use.names.split()
        for name, is_code in self._functions:
            if name in (use.functions if is_code else use.quoted).split():
                return f"uses `{module}.{name}`, which changed"
        if not self.changes_top_level:
            return ""
        for name, its_word in self.names().items():
            may_meet = its_word in trace.words and not self._is_always_a_library(name, trace)
            if name != ALL and (name in used or may_meet):
                return f"uses `{module}.{name}`, which changed"
        if ALL in used or ALL in self.names() or use.is_listed:
            return f"uses all of `{module}`, whose top level changed"
        for number in self._differing[0]:
            if why := self._harm_of_loss(self._old.statements[number], number, use, use_of):
                return f"imports `{module}`, which no longer {why}"
        earlier = _Loading(self._code, trace, use_of, use.packages_before)
        return next(earlier.harms(self._path, self._differing[1]), "")

    def _is_always_a_library(self, name: str, trace: Trace) -> bool:
        """A new `import math` hides nothing from a job that knows no other `math`."""
        binders = (self._modules.binders(self._paths[n]).get(name, {}) for n in trace.modules)
        targets = {statement.target for own in binders for statement in own.values()}
        module = targets.pop().partition(":")[0] if len(targets) == 1 else ""
        return bool(module) and not self._modules.stems(self._path, module)

    def _harm_of_loss(self, old: Statement, number: int, use: ModuleUse, use_of: UseOf) -> str:
        if number in use.effects:
            return f"runs its former line {old.line} at import"
        if old.kind is Kind.IMPORT:
            for one in self._modules.loaded_by(self._path, old.loads):
                had_it = use_of(one) if one.endswith(".py") else one not in sys.stdlib_module_names
                if had_it and one not in self._code.surely_loaded(self._path):
                    return f"imports {one}"
        return ""


class _Loading:
    """Judges new statements, and all those of each module that they load for the first time."""

    def __init__(self, code: NewCode, trace: Trace, use_of: UseOf, packages_before: int) -> None:
        self._code, self._trace, self._use_of = code, trace, use_of
        #: A package that is loaded sooner than it was may miss a variable that is set for it.
        self._known = {*trace.packages.split()[:packages_before], *sys.stdlib_module_names}

    def harms(self, path: str, numbers: list[int] | range) -> Iterator[str]:
        modules, module = self._code.modules, self._trace.name_of(path)
        for number, statement in enumerate(modules.outline(path).statements):
            is_import = statement.kind is Kind.IMPORT
            loaded = list(modules.loaded_by(path, statement.loads)) if is_import else []
            if number not in numbers:
                self._known.update(() if statement.code.mentions else loaded)
                continue
            effect, place = self._code.effects.of(path, number), f"{path}:{statement.line}"
            if effect.reaches_all:
                yield f"imports `{module}`, where the changed {place} {effect.reaches_all}"
            for file, name in filter(self._is_used, sorted(effect.touches)):
                yield f"uses `{self._trace.name_of(file)}.{name}`, which {place} may now change"
            if statement.bases and word("__subclasses__") in self._trace.words:
                yield f"looks for subclasses, and {place} has one that changed"
            for one in (one for one in loaded if not (one in self._known or self._use_of(one))):
                self._known.add(one)
                if one.endswith(".py"):
                    yield from self.harms(one, range(len(modules.outline(one).statements)))
                else:
                    yield f"imports `{module}`, which now imports {one}"

    def _is_used(self, name: Name) -> bool:
        use = self._use_of(name[0])
        return bool(use and not {name[1], ALL}.isdisjoint(use.names.split()))
