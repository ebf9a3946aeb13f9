"""Gives tests to long-lived pytest workers, for `ci-toolkit pytest` and spread lanes.

`work.py` prepares a run, and `coordinator.py` routes its events. `inside/workers` is pytest's side.
"""
