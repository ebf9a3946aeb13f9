"""Runs jobs: one scheduler, one supervisor, one kind of result."""

from ci_toolkit.runner.execute import Execution, execute

__all__ = ["Execution", "execute"]
