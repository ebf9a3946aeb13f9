"""Prints the memory in use on each AMD GPU again and again, as `nvidia-smi --loop-ms` would."""

import sys
import time
from pathlib import Path

from ci_toolkit.devices.discovery import SAMPLE_MS, amd_memory


def main(root: str = "/") -> None:
    while True:
        for key, used in amd_memory(Path(root)).items():
            print(f"{key}, {used:.0f}", flush=True)
        time.sleep(SAMPLE_MS / 1000)


if __name__ == "__main__":
    main(*sys.argv[1:])
