"""Runs a step in a container, through a helper process that never lets it outlive the step."""
