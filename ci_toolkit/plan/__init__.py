"""Decides what a run does: select, partition, reuse and order."""
