"""Follows the closing block of SGLang's and TokenSpeed's runners.

Their timing lines do not say whether a file passed. Only that block does, so the timings of a run
are held back until it has been read.
"""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from ci_toolkit.parsers.records import Timing

_SUMMARY = re.compile(r"Test Summary: (\d{1,9})/\d+ passed$")
_HEADING = re.compile(r"\b(FAILED|RETRIED):$")
_FAILED_FILE = re.compile(r"(?:^|\s)\s(\S.*?\.py) \(.*\)$")
_FAILED_ROW = re.compile(r'\{"file": "(.*?)", "passed": false')


class OldRunnerText:
    CUES = (b"Test Summary: ", b"FAILED:", b"RETRIED:", b".py (", b'"passed": false')

    def __init__(self) -> None:
        self._held: list[Timing] = []
        #: How many files passed, once the closing block has begun.
        self._passed: int | None = None
        self._heading = ""
        self._failed: set[str] = set()

    def add(self, timing: Timing) -> Iterator[Timing]:
        if self._passed is not None:  # The runner has been started again.
            yield from self.finish()
        if self._held or timing.status is None:
            self._held.append(timing)
        else:
            yield timing

    def read(self, line: str) -> None:
        if not self._held:
            return
        if summary := _SUMMARY.search(line):
            self._passed = int(summary[1])
        elif self._passed is None:
            return
        elif heading := _HEADING.search(line):
            self._heading = heading[1]
        elif row := _FAILED_ROW.search(line) or (
            _FAILED_FILE.search(line) if self._heading == "FAILED" else None
        ):
            self._failed.add(row[1])

    def finish(self) -> Iterator[Timing]:
        last = {timing.file: timing for timing in self._held}
        endings = tuple(f"/{file.lstrip('/')}" for file in self._failed)
        passing = {file for file in last if not f"/{file}".endswith(endings)}
        for timing in self._held:
            if self._passed is None or timing.status is not None:
                yield timing
            elif timing.file not in passing or timing is not last[timing.file]:
                yield replace(timing, status="failed")  # A file is run again only after a failure.
            else:
                # If the counts disagree, the block is cut short and any of them may have failed.
                adds_up = len(passing) <= self._passed
                yield replace(timing, status="passed" if adds_up else "unknown")
        self._held, self._passed, self._heading, self._failed = [], None, "", set()
