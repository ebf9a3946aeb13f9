"""Keeps the preloaded modules out of a fork's sight until it imports them.

An import then has the effects that it would have had. If the fork would have loaded something else,
or under other variables, it cannot load that any more, and asks to be replaced by a cold start.
"""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Container, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any, NamedTuple

from ci_toolkit.inside import imports, tracing
from ci_toolkit.inside.frameworks import PACKAGES

#: Native code reads variables unseen, so those that begin like this must all be the same for it.
_OF_NATIVE_CODE = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "NPY_", "NUMBA_", "ATEN_", "ONEDNN_", "DNNL_"),
    *("TORCH", "PYTORCH", "TRITON_", "JAX_", "XLA_", "TF_", "PJRT_", "TPU_", "LIBTPU", "GLOG_"),
    *("CUDA", "CUBLAS", "CUDNN", "NCCL_", "HIP", "ROC", "HSA_", "ASCEND_", "GRPC_"),
)
#: The parent's temp folder lasts for the whole run, so a module may keep its path.
_HARMLESS = ("TMPDIR", "PYTEST_CURRENT_TEST", "CI_TOOLKIT_")


class Import(NamedTuple):
    """One import of a library in the parent, with all that it loaded, saw and changed."""

    name: str
    #: Without those of the standard library, which stay in sight.
    modules: dict[str, Any]
    #: The top-level modules that it looked for in vain.
    missing: list[str]
    env: dict[str, str]
    variables_read: set[str]
    is_native: bool
    variables_set: dict[str, str | None]
    paths_added: list[tuple[int, str]]
    filters_added: list[Any]
    warnings: list[Any]


#: In the order in which they were made. Each may need all those before it.
made: list[Import] = []
#: Until then, a fork that differs from a cold start ends at once.
tests_have_begun = False
#: The fork collects only some files. Under plain pytest, earlier ones would have made the imports.
follows_other_files = False
#: Says why this fork is not as good as a cold start.
on_difference: Callable[[str], object] = str
_positions: dict[str, int] = {}
_shown = 0
#: The variables that are this fork's own, such as its devices. No import has read them.
_own: set[str] = set()
_known_finders: list[Any] = []
#: The frameworks' imports that have been shown ahead of their turn.
_early: list[Import] = []


def hide(parents_env: dict[str, str]) -> None:
    _own.update(changes(parents_env, dict(os.environ)))
    _positions.update((name, n) for n, one in enumerate(made) for name in one.modules)
    for one in made:
        for owner, attribute, module in _attributes_of(one):
            if vars(owner).get(attribute) is module:
                del vars(owner)[attribute]
    for name in _positions:
        sys.modules.pop(name, None)
    sys.path_importer_cache.clear()
    _known_finders[:] = [*sys.meta_path, _Finder, imports.Finder]
    sys.meta_path.insert(0, _Finder)


def keep_from_teardown() -> None:
    """To free the libraries at its exit, a fork would first have to copy nearly all their pages."""
    for name in _positions:
        sys.modules.pop(name, None)
    made.append(made)  # type: ignore[arg-type]  # A frozen list that holds itself is never freed.


def end_collection() -> None:
    """A file may have set a variable for a framework that was already in sight."""
    set_by_imports = {name for one in made for name in one.variables_set}
    for why in (why for one in _early for why in _other_variables(one, set_by_imports)):
        on_difference(why)


def has(name: str) -> bool:
    return _positions.get(name, -1) >= _shown


def is_library(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path


def is_measured(path: str) -> bool:
    """Whether coverage.py is to see the file's top level run."""
    coverage = getattr(sys.modules.get("coverage"), "Coverage", None)
    try:
        current = coverage and coverage.current()
        return bool(current and path.endswith(".py") and current._should_trace(path, None).trace)
    except Exception:
        return True


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not has(name):
            return None
        spec, kept = imports.spec_after(_Finder, name, path), made[_positions[name]].modules[name]
        if spec and spec.origin != getattr(getattr(kept, "__spec__", None), "origin", spec.origin):
            on_difference(f"another {name} comes first on the import path")
        elif spec and spec.loader:
            spec.loader = _Loader(spec.loader, spec)  # type: ignore[assignment]
        elif spec:  # A namespace package has no code to wait for.
            spec.loader = _Loader(None, spec)  # type: ignore[assignment]
        return spec


class _Loader:
    """Hands the preloaded module over. Code that only looks for a module gets no further."""

    def __init__(self, usual: Any, spec: ModuleSpec) -> None:
        self._usual, self._spec = usual, spec

    def __getattr__(self, name: str) -> Any:
        return getattr(self._usual, name)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, stand_in: Any) -> None:
        global _shown
        name = self._spec.name
        if not getattr(self._spec, "_initializing", False):
            on_difference(f"{name} is loaded by other means than an import")
        sys.modules.pop(name, None)
        while has(name):
            one, _shown = made[_shown], _shown + 1
            for why in _differences(one, name):
                on_difference(why)
                break
            _show(one)
        sys.modules.setdefault(name, made[_positions[name]].modules[name])


