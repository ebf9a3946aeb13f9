"""For `doctor --try`: prints a line of JSON with the devices that each framework here sees."""

import json
import os
import sys
from importlib.util import find_spec

from ci_toolkit.inside.frameworks import jax, torch


def main(arguments: list[str]) -> None:
    sys.path.insert(0, os.getcwd())
    seen: dict[str, object] = {}
    for name, try_devices in (("torch", torch.try_devices), ("jax", jax.try_devices)):
        if find_spec(name):
            try:
                seen[name] = try_devices(arguments[1])
            except Exception as error:  # Any error here is what the user wants to see.
                seen[name] = f"{type(error).__name__}: {error}"
    print(f"\nci-toolkit sees {json.dumps(seen)}")
