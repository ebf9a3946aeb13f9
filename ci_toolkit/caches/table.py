"""The compile caches that we keep, one row each."""

from ci_toolkit.inside.frameworks import jax, torch, triton
from ci_toolkit.inside.frameworks.cache import Cache

CACHES = (
    jax.CACHE,
    triton.CACHE,
    torch.CACHE,
    # In direct mode, it misses a new header that hides the one that was used.
    Cache(
        "ccache",
        "CCACHE_DIR",
        {"CCACHE_COMPILERCHECK": "content", "CCACHE_NOHASHDIR": "1"},
        unsafe_layers_off={"CCACHE_NODIRECT": "1"},
        heals=True,
    ),
)
