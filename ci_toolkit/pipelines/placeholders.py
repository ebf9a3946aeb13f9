"""Fills {arch}, {mode}, {source} and {build}, so that a value stays one piece of text."""

import re
import shlex
from collections.abc import Mapping

_PLACEHOLDER = r"(?<!\$)\{(arch|mode|source|build)\}"
_SHELL_TOKEN = re.compile(rf"{_PLACEHOLDER}|\$\(|[\\'\"()]")


def fill_text(text: str, values: Mapping[str, str]) -> str:
    return re.sub(_PLACEHOLDER, lambda found: values[found[1]], text)


def fill_command(command: str, values: Mapping[str, str]) -> str:
    """Each value is quoted to suit the quotes that it stands in."""
    open_marks = ["("]
    escaped_until = 0

    def visit(found: re.Match[str]) -> str:
        nonlocal escaped_until
        token, within = found[0], open_marks[-1]
        if found.start() < escaped_until:
            return token
        if found[1]:
            # Step out of the quotes, give the value quoted on its own, and step back in.
            mark = "" if within == "(" else within
            quoted = shlex.quote(values[found[1]])
            return quoted if quoted == values[found[1]] else f"{mark}{quoted}{mark}"
        if within == "'":
            if token == "'":
                open_marks.pop()
        elif token == "\\":
            escaped_until = found.end() + 1
        elif token == within == '"' or (token == ")" and within == "(" and len(open_marks) > 1):
            open_marks.pop()
        elif token == "$(" or (within == "(" and token != ")"):
            open_marks.append(token[-1])
        return token

    return _SHELL_TOKEN.sub(visit, command)
