"""Hides secrets in text and in a stream, even where a block ends in the middle of one.

A colour code inside a secret does not hide it from the mask, since reports remove such codes.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from ci_toolkit.inside.masking.secrets import URL_LOGIN

STARS = b"***"
#: Of a secret with several lines, lines shorter than this (a lone brace) are not hidden alone.
_SHORTEST_LINE = 8
#: As a terminal gets it, and as Python prints it in an assertion's message.
_COLOUR = re.compile(rb"(?:\x1b|\\x1b)(?:\[[0-9;?]*[ -/]*[@-~]|\(B)")
_BEGUN_COLOUR = re.compile(rb"(?:(?:\x1b|\\x1b)(?:\[[0-9;?]*[ -/]*|\()?|\\(?:x1?)?)\Z")
#: Room for the codes around each character of a secret.
_COLOUR_BYTES = 128
#: pytest puts these dots in place of the middle or the end of a long value.
_DOTS = b"..."
#: What it leaves beside them is hidden if it is at least this long.
_SHORTEST_END = 6
_LOGIN = re.compile(URL_LOGIN.encode())
_BEGUN_LOGIN = re.compile(rb""":/(?:/[^\s/?#'"<>]*)?\Z""")
_LONGEST_LOGIN = 2400


class Mask:
    def __init__(self, declared: Iterable[str] = (), inferred: Iterable[str] = ()) -> None:
        """`declared` are the values that a `secrets` key names. A URL's login is always hidden."""
        self.declared = sorted(filter(None, set(declared)))
        self.inferred: set[str] = set()
        self._forms = self._declared_forms = _forms_of(self.declared)
        self.add(inferred)

    def add(self, inferred: Iterable[str]) -> bool:
        """Hides these too from now on. Returns whether any of them is new."""
        new = set(inferred) - self.inferred - set(self.declared)
        if new:
            self.inferred |= new
            self._forms = _forms_of([*self.declared, *self.inferred])
        return bool(new)

    @property
    def values(self) -> list[str]:
        return [*self.declared, *self.inferred]

    def text(self, text: str) -> str:
        """Also makes the text valid Unicode, which JSON needs."""
        return self.whole(text.encode(errors="replace")).decode(errors="replace")

    def id(self, text: str) -> str:
        """For a test's id or path, which must stay the same on every host and in every run.

        An inferred secret may be an ordinary word, so only declared ones are hidden there.
        """
        data = text.encode(errors="replace")
        return _without(self._declared_forms, data).decode(errors="replace")

    def whole(self, data: bytes) -> bytes:
        data = _without(self._forms, data)
        return _LOGIN.sub(b"://" + STARS + b"@", data) if b"://" in data else data

    def stream(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        held = b""
        for block in blocks:
            masked, held = self.split(held + block)
            yield masked
        yield self.whole(held)

    def split(self, data: bytes) -> tuple[bytes, bytes]:
        """What can be shown now, masked, and an end to hold back as it may begin a secret."""
        cut = self._start_of_possible_secret(data) if self._forms else len(data)
        if login := _BEGUN_LOGIN.search(data, max(cut - _LONGEST_LOGIN, 0), cut):
            cut = login.start()
        if cut < len(data) and (pattern := _pattern_for(self._forms, data)):
            for found in pattern.finditer(data):
                if found.start() < cut < found.end():
                    cut = found.end()
        return self.whole(data[:cut]), data[cut:]

    def _start_of_possible_secret(self, data: bytes) -> int:
        longest = len(self._forms[0])
        first = max(len(data) - longest * _COLOUR_BYTES, 0)
        begun = _BEGUN_COLOUR.search(data, max(len(data) - _COLOUR_BYTES, 0))
        end = begun.start() if begun else len(data)
        # The positions of the last bytes that a reader would see.
        shown: list[int] = []
        for code in _COLOUR.finditer(data, first, end) if _may_have_colour(data) else ():
            shown += range(max(first, code.start() - longest), code.start())
            first = code.end()
        shown = [*shown, *range(max(first, end - longest), end)][-longest:]
        visible = bytes(map(data.__getitem__, shown))
        starts = (_start_of_prefix(form, visible) for form in self._forms)
        return min((shown[start] for start in starts if start >= 0), default=end)


def _forms_of(secrets: Iterable[str]) -> tuple[bytes, ...]:
    """The ways in which the secrets may be printed, longest first."""
    forms = set()
    for secret in filter(None, map(str.strip, secrets)):
        lines = (line.strip() for line in secret.splitlines())
        forms |= {secret, repr(secret)[1:-1], *(x for x in lines if len(x) >= _SHORTEST_LINE)}
        # As in the reports that pytest and its plugins write.
        in_xml = secret.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
        forms |= {in_xml, in_xml.replace('"', "&quot;"), json.dumps(secret)[1:-1]}
    encoded = (form.encode(errors="surrogateescape") for form in forms)
    return tuple(sorted(encoded, key=len, reverse=True))


def _without(forms: tuple[bytes, ...], data: bytes) -> bytes:
    if not forms:
        return data
    if pattern := _pattern_for(forms, data):
        data = pattern.sub(_stars, data)
    for form in forms if _DOTS in data else ():
        if len(form) > _SHORTEST_END:
            data = _without_ends(form, data)
    return data


def _without_ends(form: bytes, data: bytes) -> bytes:
    """Hides what is left of a secret that was shortened, as in `'hf_abcdefghi...vwxyz123'`."""
    head, tail = form[:_SHORTEST_END], form[-_SHORTEST_END:]
    if head not in data and tail not in data:
        return data
    pieces = data.split(_DOTS)
    for n in range(1, len(pieces)):
        start = pieces[n - 1].rfind(head)
        if start >= 0 and form.startswith(pieces[n - 1][start:]):
            pieces[n - 1] = pieces[n - 1][:start] + STARS
        before, found, rest = pieces[n].partition(tail)
        if found and form.endswith(before + found):
            pieces[n] = STARS + rest
    return _DOTS.join(pieces)


def _pattern_for(forms: tuple[bytes, ...], data: bytes) -> re.Pattern[bytes] | None:
    """For the forms that `data` has. Looking for them plainly is many times quicker."""
    has_colour = _may_have_colour(data)
    visible = _COLOUR.sub(b"", data) if has_colour else data
    present = tuple(form for form in forms if form in visible or (has_colour and form in data))
    return _compiled(present, has_colour) if present else None


@lru_cache(maxsize=64)
def _compiled(forms: tuple[bytes, ...], has_colour: bool) -> re.Pattern[bytes]:
    between = b"(?:%s)*" % _COLOUR.pattern if has_colour else b""
    spread = (between.join(re.escape(bytes([byte])) for byte in form) for form in forms)
    return re.compile(b"|".join(spread))


def _start_of_prefix(form: bytes, data: bytes) -> int:
    """Where the longest end of `data` starts that could become `form`, or -1."""
    start = data.find(form[:1], max(len(data) - len(form) + 1, 0))
    while start >= 0 and not form.startswith(data[start:]):
        start = data.find(form[:1], start + 1)
    return start


def _may_have_colour(data: bytes) -> bool:
    return b"\x1b" in data or b"\\x1b" in data


def _stars(secret: re.Match[bytes]) -> bytes:
    """The codes are kept, so that a colour that ends inside the secret still ends."""
    return STARS + b"".join(_COLOUR.findall(secret[0]))
