"""The compile caches that we keep, one row each."""

from collections.abc import Mapping
from typing import NamedTuple


class Cache(NamedTuple):
    name: str
    #: The variable that names its folder, and the others that go with our folder.
    variable: str
    settings: Mapping[str, str] = {}
    #: The packages whose versions keep its entries apart. With none, it is not Python's.
    packages: tuple[str, ...] = ()
    #: Its own key leaves some code out, so the checkout's digest goes into this variable. If that
    #: is `variable`, each checkout has its own folder.
    salted_by: str = ""
    #: These switch off the layers that skip the user's code.
    unsafe_layers_off: Mapping[str, str] = {}
    #: Globs for the files that hold autotuning results.
    autotuning: tuple[str, ...] = ()
    #: Globs for the files that hold the folder's own path.
    unmovable: tuple[str, ...] = ()
    #: It finds its own damaged entries.
    heals: bool = False


CACHES = (
    Cache(
        "jax",
        "JAX_COMPILATION_CACHE_DIR",
        {
            # By default, only what took a second to compile is stored, and tests have little of it.
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES": "-1",
            # XLA's store of autotuning results would put the folder's path into every key.
            "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES": "none",
        },
        packages=("jax", "libtpu"),
        autotuning=("xla_gpu_per_fusion_autotune_cache_dir/*",),
    ),
    # The key lacks a constant that a kernel reaches as `module.NAME`.
    Cache(
        "triton",
        "TRITON_CACHE_DIR",
        packages=("triton", "pytorch_triton"),
        salted_by="TRITON_CACHE_DIR",
        unsafe_layers_off={"TRITON_ALWAYS_COMPILE": "1"},
        autotuning=("*.autotune.json",),
        unmovable=("*",),
    ),
    # A graph's key lacks the Python behind a custom op or a lowering. A kernel's key is its source.
    Cache(
        "inductor",
        "TORCHINDUCTOR_CACHE_DIR",
        packages=("torch-",),
        salted_by="TORCH_COMPILE_CACHE_KEY_TAG",
        unsafe_layers_off={
            "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",
            "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",
        },
        autotuning=("*.best_config", "cache/*", "memoizer_cache.json"),
        unmovable=("fxgraph/*", "aotautograd/*", "precompiled_headers/*", "triton/*"),
    ),
    # In direct mode, it misses a new header that hides the one that was used.
    Cache(
        "ccache",
        "CCACHE_DIR",
        {"CCACHE_COMPILERCHECK": "content", "CCACHE_NOHASHDIR": "1"},
        unsafe_layers_off={"CCACHE_NODIRECT": "1"},
        heals=True,
    ),
)
