"""Hides secrets in text and in a stream, even where a block ends in the middle of one.

A colour code inside a secret does not hide it from the mask, since reports remove such codes.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

from ci_toolkit.model.job import Work

STARS = b"***"
#: Of a secret with several lines, lines shorter than this (a lone brace) are not hidden alone.
_SHORTEST_LINE = 8
#: As a terminal gets it, and as Python prints it in an assertion's message.
_COLOUR = re.compile(rb"(?:\x1b|\\x1b)(?:\[[0-9;?]*[ -/]*[@-~]|\(B)")
_BEGUN_COLOUR = re.compile(rb"(?:(?:\x1b|\\x1b)(?:\[[0-9;?]*[ -/]*|\()?|\\(?:x1?)?)\Z")
#: Room for the codes around each character of a secret.
_COLOUR_BYTES = 128


class Mask:
    def __init__(self, secrets: Iterable[str]) -> None:
        forms = set()
        for secret in filter(None, map(str.strip, secrets)):
            lines = (line.strip() for line in secret.splitlines())
            forms |= {secret, repr(secret)[1:-1], *(x for x in lines if len(x) >= _SHORTEST_LINE)}
        encoded = (form.encode(errors="surrogateescape") for form in forms)
        self._forms = sorted(encoded, key=len, reverse=True)
        self._plain = re.compile(b"|".join(map(re.escape, self._forms)))

    @classmethod
    def of(cls, work: Work, env: Mapping[str, str]) -> "Mask":
        tables = [env, *(step.env for job in (*work.setup, *work.jobs) for step in job.steps)]
        return cls({table.get(name, "") for name in work.rules.secrets for table in tables})

    @property
    def pattern(self) -> bytes:
        """A regular expression for the secrets, which is empty if there is none."""
        return self._coloured.pattern

    def text(self, text: str) -> str:
        """Also makes the text valid Unicode, which JSON needs."""
        return self.whole(text.encode(errors="replace")).decode(errors="replace")

    def whole(self, data: bytes) -> bytes:
        return self._pattern_for(data).sub(_stars, data) if self._forms else data

    def stream(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        held = b""
        for block in blocks:
            masked, held = self.split(held + block)
            yield masked
        yield self.whole(held)

    def split(self, data: bytes) -> tuple[bytes, bytes]:
        """What can be shown now, masked, and an end to hold back as it may begin a secret."""
        if not self._forms:
            return data, b""
        cut = self._start_of_possible_secret(data)
        if cut < len(data):
            for found in self._pattern_for(data).finditer(data):
                if found.start() < cut < found.end():
                    cut = found.end()
        return self.whole(data[:cut]), data[cut:]

    def _pattern_for(self, data: bytes) -> re.Pattern[bytes]:
        return self._coloured if _may_have_colour(data) else self._plain

    @cached_property
    def _coloured(self) -> re.Pattern[bytes]:
        between = b"(?:%s)*" % _COLOUR.pattern
        spread = (between.join(re.escape(bytes([byte])) for byte in form) for form in self._forms)
        return re.compile(b"|".join(spread))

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
        visible = bytes(data[position] for position in shown)
        for n, position in enumerate(shown):
            rest = visible[n:]
            if any(len(form) > len(rest) and form.startswith(rest) for form in self._forms):
                return position
        return end


def _may_have_colour(data: bytes) -> bool:
    return b"\x1b" in data or b"\\x1b" in data


def _stars(secret: re.Match[bytes]) -> bytes:
    """The codes are kept, so that a colour that ends inside the secret still ends."""
    return STARS + b"".join(_COLOUR.findall(secret[0]))
