"""Finds, reads and checks the config."""

from ci_toolkit.config.load import load_config

__all__ = ["load_config"]
