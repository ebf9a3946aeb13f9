"""How a lack of memory and a lasting device fault are recognised, as regular expressions."""

#: What torch, JAX, TensorFlow, CuPy, the vendors' libraries and the model servers print.
OUT_OF_MEMORY_IN_LOGS = (
    r"OutOfMemoryError|(?:CUDA|HIP|NPU|XPU) out of memory|Out of memory (?:allocating|while)",
    r"(?i)(?:error|fail).{0,40}\bout of memory|not enough (?:gpu )?memory",
    r"ERROR_OUT_OF_MEMORY|ErrorMemoryAllocation|ALLOC(?:ATION)?_FAILED|OOM when allocating",
    r"(?i)RESOURCE_EXHAUSTED.{0,80}(?:alloc|memory)|free memory on device.{0,80} less than",
)
#: The bare words count only in an exception, since a log also quotes comments and tests' names.
OUT_OF_MEMORY = (r"(?i)out ?of ?memory", *OUT_OF_MEMORY_IN_LOGS)

#: CUDA and HIP keep these errors until the process ends, so every later call fails too.
DEVICE_FAULTS = (
    r"(?i)illegal memory access|device-side assert|launch failure|misaligned address",
    r"(?i)illegal instruction was encountered|uncorrectable ECC error|memory access fault",
    r"(?i)(cuda|hip)_?error_?(illegal|launch_?(fail|timeout)|assert|misaligned|ecc)",
    r"HSA_STATUS_ERROR_(EXCEPTION|MEMORY_(FAULT|APERTURE))",
)
