"""Asks a program that the host may lack."""

import os
import subprocess
from typing import Any


def output_of(*command: str, **options: Any) -> str | None:
    """None if it is absent, fails or runs out of time. `options` are for `subprocess.run`."""
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, **options)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return os.fsdecode(done.stdout) if done.returncode == 0 else None
