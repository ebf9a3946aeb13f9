"""As much of torch as we use, on the stand-in GPUs. Sizes are in megabytes.

With STAND_IN_CPU_BUILDS=torch, it is a build for the CPU.
"""

from torch import cuda, version
from torch.cuda import OutOfMemoryError, Tensor

__all__ = ["OutOfMemoryError", "cuda", "empty", "version"]
__version__ = "2.11.0+cu128" if version.cuda else "2.11.0+cpu"


def empty(megabytes):
    return Tensor(megabytes)


def manual_seed(seed):
    """As torch's own, it asks for the number of devices."""
    cuda.device_count()


class ones:
    """Only what `doctor --try` computes."""

    def __init__(self, size, device):
        self._held = Tensor(size)

    def __add__(self, other):
        return self

    def item(self):
        return 2
