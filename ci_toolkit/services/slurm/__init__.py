"""Sends a run out as Slurm job arrays. Each task is the ordinary runner; results meet on disk."""

#: Names the folder of the task that a process is.
TASK_VARIABLE = "CI_TOOLKIT_SLURM_TASK"
