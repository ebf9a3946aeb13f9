"""How a lack of memory and a lasting device fault are recognised, as regular expressions."""

#: What torch, JAX, TensorFlow, CuPy, the vendors' libraries and the model servers print.
OUT_OF_MEMORY_IN_LOGS = (
    r"OutOfMemoryError|(?:CUDA|HIP|NPU|XPU) out of memory|Out of memory (?:allocating|while)",
    r"(?i)(?:error|fail).{0,40}\bout of memory|not enough (?:gpu )?memory",
    r"ERROR_OUT_OF_MEMORY|ErrorMemoryAllocation|ALLOC(?:ATION)?_FAILED|OOM when allocating",
    r"(?i)RESOURCE_EXHAUSTED.{0,80}(?:alloc|memory)|free memory on device.{0,80} less than",
    r"CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate",
)
#: The bare words count only in an exception, since a log also quotes comments and tests' names.
OUT_OF_MEMORY = (r"(?i)out ?of ?memory", *OUT_OF_MEMORY_IN_LOGS)

#: XLA and TensorFlow log such a line when a large request fails, ask for less, and go on. The
#: same words count on a line that reports an exception.
RECOVERED_ALLOCATION = (
    r"(?m)^(?=.*(?:CUDA_ERROR_OUT_OF_MEMORY|\.cc:\d+\].*(?i:out of memory|failed to allocate)))"
    r"(?!.*\b(?!AssertionError)\w+Error: ).*"
)

#: CUDA and HIP keep these errors until the process ends, so every later call fails too. CUDA's are
#: those that driver_types.h says so of, each by the runtime's message and by its name.
DEVICE_FAULTS = (
    r"(?i)illegal memory access|launch failure|misaligned address|the launch timed out",
    # Every CUDA error of torch's ends with advice on "device-side assertions".
    r"(?i)device-side assert\b|illegal instruction was encountered|uncorrectable ECC error",
    r"(?i)invalid access of peer GPU memory|hardware stack error|invalid program counter",
    r"(?i)not supported on global/shared address space|tensor memory not completely freed",
    r"(?i)MPS client has been terminated|error has occurr?ed in external entity",
    r"(?i)(cuda|hip)_?error_?(illegal_?(address|instruction)|launch_?(fail|timeout)|assert|ecc)",
    r"(?i)cuda_?error_?(misaligned|contained|hardware_?stack|invalid_?(address_?space|pc))",
    r"(?i)cuda_?error_?(tensor_?memory_?leak|mps_?client_?terminated|external_?device)",
    r"(?i)memory access fault|HSA_STATUS_ERROR_(EXCEPTION|MEMORY_(FAULT|APERTURE))",
)

#: These point to the card itself. An illegal access or an assert is the code's doing, and so are
#: Xid 13, 31, 43 and 45, by which the driver reports those.
HARDWARE_FAULTS = (
    r"(?i)uncorrectable (?:ECC|NVLink)|ECC[ _]?(?:uncorrectable|error)|double.bit ECC",
    r"\bXid\b(?![^\n]{0,40}?\b(?:13|31|43|45)\b(?![:.]))",
    r"(?i)fallen off the bus|GPU[ _]is[ _]lost|Unable to determine the device handle",
)

#: How pytest-timeout reports its limit, by a signal and by a thread.
PLUGIN_TIMEOUTS = (r"^Failed: Timeout", r"^\++ Timeout \++$")
#: Numba refuses a test more threads than its worker was given.
THREAD_LIMITS = (r"^ValueError: The number of threads must be between 1 and",)
