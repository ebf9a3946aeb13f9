"""Parses pytest's console output. The counts come from its closing line."""

import re
from collections import Counter
from collections.abc import Iterator

from ci_toolkit.model.result import LONGEST_MESSAGE, Case, Counts, Outcome
from ci_toolkit.parsers.records import Record, worst

_WORDS: dict[str, Outcome] = {
    "PASSED": "passed",
    "XPASS": "passed",
    "FAILED": "failed",
    "ERROR": "error",
    "SKIPPED": "skipped",
    "XFAIL": "skipped",
}
_TOTALS: dict[str, Outcome] = {
    **dict.fromkeys(["passed", "xpassed"], "passed"),
    **dict.fromkeys(["skipped", "xfailed"], "skipped"),
    **dict.fromkeys(["error", "errors"], "error"),
    "failed": "failed",
}
_WORD = "|".join(_WORDS)
_ID = r"[^\s\[][^\[]*?\.\w+::[^\s\[]+(?:\[.*\])?"
_AFTER_WORD = r"(?: \((?P<message>.*)\))?(?: +\[ *[\d%/]+\]| +[\d.]+[mu]?s)?"
_VERBOSE = re.compile(rf"(?P<id>{_ID})(?: <- \S+)? (?P<word>{_WORD}){_AFTER_WORD}")
_XDIST = re.compile(rf"\[gw\d+\](?: \[ *[\d%/]+\])? (?P<word>{_WORD}) (?P<id>.+)(?P<message>)")
#: With -s or live logs, a test's own output comes between its name and its outcome.
_BEGUN = re.compile(rf"({_ID})(?: |$)")
_ALONE = re.compile(rf"(?P<word>{_WORD}){_AFTER_WORD}")
#: An id's brackets may hold " - " too, so first try for brackets that balance.
_BRACKETS = r"\[(?:[^\[\]]|\[[^\[\]]*\])*\]|\[.*?\]"
_SUMMARY = re.compile(
    rf"(?P<word>{_WORD}) (?P<id>[^\[]+?\.\w+(?:::[^\s\[]+(?:{_BRACKETS})?)?)(?: - (?P<message>.*))?"
)
#: A subtest's outcome has its message and its parameters after the word. pytest-subtests, before
#: pytest 9, put those first.
_LABEL = r"(?:\[.*?\] ?)?(?:\(.*?\))?"
_SUB = rf"{_LABEL} ?SUB(?P<word>FAIL|SKIP|XFAIL)(?:ED|PED)?{_LABEL}"
_SUBTEST_SUMMARY = re.compile(rf"{_SUB} {_SUMMARY.pattern.partition(' ')[2]}")
_SUBTEST_XDIST = re.compile(rf"\[gw\d+\](?: \[ *[\d%/]+\])? {_SUB} (?P<id>{_ID})(?P<message>)")
_SUBTEST_VERBOSE = re.compile(rf"(?P<id>{_ID})(?: <- \S+)? {_SUB}{_AFTER_WORD}")
_LONGEST_SUBTEST_LINE = 2000
_HEADER = re.compile(r"=+ (.+?) =+")
_CLOSING = re.compile(
    r"(?:=+ )?((?:\d{1,9} [a-z ]+?, )*\d{1,9} [a-z ]+?|no tests ran) in [\d.]+ ?s(?:econds)?"
    r"(?: \([^()]*\))?(?: =+)?"
)
_CAPTURED_SECTIONS = ("FAILURES", "ERRORS", "PASSES", "XFAILURES", "XPASSES")


