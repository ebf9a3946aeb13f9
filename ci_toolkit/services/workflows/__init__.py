"""Writes GitHub workflows from the config."""
