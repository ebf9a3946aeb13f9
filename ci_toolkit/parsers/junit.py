"""Reads JUnit XML as it is really written. Streams, and refuses to expand entities."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import NoReturn
from xml.parsers import expat

from msgspec import Struct
from msgspec.structs import replace

from ci_toolkit.model.errors import InputError
from ci_toolkit.model.result import LONGEST_MESSAGE, Case, Counts, Outcome
from ci_toolkit.parsers.records import ForeignFile, Record, Timing, epoch, worst

_VERDICTS: dict[str, Outcome] = {"failure": "failed", "error": "error", "skipped": "skipped"}
#: The `status` and `result` attributes of GoogleTest, CTest and others.
_STATED: dict[str | None, Outcome] = {
    **dict.fromkeys(["notrun", "disabled", "skipped", "suppressed", "ignored"], "skipped"),
    **dict.fromkeys(["fail", "failed", "failure"], "failed"),
    "error": "error",
}
_NONSENSE = 1e12
#: In a suite of more tests than this, reruns are not looked for, so that memory stays bounded.
_MOST_HELD = 100_000
_SUITES = ("testsuite", "testsuites")
_CONTROL = bytes(set(range(32)) - set(b"\t\n\r"))
_FORBIDDEN_REFERENCE = re.compile(
    rb"&#(?:x0*(?:[0-8bcef]|1[0-9a-f]|fff[ef]|d[89a-f]..)|0*(?:[0-8]|1[124-9]|2[0-9]|3[01]));", re.I
)


def read_junit(name: str, blocks: Iterable[bytes]) -> Iterator[Record]:
    reader = _Reader(name)
    try:
        for piece in _repaired(blocks):
            reader.parser.Parse(piece)
            yield from reader.records
            reader.records.clear()
        reader.parser.Parse(b"", True)
    except expat.ExpatError as error:
        raise InputError(
            f"{name}:{error.lineno}: the XML is cut short or damaged "
            f"({expat.ErrorString(error.code)}), so failures may be missing. "
            "Run the tests again to get a whole report."
        ) from error
    yield from reader.records


def _repaired(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """UTF-8 without the characters that test output brings and XML forbids."""
    rest = iter(blocks)
    head = next(rest, b"")
    held = b""
    texts = codecs.iterdecode(chain([head], rest), _encoding(head), "replace")
    for text in chain([next(texts, "").lstrip()], texts):
        piece = held + text.replace("\uffff", "").replace("\ufffe", "").encode()
        cut = piece.rfind(b"&", -12)
        piece, held = (piece, b"") if cut < 0 else (piece[:cut], piece[cut:])
        yield _FORBIDDEN_REFERENCE.sub(b"", piece.translate(None, _CONTROL))
    yield held


def _encoding(head: bytes) -> str:
    """An editor or a shell may save a report as UTF-8 or UTF-16 and leave its declaration as it is.

    So the first bytes tell those apart, as they do for JSON, and expat reads any other encoding
    from the declaration.
    """
    saved_as, declared = json.detect_encoding(head), []
    parser = expat.ParserCreate("utf-8")
    parser.XmlDeclHandler = lambda _, name, __: declared.append(codecs.lookup(name or "utf-8").name)
    with suppress(expat.ExpatError, LookupError):
        parser.Parse(head.lstrip().partition(b">")[0] + b">")
    legacy = [name for name in declared if saved_as == "utf-8" and not name.startswith("utf")]
    return legacy[0] if legacy else saved_as


class _Suite(Struct):
    attributes: dict[str, str]
    properties: dict[str, str] = {}
    cases: int = 0
    red: bool = False
    #: Its cases, where they are held back until it is known whether some are reruns.
    held: list[Case] | None = None


class _FileTotal(Struct):
    seconds: float = 0.0
    status: str = "skipped"


class _Reader:
    def __init__(self, name: str) -> None:
        self.records: list[Record] = []
        self.parser = expat.ParserCreate("utf-8")
        self.parser.buffer_text = True
        self.parser.StartElementHandler = self._root
        self.parser.EndElementHandler = self._end
        self.parser.EntityDeclHandler = self._refuse_entity
        self._name = name
        self._suites: list[_Suite] = []
        self._case: dict[str, str] | None = None
        self._status: Outcome = "passed"
        self._message = ""
        self._files: dict[str, _FileTotal] = {}
        self._ours = False
        self._timestamp: str | None = None

    def _refuse_entity(self, *declaration: object) -> NoReturn:
        raise InputError(
            f"{self._name}:{self.parser.CurrentLineNumber}: it declares an XML entity, which is "
            "never expanded. Remove the DOCTYPE."
        )

    def _root(self, tag: str, attributes: dict[str, str]) -> None:
        if tag.rpartition(":")[2] not in _SUITES:
            raise ForeignFile(
                f"{self._name} is not JUnit XML: it begins with <{tag}>, not <testsuite>. "
                "Have the test runner write JUnit."
            )
        self.parser.StartElementHandler = self._start
        self._start(tag, attributes)

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        if ":" in tag:
            tag = tag.rpartition(":")[2]
        if tag == "testcase":
            self._case, self._message = attributes, ""
            stated = _STATED.get(attributes.get("status")) or _STATED.get(attributes.get("result"))
            self._status = stated or "passed"
        elif tag in _VERDICTS:
            self._verdict(_VERDICTS[tag], attributes)
        elif tag in _SUITES:
            self._release_cases()
            small = 0 < _number(attributes.get("tests")) <= _MOST_HELD
            self._suites.append(_Suite(attributes, held=[] if small else None))
            self._timestamp = self._timestamp or attributes.get("timestamp")
        elif tag == "property" and attributes.get("name", "").startswith("ci_toolkit."):
            self._suites[-1].properties[attributes["name"]] = attributes.get("value", "")

    def _verdict(self, outcome: Outcome, attributes: dict[str, str]) -> None:
        if self._case is None:
            self._status, self._message = outcome, ""
        if worst(self._status, outcome) == outcome and (
            outcome != self._status or not self._message
        ):
            self._status, self._message = outcome, attributes.get("message", "")[:LONGEST_MESSAGE]
            if not self._message:
                self.parser.CharacterDataHandler = self._text

    def _text(self, text: str) -> None:
        self._message = (self._message + text)[:LONGEST_MESSAGE]

    def _end(self, tag: str) -> None:
        if ":" in tag:
            tag = tag.rpartition(":")[2]
        if tag == "testcase" and self._case is not None:
            self._add(self._case)
            self._case = None
        elif tag in _VERDICTS:
            self.parser.CharacterDataHandler = None
            if self._case is None and self._status != "skipped":  # The whole suite's fault.
                self._add({"name": self._suites[-1].attributes.get("name", "")})
        elif tag in _SUITES:
            self._end_suite(self._suites.pop())

    def _add(self, attributes: dict[str, str]) -> None:
        get, suite, status = attributes.get, self._suites[-1], self._status
        group, name, file = get("classname", ""), get("name", ""), get("file", "")
        seconds = _number(get("time"))
        line = int(_number(get("line"))) if "line" in attributes else 0
        id = f"{group}::{name}" if group and name else group or name or "(unnamed)"
        case = Case(id, status, seconds, self._message.strip(), file, line)
        (self.records if suite.held is None else suite.held).append(case)
        if suite.held and len(suite.held) > 2 * _MOST_HELD:
            self._release_cases()
        suite.cases += 1
        if (total := self._files.get(file or group)) is None:
            total = self._files[file or group] = _FileTotal()
        total.seconds += seconds
        if status in ("failed", "error"):
            suite.red, total.status = True, "failed"
        elif status == "passed" and total.status == "skipped":
            total.status = "passed"

    def _release_cases(self) -> None:
        if self._suites:
            self.records += self._suites[-1].held or ()
            self._suites[-1].held = None

    def _end_suite(self, suite: _Suite) -> None:
        self.records += _without_reruns(suite.held or [], suite.attributes)
        stated = {
            key: int(_number(suite.attributes.get(key)))
            for key in ("tests", "failures", "errors", "skipped", "disabled")
        }
        red = stated["failures"] + stated["errors"]
        # Totals count where cases are missing: a failure must not be lost.
        if not suite.cases and (stated["tests"] or red):
            skipped = stated["skipped"] + stated["disabled"]
            passed = max(stated["tests"] - red - skipped, 0)
            self.records.append(Counts(passed, stated["failures"], stated["errors"], skipped))
            suite.cases = 1
        elif red and not suite.red:
            self.records.append(Counts(0, stated["failures"], stated["errors"], 0))
        if suite.properties:
            self._ours = True
            self._our_timing(suite)
        if self._suites:
            self._suites[-1].cases += suite.cases
            self._suites[-1].red |= suite.red or bool(red)
        elif not self._ours:
            self.records += self._timings_by_file()

    def _our_timing(self, suite: _Suite) -> None:
        if file := suite.attributes.get("file"):
            fact = {key.partition(".")[2]: value for key, value in suite.properties.items()}.get
            facts = (fact("suite"), fact("backend"), fact("status"), fact("run"))
            seconds = _number(suite.attributes.get("time"))
            self.records.append(Timing(file, seconds, None, *facts, at=epoch(self._timestamp)))

    def _timings_by_file(self) -> Iterator[Timing]:
        merged: dict[str, list[_FileTotal]] = {}
        for key, total in self._files.items():
            if path := _python_file(key):
                merged.setdefault(path, []).append(total)
        for path, totals in merged.items():
            status = min(total.status for total in totals)  # failed < passed < skipped
            seconds = round(sum(total.seconds for total in totals), 3)
            yield Timing(path, seconds, status=status, at=epoch(self._timestamp))


def _without_reruns(cases: list[Case], suite: dict[str, str]) -> list[Case]:
    """pytest-rerunfailures writes an empty testcase, which reads as a pass, for each failed try.

    The suite's `tests` is then lower by the number of those tries, unless subtests raise it.
    """
    surplus = len(cases) - int(_number(suite.get("tests")))
    if not surplus:
        return cases
    last = {case.id: case for case in cases}
    tries = [case for case in cases if case.status == "passed" and case is not last[case.id]]
    if surplus != len(tries) and suite.get("name") != "pytest":
        return cases
    rerun = {case.id for case in tries}
    return [
        replace(case, flaky=True) if case.status == "passed" and case.id in rerun else case
        for case in cases
        if case.status != "passed" or case is last[case.id]
    ]


def node_id(case: Case) -> str:
    """A case's id as pytest spells it. In JUnit, the file and the classes are one dotted name."""
    group, separator, name = case.id.partition("::")
    if not separator or group.endswith(".py"):
        return case.id if separator else case.file or case.id
    # `file` is where the test is defined, which for an inherited test is another module.
    own = case.file and f"{group}.".startswith(case.file.removesuffix("py").replace("/", "."))
    file = case.file if own else _module_of(group).replace(".", "/") + ".py"
    classes = group[len(file.removesuffix("py")) :].split(".")
    return "::".join(filter(None, [file, *classes, name]))


def _module_of(dotted: str) -> str:
    """pytest names a test's class as its dotted module path, and then any class names."""
    return re.sub(r"(\.[A-Z]\w*)+$", "", dotted)


def _python_file(file_or_class: str) -> str | None:
    if file_or_class.endswith(".py"):
        return file_or_class
    module = _module_of(file_or_class)
    is_test = re.fullmatch(r"(?:[\w-]+\.)*(?:test_\w+|\w+_test)", module)
    return f"{module.replace('.', '/')}.py" if is_test else None


def _number(text: str | None) -> float:
    """A count or a time, also as 1,234.5 or 1.234,5 or 0,5. Nonsense is 0."""
    if not text:
        return 0.0
    if "," in text:
        thousands = text.rfind(".") > text.rfind(",") or text.count(",") > 1
        text = text.replace(",", "") if thousands else text.replace(".", "").replace(",", ".")
    try:
        value = float(text)
    except ValueError:
        return 0.0
    return value if 0 <= value < _NONSENSE else 0.0
