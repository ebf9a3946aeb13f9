"""The frameworks whose compile caches we keep."""

from ci_toolkit.inside.frameworks import inductor, jax, triton

CACHES = (jax.CACHE, triton.CACHE, inductor.CACHE)
