"""All that we know about torch, Inductor, JAX and Triton: one module each, with private names.

These modules answer from what the tests have loaded. Only `try_devices` imports a framework.
"""

#: The packages whose import gives a framework new functions, each with that framework's module.
PACKAGES = {"torch": "torch", "torch_npu": "torch", "torch_musa": "torch", "jax": "jax"}
#: These packages load much of themselves only when a test first uses it.
LOADING_LAZILY = ("torch", "jax", "triton", "transformers")
#: For each framework, such modules that nearly every project comes to need.
USUALLY_NEEDED = {"torch": ("torch._dynamo",)}

# The modules answer in these words, which are texts so that they can be sent.
#: What a framework has done with the job's accelerator.
USED = "used"
#: The framework can see the device, and nothing has initialised it.
SEES = "sees"
BLIND = "blind"
#: The framework found no device, and went on with the CPU although nobody had asked for that.
FELL_BACK = "fell-back"

#: The questions whose answer we change, by giving a worker fewer devices or a shared one.
DEVICE_COUNT = "device-count"
FREE_MEMORY = "free-memory"
