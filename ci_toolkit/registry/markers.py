"""Finds each use of a marker in one file, and decides whether it is a registration."""

import ast
import codecs
import re
import warnings

from ci_toolkit.model.errors import Finding
from ci_toolkit.model.registration import Registration
from ci_toolkit.registry.arguments import Unreadable, read_call
from ci_toolkit.registry.lexer import Code
from ci_toolkit.registry.source import Source

_MARKER = re.compile(rb"register_(\w+)_ci(?![\w\x80-\xff])")
_NAME_BYTE = re.compile(rb"[\w\x80-\xff]")
_IMPORT = re.compile(rb"(?:^|[:;])\s*(?:from|import)[\s.\\][^;]*\Z")
_RENAMED = re.compile(rb"[\s\\]+as[\s\\]+([\w\x80-\xff]+)")
_DEFINING = re.compile(rb"\b(?:def|class|as)[\s\\]+\Z")
_CALLED = re.compile(rb"[ \t)]*(?:\\?\r?\n[ \t]*)*\(")
_ASSIGNED = re.compile(rb"\s*(?:=(?!=)|:)")
_UNINDENTED = re.compile(rb"^[^\s)\]}\"][^\n]*", re.M)
_DEFINITION = re.compile(rb"(?:async\s+)?(?:def|class)\s+(\w+)")

_MOVE_IT = "Files are scanned without running them. Call it once, unindented, on its own line."


