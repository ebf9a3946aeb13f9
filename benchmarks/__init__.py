"""Benchmarks beside peers. `python -m benchmarks [NAME…]` prints the tables of the manual."""
