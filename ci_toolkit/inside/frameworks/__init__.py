"""All that we know about torch, JAX and Triton, with one module for each, private names included.

These modules answer from what the tests have loaded. Only `try_devices` imports a framework.
"""

#: The packages whose import gives a framework new functions, each with that framework's module.
PACKAGES = {"torch": "torch", "torch_npu": "torch", "torch_musa": "torch", "jax": "jax"}
#: Names the folder of our compile caches. A test's own cache elsewhere is left alone.
CACHE_VARIABLE = "CI_TOOLKIT_CACHE_IN_USE"
