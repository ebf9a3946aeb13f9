"""Says what a top-level statement may do at import, beyond binding its names. Pure."""

import re
from functools import cache
from typing import NamedTuple

from ci_toolkit.reuse.mentions import ASSIGNED, Code
from ci_toolkit.reuse.modules import Modules, Name
from ci_toolkit.reuse.outline import Kind, Statement

#: A call of one of these only makes a value, and a subclass of one is registered nowhere.
_HARMLESS = re.compile(
    r"""
    builtins\.(?!(open|exec|eval|next|print|input|exit|quit|globals|vars|locals|__import__)\b).*
    | (abc|collections|contextlib|copy|dataclasses|enum|fractions|functools|inspect|itertools|math
       |operator|pathlib|platform|re|string|textwrap|types|typing|typing_extensions|packaging
       |os\.path|contextvars)\..*
    | os\.(getenv|environ\.get) | sys\.(version_info|platform).* | warnings\.(warn|deprecated)
    | logging\.getLogger | threading\.(R?Lock|local)
    | importlib\.(util\.find_spec|metadata\.version)
    | unittest\.(TestCase|skip\w*) | pytest\.(mark\..*|param) | attrs?\.(define|frozen|field)
    | triton\.(jit|autotune|heuristics|Config|cdiv|next_power_of_2|constexpr_function
               |language\.constexpr)
    | torch\.(nn\.[A-Z]\w*|autograd\.(Function|function\..*)|(cuda\.)?amp\.custom_[fb]wd|no_grad
              |enable_grad|inference_mode|compile|compiler\.disable|jit\.(ignore|unused|export)
              |tensor|device|[fi]info|Size|Tensor|utils\.data\.\w*Dataset)
    | jax\.(jit|vmap|custom_[jv][jv]p|named_call|checkpoint|tree_util\.Partial)
    | (flax\.(linen|nnx)|equinox)\.(Module|compact|field|filter_jit)
    | (flax\.struct|chex)\.dataclass
    | numpy\.(a(sa)?rray|dtype|[fi]info|float\d+|u?int\d+) | numba\.n?jit
    """,
    re.X,
)


class Effect(NamedTuple):
    #: Why it may matter to every file that imports its module. Empty if it does not.
    reaches_all: str = ""
    #: The containers and objects that it may change.
    touches: frozenset[Name] = frozenset()


class Effects:
    def __init__(self, modules: Modules) -> None:
        self._modules, self.of = modules, cache(self._of)
        modules.on_change.append(self.of.cache_clear)

    def _of(self, path: str, number: int) -> Effect:
        statement = self._modules.outline(path).statements[number]
        if statement.kind is Kind.EFFECT:
            return Effect("runs at import")
        if statement.kind is Kind.MAIN or not (statement.code.runs or statement.bases):
            return Effect()
        walk = _Walk(self._modules)
        try:
            walk.statement(path, statement)
        except _Outside as outside:
            return Effect(f"runs `{outside}` at import")
        except RecursionError:
            return Effect("runs at import")
        return Effect(touches=frozenset(walk.touches))


class _Outside(Exception):
    """Code runs that could do anything."""


class _Walk:
    """Goes through all of the checkout's code that one statement may run."""

    def __init__(self, modules: Modules) -> None:
        self._modules, self._seen = modules, set[object]()
        self.touches: set[Name] = set()

    def statement(self, path: str, statement: Statement) -> None:
        runs_own = [self._run(path, reference) for reference in statement.code.runs]
        for base in statement.bases:
            self._inherit(path, base)
        if any(runs_own) and statement.kind is Kind.OBJECT:  # It may be given what it runs.
            for reference in statement.code.mentions:
                self._run(path, reference)
        elif any(runs_own):
            self._touch(path, statement.code)

    def _run(self, path: str, reference: str) -> bool:
        """Returns whether it is the checkout's own."""
        meaning = self._modules.meaning(path, reference)
        is_assigned = reference.endswith(ASSIGNED)
        for other in sorted(meaning.outside):
            if is_assigned or not _HARMLESS.fullmatch(other):
                raise _Outside(other.removeprefix("builtins.").removesuffix(f".{ASSIGNED}"))
        for name, attributes in meaning.ends:
            for number, binder in self._modules.binders(name[0])[name[1]].items():
                if attributes or binder.kind not in (Kind.FUNCTION, Kind.CONSTANT):
                    self.touches.update((name[0], bound) for bound in binder.binds)
                if not is_assigned and self._is_new(name[0], number):
                    self._call(name, binder)
        return bool(meaning.ends)

    def _call(self, name: Name, binder: Statement) -> None:
        path = name[0]
        if binder.kind is Kind.FUNCTION:
            if any(self._run(path, decorator) for decorator in binder.code.runs):
                raise _Outside(name[1])  # Its decorator's wrapper runs, which has not been read.
        else:
            for reference in binder.bases if binder.kind is Kind.CLASS else binder.code.mentions:
                self._run(path, reference)
        for function in binder.functions:
            self._enter(path, function)

    def _enter(self, path: str, function: str) -> None:
        code = self._modules.outline(path).functions[function].code
        self._touch(path, code)
        for reference in code.runs:
            self._run(path, reference)

    def _inherit(self, path: str, base: str) -> None:
        meaning = self._modules.meaning(path, base)
        for outside in sorted(meaning.outside):
            if not _HARMLESS.fullmatch(outside):
                raise _Outside(outside)
        for (file, name), _ in meaning.ends:
            for number, binder in self._modules.binders(file)[name].items():
                if not self._is_new(file, number, "base"):
                    continue
                is_class = binder.kind is Kind.CLASS
                for other in binder.bases if is_class else binder.code.mentions:
                    self._inherit(file, other)
                hooks = [one for one in binder.functions if one.endswith(".__init_subclass__")]
                for hook in hooks:
                    self._enter(file, hook)
                if self._has_own_metaclass(file, binder) or hooks:
                    self.touches.add((file, name))

    def _has_own_metaclass(self, path: str, statement: Statement) -> bool:
        return any([self._run(path, reference) for reference in statement.metaclasses])  # noqa: C419

    def _touch(self, path: str, code: Code) -> None:
        for reference in code.mentions:
            for (file, name), _ in self._modules.meaning(path, reference).ends:
                kinds = {binder.kind for binder in self._modules.binders(file)[name].values()}
                self.touches.update([(file, name)] if kinds & {Kind.OBJECT, Kind.EFFECT} else ())

    def _is_new(self, *key: object) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new
