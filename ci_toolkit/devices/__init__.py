"""Finds a backend's devices, and hides from each job all but its own."""

from ci_toolkit.devices.vendors import Vendor, find_pool, vendor_of

__all__ = ["Vendor", "find_pool", "vendor_of"]
