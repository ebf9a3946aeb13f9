"""Finds the cause of each failure of a run, by experiment."""
