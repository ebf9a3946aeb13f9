"""Finds a backend's devices, and hides from each job all but its own."""

from ci_toolkit.devices.vendors import find_pool, vendor_of

__all__ = ["find_pool", "vendor_of"]
