"""Parses unittest's console output. The counts come from its closing lines."""

import re
from collections.abc import Iterator

from ci_toolkit.model.result import Case, Counts, Outcome
from ci_toolkit.parsers.records import Record, worst

_WORDS: dict[str, Outcome] = {
    "ok": "passed",
    "FAIL": "failed",
    "ERROR": "error",
    "skipped": "skipped",
    "expected failure": "skipped",
    "unexpected success": "failed",
    "UNEXPECTED SUCCESS": "failed",
}
_TEST = r"(?P<name>\w+) \((?P<where>\w+(?:\.[\w<>]+)+|__main__)\)"
_VERBOSE = re.compile(
    rf"\s*{_TEST}.* \.\.\. (?P<word>{'|'.join(_WORDS)})(?: ['\"](?P<message>.*)['\"])?"
)
_DETAIL = re.compile(rf"(?P<word>FAIL|ERROR|UNEXPECTED SUCCESS): {_TEST}(?P<message>).*")
_RAN = re.compile(r"Ran (\d{1,9}) tests? in [\d.]+s")
_VERDICT = re.compile(r"(?:OK|FAILED|NO TESTS RAN)(?: \(([\w =,]+)\))?")
#: Their failures and skips are reported, but they are not among the tests that "ran".
_FIXTURES = ("setUpClass", "tearDownClass", "setUpModule", "tearDownModule")


class UnittestText:
    CUES = (b" ... ", b"FAIL", b"ERROR", b"UNEXPECTED", b"Ran ", b"OK", b"NO TESTS")

    def __init__(self) -> None:
        self.recognised = False
        self._cases: dict[str, Case] = {}
        self._ran: int | None = None

    def read(self, line: str) -> Iterator[Record]:
        if ran := _RAN.fullmatch(line):
            self._ran = int(ran[1])
        elif self._ran is not None and (verdict := _VERDICT.fullmatch(line)):
            stated = re.findall(r"(\w[\w ]*)=(\d{1,9})", verdict[1] or "")
            yield from self._close(self._ran, {word: int(count) for word, count in stated})
        elif found := _DETAIL.fullmatch(line) or _VERBOSE.fullmatch(line):
            name, where = found["name"], found["where"]
            # Before Python 3.11 the brackets held only the class.
            id = where if where.endswith(f".{name}") else f"{where}.{name}"
            outcome = _WORDS[found["word"]]
            status = worst(self._cases.get(id, Case(id, outcome)).status, outcome)
            self._cases[id] = Case(id, status, message=found["message"] or "")

    def finish(self) -> Iterator[Record]:
        if self._cases or self._ran is not None:
            self.recognised = True
            yield from self._cases.values()
            yield Case("(session)", "error", message="unittest's output ends early")

    def _close(self, ran: int, stated: dict[str, int]) -> Iterator[Record]:
        self.recognised = True
        cases = list(self._cases.values())
        named = Counts.of(cases)
        # The stated failures count each subtest, so they are used only where none is named.
        stated_failures = stated.get("failures", 0) + stated.get("unexpected successes", 0)
        failed = 0 if named.failed else stated_failures
        errors = 0 if named.error else stated.get("errors", 0)
        skipped = max(
            stated.get("skipped", 0) + stated.get("expected failures", 0) - named.skipped, 0
        )
        tests = sum(not case.id.endswith(_FIXTURES) for case in cases)
        unnamed = Counts(max(ran - tests - failed - errors - skipped, 0), failed, errors, skipped)
        yield from cases
        if unnamed != Counts():
            yield unnamed
        self._cases, self._ran = {}, None
