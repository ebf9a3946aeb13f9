"""Hides secrets in text and in a stream, even where a block ends in the middle of one."""

import re
from collections.abc import Iterable, Iterator, Mapping

from ci_toolkit.model.job import Work

STARS = b"***"
#: Of a secret with several lines, lines shorter than this (a lone brace) are not hidden alone.
_SHORTEST_LINE = 8


class Mask:
    def __init__(self, secrets: Iterable[str]) -> None:
        forms = set()
        for secret in filter(None, map(str.strip, secrets)):
            lines = (line.strip() for line in secret.splitlines())
            forms |= {secret, repr(secret)[1:-1], *(x for x in lines if len(x) >= _SHORTEST_LINE)}
        encoded = (form.encode(errors="surrogateescape") for form in forms)
        self._forms = sorted(encoded, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, self._forms))) if forms else None

    @classmethod
    def of(cls, work: Work, env: Mapping[str, str]) -> "Mask":
        tables = [env, *(step.env for job in (*work.setup, *work.jobs) for step in job.steps)]
        return cls({table.get(name, "") for name in work.rules.secrets for table in tables})

    def text(self, text: str) -> str:
        """Also makes the text valid Unicode, which JSON needs."""
        return self.whole(text.encode(errors="replace")).decode(errors="replace")

    def whole(self, data: bytes) -> bytes:
        return self._pattern.sub(STARS, data) if self._pattern else data

    def stream(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        held = b""
        for block in blocks:
            masked, held = self.split(held + block)
            yield masked
        yield self.whole(held)

    def split(self, data: bytes) -> tuple[bytes, bytes]:
        """What can be shown now, masked, and an end to hold back as it may begin a secret."""
        if not self._pattern:
            return data, b""
        cut = len(data)
        for start in range(max(len(data) - len(self._forms[0]) + 1, 0), len(data)):
            rest = data[start:]
            if any(len(form) > len(rest) and form.startswith(rest) for form in self._forms):
                cut = start
                break
        if cut < len(data):
            for found in self._pattern.finditer(data):
                if found.start() < cut < found.end():
                    cut = found.end()
        return self.whole(data[:cut]), data[cut:]
