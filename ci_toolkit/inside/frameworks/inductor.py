"""What we know about the caches of `torch.compile`. It has three layers.

Autograd's layer skips the user's backward, decompositions and tensor subclasses, so its entries
keep the salt. The graph's layer comes after those have been traced, and lasts unless something
changes Inductor itself. A kernel's key is its source, so kernels always last.
"""

from __future__ import annotations

import hashlib
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from ci_toolkit.inside import HOOK_FOLDER
from ci_toolkit.inside.caching import store
from ci_toolkit.inside.frameworks import triton
from ci_toolkit.inside.frameworks.cache import Cache
from ci_toolkit.inside.imports import when_loaded

CACHE = Cache(
    "inductor",
    "TORCHINDUCTOR_CACHE_DIR",
    salted_by="TORCH_COMPILE_CACHE_KEY_TAG",
    products="fxgraph/*/*/*",
    for_tracing={"TORCHINDUCTOR_AUTOGRAD_CACHE": "0", "TORCHINDUCTOR_FX_GRAPH_CACHE": "0"},
)
#: A mention of Inductor, other than of the parts with which code only sets it up or looks at it.
_REACHES_IN = re.compile(
    rb"torch(\.| import )_decomp\b|\b_inductor(\.| import | as )"
    rb"(?!(config|utils|metrics|exc|test_case|cudagraph_mark_step_begin|aoti_\w+|list_\w+)\b(?!,))"
)
_TRUSTED = ("torch", "torchgen", "functorch", "functools", "builtins", "_operator", "ci_toolkit")
_TABLES = {
    "torch._inductor.lowering": "lowerings",
    "torch._inductor.decomposition": "decompositions",
}
#: A build with larger inputs has a model's weights in it.
_LARGEST_INPUT = 16 * 2**20
#: The keys of the graphs that may outlast the run.
_lasting: set[str] = set()
#: For each plain header that stands in for a precompiled one, the call that makes the real one.
_deferred: dict[str, Callable[[], str]] = {}


def temp_cache_name(user: str) -> str:
    """The folder that Inductor uses under the temp folder, unless it is given another."""
    return "torchinductor_" + "".join("_" if char in '\\/:*?"<>|' else char for char in user)


def patch_cache() -> None:
    codecache = sys.modules["torch._inductor.codecache"]
    if HOOK_FOLDER not in sys.path:  # Its compile workers get sys.path as their PYTHONPATH.
        library = os.path.dirname(os.__file__)
        sys.path.insert(sys.path.index(library) if library in sys.path else 0, HOOK_FOLDER)
    _patch_builds(codecache, sys.modules["torch._inductor.cpp_builder"])
    _patch_graphs(codecache, sys.modules["torch.compiler.config"])
    when_loaded("torch._functorch._aot_autograd.autograd_cache", _patch_autograd)


def _patch_graphs(codecache: Any, config: Any) -> None:
    graphs = codecache.FxGraphCache
    usual_hash = store.expect(codecache.compiled_fx_graph_hash, "gm")
    usual_lookup = store.expect(graphs._lookup_graph, "key")
    usual_save = store.expect(graphs._save_graph, "key", "compiled_graph")
    folder_of = store.expect(graphs._get_tmp_dir_for_key, "key")
    str.strip(config.cache_key_tag)

    def compiled_fx_graph_hash(gm: Any, *more: Any, **named: Any) -> Any:
        salt, is_plain = store.settings().salt, not _is_customised()
        tag = config.cache_key_tag.replace(salt, "")
        with config.patch(cache_key_tag=tag + ("".join(_custom_ops(gm)) if is_plain else salt)):
            key, lines = usual_hash(gm, *more, **named)
        if is_plain and store.is_ours(folder_of(key)):
            _lasting.add(key)
        return key, lines

    def _lookup_graph(key: str, *more: Any, **named: Any) -> Any:
        store.note("keyed", key)
        if key in _lasting and store.is_ours(folder := folder_of(key)):
            for name, data in store.load(CACHE.name, key, *_graph_host()).items():
                codecache.write_atomic(f"{folder}/{name}", data, make_dirs=True)
        found = usual_lookup(key, *more, **named)
        if found and found[0]:
            store.note("hit", CACHE.name)
        return found

    def _save_graph(key: str, compiled_graph: Any, *more: Any, **named: Any) -> None:
        if store.is_ours(os.environ.get(triton.CACHE.variable)):
            # Those kernels have entries of their own, and a bundle holds this run's paths.
            compiled_graph._triton_bundle = None
        usual_save(key, compiled_graph, *more, **named)
        code = re.sub(r"(?m)^\s*#.*", "", compiled_graph.source_code)
        if key in _lasting and store.is_ours(folder := folder_of(key)):
            with suppress(OSError):
                names = [name for name in os.listdir(folder) if not name.startswith(".")]
                if names and store.settings().work not in code:
                    files = {name: store.read(f"{folder}/{name}") for name in names}
                    store.save(CACHE.name, key, *_graph_host(), files=files)

    codecache.compiled_fx_graph_hash = compiled_fx_graph_hash
    graphs._lookup_graph, graphs._save_graph = (
        staticmethod(_lookup_graph),
        staticmethod(_save_graph),
    )


