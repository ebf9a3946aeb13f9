"""A failure's signature, which stays the same when only numbers, addresses and paths change."""

import hashlib
import re

_CHANGING = re.compile(
    r"""(?<=['"])/[^'"]*(?=['"])|(?<![\w.])/[\w.+@%=/-]*/[\w.+@%=/-]*"""  # An absolute path.
    r"|\btmp[a-z0-9_]{8}\b|\b0x[0-9a-f]+"
    r"|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b|\b(?=[a-f]*\d)[0-9a-f]{7,}\b"
    r"|(?:(?<![\w)])[-+])?\d[\d_]*(?:\.\d*)?(?:e[-+]?\d+)?",
    re.IGNORECASE,
)


def signature_of(message: str) -> str:
    """Only the first line counts, since the rest is often a dump of values."""
    line = _CHANGING.sub("#", message.strip().partition("\n")[0][:500])
    return hashlib.sha256(" ".join(line.split()).encode(errors="replace")).hexdigest()[:12]
