"""The one repair of `check`: it adds a marker call to a file."""

import ast

from ci_toolkit.adopt.reach import parsed


def registered(data: bytes, backend: str, suite: str, est_time: int) -> bytes | None:
    """The source with a marker below its leading imports; None where it cannot be parsed."""
    if not (module := parsed(data)):
        return None
    lines = data.splitlines(keepends=True)
    after = 0
    for position, statement in enumerate(module.body):
        docstring = position == 0 and ast.get_docstring(module) is not None
        if not docstring and not isinstance(statement, ast.Import | ast.ImportFrom):
            decorators = getattr(statement, "decorator_list", [])
            after = after or min(node.lineno for node in (statement, *decorators)) - 1
            break
        after = statement.end_lineno or after
    newline = b"\r\n" if b"\r\n" in data else b"\n"
    cut = after if module.body else len(lines)
    head, rest = b"".join(lines[:cut]), b"".join(lines[cut:])
    if not head and data.startswith(b"\xef\xbb\xbf"):
        head, rest = data[:3], data[3:]
    elif head and not head.endswith((b"\n", b"\r")):
        head += newline
    marker = f"register_{backend}_ci"
    added = [
        "",
        f"from ci_toolkit import {marker}",
        "",
        f"{marker}(est_time={est_time}, suite={suite!a})",
        "",
    ]
    return head + newline.join(line.encode() for line in added[0 if after else 1 :]) + rest
