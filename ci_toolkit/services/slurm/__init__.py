"""Sends a run out as Slurm job arrays. Each task is the ordinary runner; results meet on disk."""

import os

#: Names the folder of the task that a process is.
TASK_VARIABLE = "CI_TOOLKIT_SLURM_TASK"


def node_name() -> str | None:
    """Slurm's name for this host, inside any Slurm job."""
    return os.environ.get("SLURMD_NODENAME")
