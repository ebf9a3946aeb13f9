"""Writes the probe's report: one Python literal a line, each as it happens.

("began",)                   the interpreter has come as far as the file
("session", FRAMEWORK)       a test session begins
("test", ID)                 a test begins
("case", ID, TEST, STATUS, SECONDS, KINDS, MESSAGE, FILE, LINE)     TEST is PATH::NAMES
("end", EXIT STATUS)         the session came to its end
("returned", EXIT STATUS)    what pytest.main() gave back
("uncaught", KINDS, MESSAGE), ("module-skipped", REASON)
("verdict", STATUS, CAUSE, REASON), ("field", NAME, VALUE)     from our own helpers
"""

from __future__ import annotations

import os

VARIABLE = "CI_TOOLKIT_PROBE"
#: Far more than results keep, so that a secret is masked before its message is cut.
_LONGEST_RECORDED = 20_000

# Tests patch these, and some close every descriptor.
_open, _write, _close = os.open, os.write, os.close
_path: str | None = None
#: Sessions under way. One inside another belongs to a test, and is not counted.
depth = 0


def begin() -> None:
    global _path
    _path = os.environ.pop(VARIABLE, None)


def write(*fields: object) -> None:
    if _path:
        descriptor = _open(_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        try:
            _write(descriptor, f"{fields!a}\n".encode())
        finally:
            _close(descriptor)


def kinds_of(error: BaseException) -> list[str]:
    """The names of an exception's class and of its bases."""
    return [kind.__name__ for kind in type(error).__mro__[:-2]] or ["BaseException"]


def message_of(error: object) -> str:
    try:
        return str(error)[:_LONGEST_RECORDED]
    except Exception:
        return "(its message cannot be printed)"