def _differences(one: Import, wanted: str) -> Iterator[str]:
    for package in PACKAGES.keys() & one.modules.keys():
        if wanted.partition(".")[0] == one.name.partition(".")[0]:
            continue
        if follows_other_files and not tests_have_begun:
            _early.append(one)
        else:
            yield f"{package} would be loaded before its import"
    yield from _other_variables(one)
    for name in (*one.modules, *one.missing):
        if name in sys.modules and sys.modules[name] is not one.modules.get(name):
            yield f"something else has taken the place of {name}"
    new_finders = [finder for finder in sys.meta_path if finder not in _known_finders]
    for name in one.missing:
        if PathFinder.find_spec(name):
            yield f"{one.name} would find {name}"
    for name, module in one.modules.items():
        file, package = str(_spec_of(module).origin), name.rpartition(".")[0]
        path = getattr(one.modules.get(package, sys.modules.get(package)), "__dict__", {}).get(
            "__path__"
        )
        found = None if package else PathFinder.find_spec(name)
        if found and found.has_location and _spec_of(module).name == name and found.origin != file:
            yield f"another {name} comes first on the import path"
        if is_measured(file):
            yield f"coverage measures {name}"
        if (path is not None or not package) and any(
            _claims(finder, name, path) for finder in new_finders
        ):
            yield f"an import hook changes {name}"


def _other_variables(one: Import, left_out: Container[str] = ()) -> Iterator[str]:
    for name in changes(one.env, dict(os.environ)):
        is_unseen = one.is_native and name.startswith(_OF_NATIVE_CODE) and name not in _own
        is_read = name in one.variables_read and not name.startswith(_HARMLESS)
        if (is_unseen or is_read) and name not in left_out:
            yield f"{one.name} is imported under another {name}"


def _claims(finder: Any, name: str, path: Any) -> bool:
    # pytest also rewrites whatever is named like a test file, as one of torch's own modules is.
    # That changes only the text of the library's assertions.
    if (rewritten := getattr(finder, "_must_rewrite", None)) is not None:
        return f"{name}.".startswith(tuple(f"{one}." for one in rewritten))
    is_ours = str(getattr(finder, "__module__", "")).startswith("ci_toolkit")
    try:
        return not is_ours and bool(finder.find_spec(name, path, None))
    except (AttributeError, KeyError):  # A namespace package looks for its parent, which is hidden.
        return False


def _spec_of(module: Any) -> ModuleSpec:
    """An attribute of a lazy module may import more."""
    return getattr(module, "__dict__", {}).get("__spec__") or ModuleSpec("", None)


def _show(one: Import) -> None:
    sys.modules.update(one.modules)
    for owner, attribute, module in _attributes_of(one):
        vars(owner).setdefault(attribute, module)
    set_variables(one.variables_set)
    for position, path in one.paths_added:
        sys.path.insert(position if position == 0 else len(sys.path), path)
    warnings.filters[:0] = one.filters_added  # type: ignore[index]
    warnings._filters_mutated()  # type: ignore[attr-defined]
    try:
        for warning in one.warnings:
            _warn_again(warning, one)
    except Warning as error:  # The import itself might have caught it, or ended halfway.
        on_difference(f"{one.name} raises {type(error).__name__} as it is imported")
    imports.announce(one.modules)
    tracing.note_imports([*one.modules, *one.missing])


def changes(before: dict[str, str], now: dict[str, str]) -> dict[str, str | None]:
    return {k: now.get(k) for k in sorted({*now, *before}) if now.get(k) != before.get(k)}


def set_variables(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _attributes_of(one: Import) -> Iterator[tuple[Any, str, Any]]:
    """The modules that it added to a package which was loaded before."""
    for name, module in one.modules.items():
        package, _, attribute = name.rpartition(".")
        if package not in one.modules and hasattr(owner := sys.modules.get(package), "__dict__"):
            yield owner, attribute, module


def _warn_again(warning: Any, one: Import) -> None:
    file, line = warning.filename, warning.lineno
    if "/ci_toolkit/inside/" in file:  # It was meant for the line that imports the library.
        frame: Any = sys._getframe()
        while "/ci_toolkit/inside/" in (file := frame.f_code.co_filename) or "importlib" in file:
            frame = frame.f_back
        line, names = frame.f_lineno, frame.f_globals
    else:
        modules = (*one.modules.values(), *list(sys.modules.values()))
        names = next((vars(m) for m in modules if _spec_of(m).origin == file), {})
    module, registry = names.get("__name__") or file, names.setdefault("__warningregistry__", {})
    warnings.warn_explicit(warning.message, warning.category, file, line, module, registry)
