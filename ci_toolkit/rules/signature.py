"""What makes two failures the same, although their numbers, addresses and paths may differ."""

import hashlib
import re
from collections.abc import Sequence

from ci_toolkit.model.result import Case

#: Its one group is a number.
_CHANGING = re.compile(
    r"""(?<=['"])/[^'"]*(?=['"])|(?<![\w.])/[\w.+@%=/-]*/[\w.+@%=/-]*"""  # An absolute path.
    r"|\btmp[a-z0-9_]{8}\b|\b0x[0-9a-f]+"
    r"|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b|\b(?=[a-f]*\d)[0-9a-f]{7,}\b"
    r"|((?:(?<![\w)])[-+])?\d[\d_]*(?:\.\d*)?(?:e[-+]?\d+)?)",
    re.IGNORECASE,
)


def shape_of(message: str) -> str:
    """Only the first line counts, since the rest is often a dump of values."""
    return " ".join(_CHANGING.sub("#", message.strip().partition("\n")[0][:500]).split())


def signature_of(message: str, statements: str = "") -> str:
    """Two assertions may give the same text, so their source counts too, without its layout."""
    source = re.sub(r",(?=[)\]}])", "", "".join(statements.replace("'", '"').split()))
    return _digest(shape_of(message))[:12] + (_digest(source)[:8] if source else "")


def signature_of_case(case: Case) -> str:
    return case.signature or signature_of(case.message, case.statements)


def is_same_signature(one: str, other: str) -> bool:
    """A signature lacks its second part where the source was not known."""
    return bool(one and other) and (one.startswith(other) or other.startswith(one))


def has_the_same_numbers(message: str, repeats: Sequence[str]) -> bool:
    """Whether it has each number on which all of `repeats` agree. Any other is noise."""
    for lines in zip(*(one.splitlines() for one in (message, *repeats)), strict=False):
        if len(set(map(shape_of, lines))) == 1:
            found = (_CHANGING.findall(line.strip()[:500]) for line in lines)
            for number, *others in zip(*found, strict=False):
                if len(set(others)) == 1 and number != others[0]:
                    return False
    return True


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
