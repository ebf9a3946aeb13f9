"""Runs a step in a container, through a helper process that never lets it outlive the step."""

#: The seconds for pulling or building an image.
IMAGE_LIMIT = 3600.0
