import pytest

from ci_toolkit.model.failure_patterns import DEVICE_FAULTS
from ci_toolkit.rules.retry import first_match

ADVICE = "\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"
#: The errors after which CUDA 13.0's driver_types.h says that the process must be started again.
LASTING = {
    "Contained": "Invalid access of peer GPU memory over nvlink or a hardware error",
    "IllegalAddress": "an illegal memory access was encountered",
    "LaunchTimeout": "the launch timed out and was terminated",
    "Assert": "device-side assert triggered",
    "HardwareStackError": "hardware stack error",
    "IllegalInstruction": "an illegal instruction was encountered",
    "MisalignedAddress": "misaligned address",
    "InvalidAddressSpace": "operation not supported on global/shared address space",
    "InvalidPc": "invalid program counter",
    "LaunchFailure": "unspecified launch failure",
    "TensorMemoryLeak": "tensor memory not completely freed",
    "MpsClientTerminated": "the MPS client has been terminated by the server",
    "ExternalDevice": "an async error has occured in external entity outside of CUDA",
}
HARMLESS = {
    "InvalidValue": "invalid argument",
    "InvalidConfiguration": "invalid configuration argument",
    "LaunchOutOfResources": "too many resources requested for launch",
    "IllegalState": "the operation cannot be performed in the present state",
    "NotSupported": "operation not supported",
}


@pytest.mark.parametrize(("name", "message"), (LASTING | HARMLESS).items())
def test_a_fault_is_known_by_its_message_and_by_its_names(name, message):
    drivers = "".join(f"_{c}" if c.isupper() else c.upper() for c in name)
    for text in (f"CUDA error: {message}{ADVICE}", f"cudaError{name}", f"CUDA_ERROR{drivers}"):
        assert bool(first_match(DEVICE_FAULTS, [text])) == (name in LASTING), text