def _graph_host() -> tuple[str, ...]:
    """A graph holds the vector width of its C++ kernels, and the choices of autotuning."""
    return store.processor(), store.interpreter(), store.settings().devices


def _custom_ops(gm: Any) -> Iterator[str]:
    """The key has only an op's name. Its schema and its fake function shape the code too."""
    torch = sys.modules["torch"]
    graphs = (module.graph for module in gm.modules() if isinstance(module, torch.fx.GraphModule))
    yield "ci-toolkit"
    for node in (node for graph in graphs for node in graph.nodes):
        ops = [one for one in (node.target, *node.args) if isinstance(one, torch._ops.OpOverload)]
        for op in (op for op in ops if op.namespace not in ("aten", "prims")):
            results = [
                (one.shape, one.dtype, one.device, one.layout == torch.strided and one.stride())
                if isinstance(one, torch.Tensor)
                else type(one)
                for one in torch.utils._pytree.tree_leaves(node.meta.get("val"))
            ]
            yield f"{op._schema} {op.tags} {results}"


def _is_customised() -> bool:
    """Whether any code but torch's may take part in lowering a graph.

    Lowerings and decompositions show in their tables. A pattern or a patch does not, so it is
    enough that a loaded module mentions Inductor's insides.
    """
    for module, table in _TABLES.items():
        for function in list(getattr(sys.modules.get(module), table, {}).values()):
            if str(getattr(function, "__module__", None) or "torch").split(".")[0] not in _TRUSTED:
                return True
    others = (one for name, one in list(sys.modules.items()) if name.split(".")[0] not in _TRUSTED)
    files = (getattr(one, "__dict__", {}).get("__file__") for one in others)
    program = (
        os.fsencode(" ".join(getattr(sys, "orig_argv", ()))) if sys.argv[:1] == ["-c"] else b""
    )
    return bool(_REACHES_IN.search(program)) or any(
        _reaches_in(file) for file in files if isinstance(file, str) and file.endswith(".py")
    )


@lru_cache(None)
def _reaches_in(file: str) -> bool:
    """What Inductor has written itself is loaded as modules too."""
    generated = (store.settings().work, os.environ.get(CACHE.variable) or store.settings().work)
    try:
        source = b"" if file.startswith(generated) else store.read(file)
    except OSError:
        return False
    return (b"_inductor" in source or b"_decomp" in source) and bool(_REACHES_IN.search(source))


def _patch_autograd(module: Any) -> None:
    """Its entries never hit in another run, and nothing trims a folder of the user's."""
    with suppress(AttributeError):
        usual = module.AOTAutogradCache._get_tmp_dir

        def _get_tmp_dir() -> Any:
            given = store.settings()
            theirs = given.theirs.get(CACHE.variable)
            is_theirs = theirs and os.path.dirname(usual()) == os.path.abspath(theirs)
            return f"{given.work}/aotautograd" if is_theirs else usual()

        module.AOTAutogradCache._get_tmp_dir = staticmethod(_get_tmp_dir)


