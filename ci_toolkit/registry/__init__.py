"""Reads marker calls from test files without running them, and selects among them."""

from ci_toolkit.registry.scan import Scan, scan, scan_files

__all__ = ["Scan", "scan", "scan_files"]
