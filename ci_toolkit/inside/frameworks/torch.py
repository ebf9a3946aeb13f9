"""What we know about torch. ROCm has the names of `torch.cuda` too."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ci_toolkit.inside.frameworks import BLIND, DEVICE_COUNT, FREE_MEMORY, SEES, USED

#: The module of torch for each of our backends. `torch_npu` and `torch_musa` add theirs.
_MODULES = {
    "cuda": "cuda",
    "amd": "cuda",
    "rocm": "cuda",
    "xpu": "xpu",
    "npu": "npu",
    "musa": "musa",
}
_DEVICE_MODULES = tuple(dict.fromkeys(_MODULES.values()))
#: The method that waits for an extension's lock file, with the attribute that names the file.
LOCK_WAITERS = {("torch.utils.file_baton", "wait"): "lock_file_path"}
#: Each function with its question, and the one index of its result that we leave as it was.
QUESTIONS = {
    **{f"{name}.device_count": (DEVICE_COUNT, None) for name in (*_DEVICE_MODULES, "accelerator")},
    **{f"{name}.mem_get_info": (FREE_MEMORY, 1) for name in (*_DEVICE_MODULES, "cuda.memory")},
    "accelerator.get_memory_info": (FREE_MEMORY, 1),
}
#: The functions that give cached memory back to the device.
RELEASING = ("cuda.empty_cache", "cuda.memory.empty_cache", "accelerator.empty_cache")
#: The fields of `torch.version` that say what it was built for.
_KITS = (("hip", "ROCm"), ("cuda", "CUDA"), ("xpu", "XPU"))
_CALLED = (
    *("is_initialized", "is_available", "synchronize", "device_count", "empty_cache"),
    *("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"),
    *("mem_get_info", "memory_stats"),
)


class DeviceModule:
    """A device module's functions as they were at import, since tests replace them with mocks."""

    def __init__(self, module: Any) -> None:
        vars(self).update({name: getattr(module, name, None) for name in _CALLED})

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def has_begun(self) -> bool:
        return bool(self.is_initialized) and self.is_initialized() is True

    def devices_in_use(self) -> list[tuple[int, ...]]:
        """The arguments for each device that it has used. Asking about another would start it."""
        count = self.device_count() if self.device_count and self.max_memory_reserved else 1
        return [(n,) for n in range(count) if count > 1 and self.max_memory_reserved(n)] or [()]

    def most(self, counter: Callable[..., int]) -> int:
        return max(int(counter(*device)) for device in self.devices_in_use())

    def out_of_memory_errors(self) -> int:
        """How many its allocator has raised, whether or not they were caught."""
        devices = self.devices_in_use() if self.memory_stats else []
        return sum(self.memory_stats(*device).get("num_ooms", 0) for device in devices)


_backends: dict[str, DeviceModule] = {}


def note_import() -> None:
    for name in _DEVICE_MODULES:
        module = sys.modules.get(f"torch.{name}") or getattr(_loaded(), "__dict__", {}).get(name)
        if module and name not in _backends:
            _backends[name] = DeviceModule(module)


def initialised() -> Iterator[tuple[str, DeviceModule]]:
    if not _backends and _is_imported():
        note_import()
    return ((name, backend) for name, backend in _backends.items() if backend.has_begun())


def cuda() -> DeviceModule | None:
    """None until the tests have initialised it."""
    return next((backend for name, backend in initialised() if name == "cuda"), None)


def lasting_fault() -> RuntimeError | None:
    """Waits for the kernels that were launched. That fails for as long as the context is spoilt."""
    for _, backend in initialised():
        try:
            # The current device may have run a kernel without any memory of torch's.
            for device in dict.fromkeys([(), *backend.devices_in_use()]):
                if backend.synchronize:
                    backend.synchronize(*device)
        except RuntimeError as fault:
            return fault
    return None


def has_used(backend: str) -> bool:
    if backend == "tpu":  # torch_xla sets this variable when it finds a TPU.
        return "torch_xla" in sys.modules and os.environ.get("PJRT_DEVICE") == "TPU"
    return any(name == _MODULES.get(backend) for name, _ in initialised())


def allocations(backend: str) -> int | None:
    """How many tensors it has put on the device. None if it is not loaded, and -1 if unknown."""
    if not has_used(backend):
        return 0 if _loaded() else None
    own = _backends.get(_MODULES.get(backend, ""))
    stats = [own.memory_stats(*device) for device in own.devices_in_use()] if own else [{}]
    return max(sum(int(one.get("allocation.all.allocated", -1)) for one in stats), -1)


def view_of(backend: str) -> str | None:
    """What it has done with the devices, or None if it is not loaded. This may start the driver."""
    if not _loaded():
        return None
    if has_used(backend):
        return USED
    if not (own := _backends.get(_MODULES.get(backend, ""))):
        return BLIND
    return SEES if not own.is_available or own.is_available() else BLIND


def build() -> str:
    torch = sys.modules["torch"]
    versions = ((name, getattr(getattr(torch, "version", None), key, None)) for key, name in _KITS)
    kit = next((f"{name} {version}" for name, version in versions if version), "the CPU")
    return f"torch {getattr(torch, '__version__', '?')} (built for {kit})"


def seed() -> int | None:
    generator = getattr(sys.modules.get("torch"), "default_generator", None)
    return generator.initial_seed() if generator else None


def reseed() -> None:
    """In a fork, which would otherwise draw its parent's numbers."""
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.seed()


def try_devices(backend: str) -> list[str]:
    """For `doctor --try`: computes on a device, and returns each one's UUID, if torch tells it."""
    torch, name = import_module("torch"), _MODULES.get(backend, backend)
    if find_spec(f"torch_{name}"):
        import_module(f"torch_{name}")
    module: Any = getattr(torch, name, None)
    count = module.device_count() if module and module.is_available() else 0
    if count:
        (torch.ones(1, device=name) + 1).item()
    return [str(getattr(module.get_device_properties(n), "uuid", "")) for n in range(count)]


def _is_imported() -> bool:
    return "torch" in sys.modules or "torch.cuda" in sys.modules


def _loaded() -> Any:
    """Some conftests put a mock or an empty module in its place."""
    torch = sys.modules.get("torch")
    return torch if issubclass(type(torch), type(sys)) and "cuda" in vars(torch) else None
