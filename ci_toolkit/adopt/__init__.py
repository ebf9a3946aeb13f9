"""Adoption and upkeep: what `init`, `check` and `doctor` find out."""
