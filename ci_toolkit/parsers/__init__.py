"""Reads test reports and logs of any size. The format is told from the content."""

from ci_toolkit.parsers.read import Parsed, parse, read_records
from ci_toolkit.parsers.records import Record, Timing

__all__ = ["Parsed", "Record", "Timing", "parse", "read_records"]
