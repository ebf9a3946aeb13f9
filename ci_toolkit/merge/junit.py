"""Joins the JUnit files that pytest wrote for the parts of one run."""

from collections.abc import Iterable
from pathlib import Path
from xml.etree import ElementTree


def joined_junit(files: Iterable[Path]) -> bytes | None:
    """None if one is missing or damaged, since the rest would look better than the run was."""
    whole = ElementTree.Element("testsuites")
    try:
        for file in files:
            whole.extend(ElementTree.parse(file).iter("testsuite"))
    except (OSError, ElementTree.ParseError):
        return None
    joined: bytes = ElementTree.tostring(whole, "utf-8", xml_declaration=True)
    return joined
