"""What we know about Triton."""

from ci_toolkit.inside.frameworks.cache import Cache

# The key lacks a constant that a kernel reaches as `module.NAME`.
CACHE = Cache(
    "triton",
    "TRITON_CACHE_DIR",
    packages=("triton", "pytorch_triton"),
    salted_by="TRITON_CACHE_DIR",
    unsafe_layers_off={"TRITON_ALWAYS_COMPILE": "1"},
    autotuning=("*.autotune.json",),
    unmovable=("*",),
)