def _patch_builds(codecache: Any, builders: Any) -> None:
    builder, isa = builders.CppBuilder, sys.modules["torch._inductor.cpu_vec_isa"].VecISA
    usual_build = store.expect(builder.build, "self")
    usual_check = store.expect(isa.check_build, "self", "code")
    target_of = store.expect(builder.get_target_file_path, "self")
    version_of = store.expect(builders.get_compiler_version_info, "compiler")
    compiler, torch_key = builders.get_cpp_compiler, codecache.torch_key

    def toolchain() -> tuple[object, ...]:
        return torch_key(), version_of(compiler()), store.processor(), store.interpreter()

    def build(self: Any, *more: Any, **named: Any) -> Any:
        target, command = target_of(self), self.get_command_line()
        if f"-o {target} " not in f"{command} ":
            return usual_build(self, *more, **named)
        key = store.is_ours(target) and _portable(command.replace(f"-o {target}", "-o"))
        for data in store.load(CACHE.name, key, *toolchain()).values() if key else ():
            store.note("hit", CACHE.name)
            return store.write_whole(target, data)
        began, draft = time.perf_counter(), store.draft_of(target)
        for stand_in, precompile in list(_deferred.items()):
            command = command.replace(stand_in, precompile()) if stand_in in command else command
        # The linker writes in place, and Inductor loads whatever a killed one has left.
        self.get_command_line = lambda: command.replace(f"-o {target}", f"-o {draft}")
        try:
            result = usual_build(self, *more, **named)
        finally:
            del self.get_command_line
        os.replace(draft, target)
        if target.endswith((".so", ".o")):
            store.note("miss", CACHE.name, time.perf_counter() - began)
        if key:
            store.save(CACHE.name, key, *toolchain(), files={"built": store.read(target)})
        return result

    def check_build(self: Any, code: str) -> bool:
        """Each process would start another Python, and import torch there, for each vector unit."""
        if not store.is_ours(os.environ.get(CACHE.variable)):
            return bool(usual_check(self, code))
        key = (code, self.build_arch_flags(), *toolchain())
        if not store.load(CACHE.name, *key):
            if not usual_check(self, code):
                return False
            store.save(CACHE.name, *key, files={"works": b""})
        return True

    builder.build, isa.check_build = build, check_build
    if usual_header := getattr(codecache, "_precompile_header", None):
        store.expect(usual_header, "header")

        def _precompile_header(header: str, *more: Any, **named: Any) -> Any:
            """It takes longer than several kernels, so it waits until one must be compiled."""
            if not store.is_ours(os.environ.get(CACHE.variable)):
                return usual_header(header, *more, **named)
            _, path = codecache.write(f"#include <{header}>\n", "h", extra=ascii((more, named)))
            _deferred[path] = partial(usual_header, header, *more, **named)
            return path

        codecache._precompile_header = _precompile_header


def _portable(command: str) -> str:
    """The command with its inputs' digests, and without the paths that differ between runs.

    It is empty if the build takes anything from the checkout, whose headers we cannot follow.
    """
    given = store.settings()
    work, inputs = re.escape(given.work), []

    def digest(path: re.Match[str]) -> str:
        data = store.read(path[0]) if os.path.isfile(path[0]) else b""
        inputs.append(re.sub(os.fsencode(f'#include "{work}'), b'#include "', data))
        return hashlib.sha256(inputs[-1]).hexdigest()

    command = re.sub(rf"{work}\S*", digest, command)
    for place in (os.path.dirname(sys.modules["torch"].__path__[0]), sys.prefix, sys.base_prefix):
        command = command.replace(f"{place}/", "")
    own_files = f"{given.checkout}/"
    is_ours = own_files not in command and all(os.fsencode(own_files) not in one for one in inputs)
    return command if is_ours and sum(map(len, inputs)) <= _LARGEST_INPUT else ""
