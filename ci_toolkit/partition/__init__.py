"""Splits work into parts of nearly equal estimate, the same way on every host."""

from ci_toolkit.partition.plan import Part, Plan, partition, partition_linked

__all__ = ["Part", "Plan", "partition", "partition_linked"]
