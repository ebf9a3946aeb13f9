"""What we know about Triton.

Its own key lacks a constant that a kernel reads as `module.NAME`, and has the kernel's line number.
Ours is what its front end makes, which has every constant and callee, and no place in a file.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from typing import Any

from ci_toolkit.inside import tracing
from ci_toolkit.inside.caching import store
from ci_toolkit.inside.frameworks.cache import Cache

# Triton puts this variable's value into its key, and takes any word that is not "true" for false.
CACHE = Cache("triton", "TRITON_CACHE_DIR", salted_by="LLVM_ENABLE_TIMING", products="*/__grp__*")
_TUNED = ".autotune.json"
#: The compile that this thread has begun: when, and what the front end has made for it.
_current = threading.local()


def patch_cache() -> None:
    """Triton 3.5 brought `get_cache_key`."""
    triton, compiler = sys.modules["triton"], sys.modules["triton.compiler.compiler"]
    try:
        _patch_key(triton, compiler)
    except (AttributeError, KeyError, TypeError):
        if tracing.VARIABLE in os.environ:  # Its own hit would skip the functions of a kernel.
            os.environ.setdefault("TRITON_ALWAYS_COMPILE", "1")
        raise
    _patch_files(sys.modules["triton.runtime.cache"].FileCacheManager)


def _patch_key(triton: Any, compiler: Any) -> None:
    names = ("target", "options", "codegen_fns", "module_map", "context")
    usual_key = store.expect(
        compiler.get_cache_key, "src", "backend", "backend_options", "env_vars"
    )
    usual_ir = store.expect(compiler.ASTSource.make_ir, "self", *names)
    text_of, knobs = compiler.ir.module.str_nodebug, triton.knobs.compilation
    autotuner: Any = sys.modules["triton.runtime.autotuner"]
    usual_variables, filter_traceback = (
        autotuner.get_cache_invalidating_env_vars,
        compiler.filter_traceback,
    )

    def get_cache_key(src: Any, backend: Any, backend_options: Any, env_vars: Any) -> Any:
        _current.began = time.perf_counter()
        # These read or write files of the user's while they compile.
        is_debugged = knobs.override or knobs.dump_ir or getattr(backend_options, "ir_override", "")
        if is_debugged or not isinstance(src, compiler.ASTSource):
            salt = store.settings().salt if is_debugged else ""
            return usual_key(src, backend, backend_options, _unsalted(env_vars)) + salt
        context = compiler.ir.context()
        compiler.ir.load_dialects(context)
        backend.load_dialects(context)
        functions = backend.get_codegen_implementation(backend_options)
        try:
            made = src.make_ir(
                backend.target, backend_options, functions, backend.get_module_map(), context
            )
        except Exception as error:
            filter_traceback(error)
            raise
        _current.made = src, backend_options, made, context
        host = store.processor() if backend.target.backend == "cpu" else ""
        source = _Source((text_of(made), src.name, src.ext, knobs.store_binary_only, host))
        return usual_key(source, backend, backend_options, _unsalted(env_vars))

    def make_ir(self: Any, target: Any, options: Any, *more: Any, **named: Any) -> Any:
        """A second run of the front end would cost time, and repeat what a kernel prints."""
        made = vars(_current).pop("made", None)
        if made and made[0] is self and made[1] is options:
            return made[2]
        return usual_ir(self, target, options, *more, **named)

    compiler.get_cache_key, compiler.ASTSource.make_ir = get_cache_key, make_ir
    autotuner.get_cache_invalidating_env_vars = lambda: _unsalted(usual_variables())


class _Source:
    """Takes the place of a kernel's source in Triton's own key."""

    def __init__(self, facts: object) -> None:
        self.hash = lambda: ascii(facts)


def _unsalted(variables: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if value != store.settings().salt}


def _patch_files(manager: Any) -> None:
    """Triton's folder gets a copy of each entry that is used, since Inductor looks there too."""
    usual_get_group = store.expect(manager.get_group, "self", "filename")
    usual_put_group = store.expect(manager.put_group, "self", "filename", "group")
    usual_get = store.expect(manager.get_file, "self", "filename")
    usual_put = store.expect(manager.put, "self", "data", "filename")

    def get_group(self: Any, filename: str) -> Any:
        group = usual_get_group(self, filename)
        if store.is_ours(self.cache_dir):
            store.note("keyed", self.key)
            if not group and (files := store.load(CACHE.name, self.key, filename)):
                group = {name: usual_put(self, data, name) for name, data in files.items()}
                usual_put_group(self, filename, group)
        if group:
            store.note("hit", CACHE.name)
        return group

    def put_group(self: Any, filename: str, group: dict[str, str]) -> Any:
        now = time.perf_counter()
        store.note("miss", CACHE.name, now - getattr(_current, "began", now))
        if store.is_ours(self.cache_dir):
            files = {name: store.read(path) for name, path in group.items()}
            store.save(CACHE.name, self.key, filename, files=files)
        return usual_put_group(self, filename, group)

    def get_file(self: Any, filename: str) -> Any:
        path = usual_get(self, filename)
        if not path and (key := _key_of_file(self, filename)):
            for data in store.load(CACHE.name, *key).values():
                return usual_put(self, data, filename)
        return path

    def put(self: Any, data: Any, filename: str, *more: Any, **named: Any) -> Any:
        path = usual_put(self, data, filename, *more, **named)
        if key := _key_of_file(self, filename):
            store.save(CACHE.name, *key, files={filename: store.read(path)})
        return path

    manager.get_group, manager.put_group = get_group, put_group
    manager.get_file, manager.put = get_file, put


def _key_of_file(manager: Any, filename: str) -> tuple[str, ...]:
    """For a launcher, and for the results of autotuning if the user has Triton store them."""
    if not (filename.endswith((".so", _TUNED)) and store.is_ours(manager.cache_dir)):
        return ()
    host = store.settings().devices if filename.endswith(_TUNED) else store.interpreter()
    return manager.key, filename, sys.modules["triton"].__version__, host
