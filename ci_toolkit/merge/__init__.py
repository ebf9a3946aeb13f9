"""One verdict from a run's parts, with proof that each planned job ran exactly once."""

from ci_toolkit.merge.combine import combine
from ci_toolkit.merge.gather import gather

__all__ = ["combine", "gather"]
