"""What the toolkit talks to: Docker, Slurm, and GitHub with its workflows."""
