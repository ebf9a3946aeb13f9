"""Puts values into shell text, each quoted to suit the quotes that it stands in."""

import re
import shlex
from collections.abc import Mapping


def fill_shell(command: str, placeholder: str, values: Mapping[str, str]) -> str:
    """`placeholder` is a pattern whose one group is a key of `values`."""
    open_marks = ["("]
    plain_until = 0

    def visit(found: re.Match[str]) -> str:
        nonlocal plain_until
        token, within = found[0], open_marks[-1]
        if found.start() < plain_until:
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
            plain_until = found.end() + 1
        elif token == "#":
            if within == "(":  # A comment, whose apostrophes open nothing.
                plain_until = f"{command}\n".find("\n", found.end())
        elif token == within == '"' or (token == ")" and within == "(" and len(open_marks) > 1):
            open_marks.pop()
        elif token == "$(" or (within == "(" and token != ")"):
            open_marks.append(token[-1])
        return token

    return re.sub(rf"{placeholder}|\$\(|(?<!\S)#|[\\'\"()]", visit, command)
