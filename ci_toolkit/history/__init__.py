"""What ran on this host, and for how long. It stores and answers, and decides nothing."""

from ci_toolkit.history.records import Key, Record, Records, key_of
from ci_toolkit.history.single_tests import Unsettled
from ci_toolkit.history.store import History

__all__ = ["History", "Key", "Record", "Records", "Unsettled", "key_of"]
