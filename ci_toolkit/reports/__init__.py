"""Listeners that turn events and results into text and files. None affects a run."""
