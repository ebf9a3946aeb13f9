"""What ran on this host, and for how long."""

from ci_toolkit.history.store import History, Key, Record, key_of

__all__ = ["History", "Key", "Record", "key_of"]
