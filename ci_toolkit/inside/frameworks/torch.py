"""What we know about torch. ROCm has the names of `torch.cuda` too."""

from __future__ import annotations

import os
import sys

from ci_toolkit.inside.frameworks.facts import BLIND, DEVICE_COUNT, FREE_MEMORY, SEES, USED

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

#: The module of torch for each of our backends. `torch_npu` and `torch_musa` add theirs.
_MODULES = {"cuda": "cuda", "amd": "cuda", "xpu": "xpu", "npu": "npu", "musa": "musa"}
_DEVICE_MODULES = tuple(dict.fromkeys(_MODULES.values()))
#: After the import of each of these, torch may have new functions.
PACKAGES = ("torch", "torch_npu", "torch_musa")
#: Each function with its question, and the one index of its result that we leave as it was.
QUESTIONS = {
    **{f"{name}.device_count": (DEVICE_COUNT, None) for name in (*_DEVICE_MODULES, "accelerator")},
    **{f"{name}.mem_get_info": (FREE_MEMORY, 1) for name in (*_DEVICE_MODULES, "cuda.memory")},
    "accelerator.get_memory_info": (FREE_MEMORY, 1),
}
#: These give cached memory back to the device.
RELEASING = ("cuda.empty_cache", "cuda.memory.empty_cache", "accelerator.empty_cache")
#: The fields of `torch.version` that say what it was built for.
_KITS = (("hip", "ROCm"), ("cuda", "CUDA"), ("xpu", "XPU"))
_CALLED = (
    *("is_initialized", "is_available", "synchronize", "device_count", "empty_cache"),
    *("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"),
    *("mem_get_info", "memory_stats"),
)


class Backend:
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


_backends: dict[str, Backend] = {}


def note_import() -> None:
    for name in _DEVICE_MODULES:
        module = sys.modules.get(f"torch.{name}") or getattr(_loaded(), "__dict__", {}).get(name)
        if module and name not in _backends:
            _backends[name] = Backend(module)


def initialised() -> Iterator[tuple[str, Backend]]:
    if not _backends:
        note_import()
    return ((name, backend) for name, backend in _backends.items() if backend.has_begun())


def cuda() -> Backend | None:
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


def _loaded() -> Any:
    """Some conftests put a mock or an empty module in its place."""
    torch = sys.modules.get("torch")
    return torch if issubclass(type(torch), type(sys)) and "cuda" in vars(torch) else None