def read_markers(file: str, data: bytes) -> tuple[list[Registration], list[Finding]]:
    """The registrations in a file's bytes, and a finding for each marker that cannot be read."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        marked = _MARKER.search(data.replace(b"\0", b""))
        fault = Finding(file, 1, "Python cannot read UTF-16 source.", "Save the file as UTF-8.")
        return [], [fault] if marked else []
    mentions = [(found.start(), found.end()) for found in _MARKER.finditer(data)]
    if not mentions:
        return [], []
    try:
        source = Source(data)
    except (SyntaxError, LookupError, UnicodeError) as error:
        fix = "Correct the coding line, or save the file as UTF-8."
        return [], [Finding(file, 1, f"cannot decode the file: {error}.", fix)]
    if len(source.text) != len(data):
        mentions = [found.span() for found in _MARKER.finditer(source.text)]
    reader = _Reader(file, source, mentions)
    try:
        reader.read()
    except RecursionError:
        reader.findings.append(Finding(file, 1, "nested too deeply.", "Simplify the file."))
    return reader.registrations, reader.findings


class _Reader:
    def __init__(self, file: str, source: Source, mentions: list[tuple[int, int]]) -> None:
        self.file = file
        self.source = source
        self.code = Code(source.text)
        #: Last first. An alias adds its own mentions.
        self.mentions = mentions[::-1]
        self.aliases: dict[bytes, str] = {}
        #: Ends of the mentions that `ast` has accounted for.
        self.accounted: set[int] = set()
        self.parsed = -1
        self.registrations: list[Registration] = []
        self.findings: list[Finding] = []

    def read(self) -> None:
        bare = self.code.bare
        while self.mentions:
            start, end = self.mentions.pop()
            if len(bare) <= end:
                self.code.read_to(end)
            in_code = bare[start] not in b' "'
            if in_code and not (start and _NAME_BYTE.match(bare, start - 1)):
                self._mention(start, end)

    def _mention(self, start: int, end: int) -> None:
        bare = self.code.bare
        name = bytes(bare[start:end])
        first, last = self.code.statement_around(start)
        before = bare[first:start]
        if before.rstrip().endswith(b".") and not _MARKER.fullmatch(name):
            return  # Some object's attribute that is spelled like our alias.
        if before and _IMPORT.search(before):
            if renamed := _RENAMED.match(bare, end, last):
                self._add_alias(bytes(renamed[1]), name, renamed.end())
            return
        while bare[first] == 12:  # A form feed resets the indentation.
            first += 1
        if bare[first] not in b" \t" and self.parsed != first:
            self.parsed = first
            self._statements(first, last)
        if end not in self.accounted and not _DEFINING.search(before):
            self._stray(name.decode(errors="replace"), start, end, first, last)

    def _statements(self, first: int, last: int) -> None:
        text = self.source.text[first:last]
        line_starts = [first - 1, first]
        if text.count(b"\n") > 1 or not text.endswith(b"\n"):
            line_starts += [first + newline.end() for newline in re.finditer(b"\n", text)]
        for statement in _parse(text):
            if not isinstance(statement, ast.Expr | ast.Assign):
                continue
            value = statement.value
            named = value.func if isinstance(value, ast.Call) else value
            if not (name := self._marker_name(named)):
                continue
            end = line_starts[named.end_lineno or 1] + (named.end_col_offset or 0)
            if isinstance(statement, ast.Expr) and isinstance(value, ast.Call):
                self._register(name, value, line_starts)
                self.accounted.add(end)
            elif isinstance(statement, ast.Assign) and named is value:
                for target in statement.targets:
                    if isinstance(target, ast.Name):
                        self._add_alias(target.id.encode(), name, end)
                        self.accounted.add(end)

    def _marker_name(self, node: ast.expr) -> bytes | None:
        if isinstance(node, ast.Name):
            name = node.id.encode()
            return name if name in self.aliases or _MARKER.fullmatch(name) else None
        if isinstance(node, ast.Attribute):
            name = node.attr.encode()
            return name if _MARKER.fullmatch(name) else None
        return None

    def _backend(self, name: bytes) -> str:
        return self.aliases.get(name) or name[len("register_") : -len("_ci")].decode()

    def _add_alias(self, alias: bytes, name: bytes, position: int) -> None:
        self.aliases[alias] = self._backend(name)
        uses = re.compile(re.escape(alias) + rb"(?![\w\x80-\xff])")
        later = {found.span() for found in uses.finditer(self.source.text, position)}
        self.mentions = sorted({*self.mentions, *later}, reverse=True)

    def _register(self, name: bytes, call: ast.Call, line_starts: list[int]) -> None:
        source = self.source

        def span(node: ast.expr) -> tuple[int, int]:
            start = line_starts[node.lineno] + node.col_offset
            end = line_starts[node.end_lineno or 1] + (node.end_col_offset or 0)
            return source.file_offset(start), source.file_offset(end)

        line = source.line_at(line_starts[call.lineno])
        try:
            new = read_call(call, self.file, line, self._backend(name), span)
        except Unreadable as fault:
            self.findings.append(Finding(self.file, line, *fault.args))
            return
        for old in self.registrations:
            if new.suite and (old.backend, old.suite) == (new.backend, new.suite):
                problem = f"suite {new.suite!r} is already registered on line {old.line}."
                self.findings.append(Finding(self.file, line, problem, "Remove one of the calls."))
                return
        self.registrations.append(new)

    def _stray(self, name: str, start: int, end: int, first: int, last: int) -> None:
        """Report a use that may register the file in a way that we cannot see."""
        bare = self.code.bare
        headers = _UNINDENTED.findall(bare, 0, last)
        definition = _DEFINITION.match(headers[-1]) if headers else None
        if definition and _MARKER.fullmatch(definition[1]):
            return  # One marker defined in terms of another.
        if _CALLED.match(bare, end, last):
            plain = start == first and bare[first] not in b" \t"
            unparsed = plain and not _parse(self.source.text[first:last])
            problem = f"{name}() is not a statement of the module: it is in a block or expression."
            if unparsed:
                problem = f"the {name}() call is not valid Python."
        elif definition or _ASSIGNED.match(bare, end, last) or f"def {name}(".encode() in bare:
            return
        else:
            problem = f"{name} is passed on as a value, so its calls cannot be found."
        self.findings.append(Finding(self.file, self.source.line_at(start), problem, _MOVE_IT))


def _parse(text: bytes) -> list[ast.stmt]:
    """A logical line's statements; none where it is the header of a block, or no Python."""
    source = text.decode(errors="replace")
    try:
        if "\\" not in source:
            return ast.parse(source).body
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # A loose escape is for the file's own run to report.
            return ast.parse(source).body
    except (SyntaxError, ValueError, MemoryError):
        return []


def without_estimates(data: bytes) -> bytes:
    """update-est-times rewrites them, which changes nothing about the tests."""
    spans = [r.spans["est_time"] for r in read_markers("", data)[0] if "est_time" in r.spans]
    for start, end in sorted(spans, reverse=True):
        data = data[:start] + b"0" + data[end:]
    return data
