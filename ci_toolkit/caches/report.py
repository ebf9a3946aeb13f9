"""What a run's processes have reported of the compile cache. `store.py` has the lines' form."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec


class Report:
    def __init__(self, files: Iterable[Path]) -> None:
        self._lines = defaultdict[str, list[tuple[str, float]]](list)
        decoder = msgspec.json.Decoder(tuple[str, str, float])
        for file in files:
            with suppress(OSError):
                for line in file.read_bytes().splitlines():
                    with suppress(msgspec.DecodeError):
                        kind, text, number = decoder.decode(line)
                        self._lines[kind].append((text, number))

    def texts(self, kind: str) -> set[str]:
        return {text for text, _ in self._lines[kind]}

    def count(self, kind: str) -> int:
        return len(self._lines[kind])

    def total(self, kind: str) -> float:
        return sum(number for _, number in self._lines[kind])
