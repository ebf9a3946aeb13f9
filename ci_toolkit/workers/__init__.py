"""Spread lanes: a pytest process for each device, all fed with tests by one coordinator."""