class PytestText:
    CUES = (b"::", b"= ", b" in ", b"SUB", *(word.encode() for word in _WORDS))

    def __init__(self) -> None:
        self.recognised = False
        self._reset()

    def _reset(self) -> None:
        self._section = ""
        self._inner_sessions = 0
        self._begun = ""
        self._cases: dict[str, Case] = {}
        self._reports: set[tuple[str, Outcome]] = set()
        #: The closing line counts each failed or skipped subtest. By section, test and outcome.
        self._subtests: Counter[tuple[str, str, Outcome]] = Counter()

    def read(self, line: str) -> Iterator[Record]:
        if (closing := _CLOSING.fullmatch(line)) and _is_pytests(closing[1]):
            if self._inner_sessions:
                self._inner_sessions -= 1
            else:
                yield from self._close(closing[1])
        elif header := _HEADER.fullmatch(line):
            yield from self._enter(header[1])
        elif not self._inner_sessions and self._section not in _CAPTURED_SECTIONS:
            self._outcome(line)

    def finish(self) -> Iterator[Record]:
        if self._section or self._cases:
            self.recognised = True
            yield from self._cases.values()
            yield Case(self._begun or "(session)", "error", message="pytest's output ends early")
        self._reset()

    def _enter(self, title: str) -> Iterator[Record]:
        if title == "test session starts":
            if self._section in _CAPTURED_SECTIONS:  # Printed by a test that runs pytest.
                self._inner_sessions += 1
                return
            yield from self.finish()
        known = ("test session starts", "short test summary info", *_CAPTURED_SECTIONS)
        if title in known and not self._inner_sessions:
            self._section = title

    def _subtest(self, line: str) -> bool:
        summary = self._section == "short test summary info"
        forms = (_SUBTEST_SUMMARY,) if summary else (_SUBTEST_XDIST, _SUBTEST_VERBOSE)
        if not (found := next(filter(None, (form.fullmatch(line) for form in forms)), None)):
            return False
        outcome: Outcome = "failed" if found["word"] == "FAIL" else "skipped"
        self._subtests[self._section, found["id"], outcome] += 1
        if outcome == "failed":
            self._keep(found["id"], outcome, found["message"])
        return True

    def _outcome(self, line: str) -> None:
        if "SUB" in line and len(line) <= _LONGEST_SUBTEST_LINE and self._subtest(line):
            return
        if self._section == "short test summary info":
            found = _SUMMARY.fullmatch(line)
        else:
            found = _XDIST.fullmatch(line) or (_VERBOSE.fullmatch(line) if "::" in line else None)
        if found:
            self._note(found["id"], found)
        elif self._begun and (alone := _ALONE.fullmatch(line)):
            self._note(self._begun, alone)
        elif (
            self._section == "test session starts"
            and "::" in line
            and (begun := _BEGUN.match(line))
        ):
            self._begun = begun[1]

    def _note(self, id: str, found: re.Match[str]) -> None:
        outcome = _WORDS[found["word"]]
        self._begun = ""
        self._reports.add((id, outcome))
        self._keep(id, outcome, found["message"])

    def _keep(self, id: str, outcome: Outcome, message: str | None) -> None:
        old = self._cases.get(id, Case(id, outcome))
        message = (message or old.message)[:LONGEST_MESSAGE]
        file = id.partition("::")[0]
        self._cases[id] = Case(id, worst(old.status, outcome), message=message, file=file)

    def _close(self, totals: str) -> Iterator[Record]:
        self.recognised = True
        unnamed: Counter[str] = Counter()
        for count, word in re.findall(r"(\d+) ([a-z ]+)", totals):
            if word in _TOTALS:
                unnamed[_TOTALS[word]] += int(count)
        unnamed -= Counter(outcome for _, outcome in self._reports)
        unnamed -= self._counted_for_subtests()
        yield from self._cases.values()
        if unnamed:
            yield Counts(**unnamed)
        self._reset()

    def _counted_for_subtests(self) -> Counter[str]:
        """What the closing line counts beyond one outcome for each test that has subtests."""
        most: dict[tuple[str, Outcome], int] = {}
        for (_, id, outcome), count in self._subtests.items():
            most[id, outcome] = max(count, most.get((id, outcome), 0))
        extra: Counter[str] = Counter()
        for (id, outcome), count in most.items():
            extra[outcome] += count
            # pytest counts a unittest test as passed even if its subtests have failed.
            if outcome == "failed" and self._reports.isdisjoint({(id, "failed"), (id, "passed")}):
                extra["passed"] += 1
        return extra


def _is_pytests(totals: str) -> bool:
    known = {*_TOTALS, "deselected", "warning", "warnings", "ran"}
    return not known.isdisjoint(re.findall(r"(?:\d+|no tests) ([a-z]+)(?:,|$)", totals))
