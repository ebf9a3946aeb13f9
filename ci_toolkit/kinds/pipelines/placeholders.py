"""Fills {arch}, {mode}, {source} and {build}, so that a value stays one piece of text."""

import re
from collections.abc import Mapping

from ci_toolkit.quoting import fill_shell

_PLACEHOLDER = r"(?<!\$)\{(arch|mode|source|build)\}"


def fill_text(text: str, values: Mapping[str, str]) -> str:
    return re.sub(_PLACEHOLDER, lambda found: values[found[1]], text)


def fill_command(command: str, values: Mapping[str, str]) -> str:
    return fill_shell(command, _PLACEHOLDER, values)
