"""Turns measured times into new estimates, and writes them into the test files."""

from ci_toolkit.est_time.estimate import Estimate, estimate
from ci_toolkit.est_time.rewrite import rewritten
from ci_toolkit.est_time.samples import Samples

__all__ = ["Estimate", "Samples", "estimate", "rewritten"]
