"""Matches test ids against the patterns that a user writes."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache


@lru_cache(maxsize=64)
def matcher(patterns: tuple[str, ...], wildcards: bool = True) -> Callable[[str], object]:
    """A pattern names a test, or the folder, file, class or function that holds it.

    Only `*` and `?` are special, since brackets are part of most parametrized ids.
    """
    forms = [re.escape(pattern.rstrip("/")) for pattern in patterns]
    if wildcards:
        forms = [re.sub(r"(\\\*)+", ".*", form).replace(r"\?", ".") for form in forms]
    return re.compile(f"(?:{'|'.join(forms) or '(?!)'})(?:$|::|/|\\[)", re.S).match
