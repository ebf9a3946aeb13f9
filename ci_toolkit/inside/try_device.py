"""For `doctor --try`: says which devices the frameworks of this interpreter see.

It is run as a plain script with the backend as its argument, and ends with one line of JSON.
"""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import sys
from typing import Any

_TORCH_NAMES = {"amd": "cuda", "rocm": "cuda"}


def with_torch(backend: str) -> list[str]:
    """A UUID for each device, or an empty text where torch does not tell."""
    torch: Any = importlib.import_module("torch")
    name = _TORCH_NAMES.get(backend, backend)
    if importlib.util.find_spec(f"torch_{name}"):
        importlib.import_module(f"torch_{name}")
    module: Any = getattr(torch, name, None)
    count = module.device_count() if module and module.is_available() else 0
    if count:
        (torch.ones(1, device=name) + 1).item()
    return [str(getattr(module.get_device_properties(n), "uuid", "")) for n in range(count)]


def with_jax(backend: str) -> list[str]:
    jax: Any = importlib.import_module("jax")
    devices = [device for device in jax.devices() if device.platform != "cpu"]
    if devices:
        (jax.device_put(1, devices[0]) + 1).block_until_ready()
    # The cores of one TPU chip have the same coordinates.
    return [""] * len({str(getattr(device, "coords", device.id)) for device in devices})


def main(backend: str) -> None:
    sys.path[0] = os.getcwd()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    seen: dict[str, object] = {}
    for name, look in (("torch", with_torch), ("jax", with_jax)):
        if importlib.util.find_spec(name):
            try:
                seen[name] = look(backend)
            except Exception as error:  # Any error here is what the user wants to see.
                seen[name] = f"{type(error).__name__}: {error}"
    print(f"\nci-toolkit sees {json.dumps(seen)}")


if __name__ == "__main__":
    main(sys.argv[1])
