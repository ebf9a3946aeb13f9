"""As much of torch as memory needs, on the stand-in GPUs. Sizes are in megabytes."""

from torch import cuda
from torch.cuda import OutOfMemoryError, Tensor

__all__ = ["OutOfMemoryError", "cuda", "empty"]


def empty(megabytes):
    return Tensor(megabytes)
