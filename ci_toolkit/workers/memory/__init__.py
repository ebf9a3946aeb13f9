"""The memory of shared devices: whether a test fits, and whether sharing made one fail. Pure."""

from ci_toolkit.workers.memory.bookings import Answer
from ci_toolkit.workers.memory.shortages import DeviceMemory

__all__ = ["Answer", "DeviceMemory"]
