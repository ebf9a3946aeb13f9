"""Tells code from comments and strings, and finds where statements begin and end.

It reads no further than it is asked to, and knows no grammar, so syntax newer than this
interpreter's passes through it. It never interprets a statement: `ast` does that.
"""

import re

_OPENER = re.compile(rb"""#[^\n]*|"(?:"")?|'(?:'')?""")
_STRING_REST = {
    b'"': re.compile(rb'(?:[^"\\\n]++|\\\r?.)*+"?', re.S),
    b"'": re.compile(rb"(?:[^'\\\n]++|\\\r?.)*+'?", re.S),
    b'"""': re.compile(rb'(?:[^"\\]++|\\.|"(?!""))*+(?:""")?', re.S),
    b"'''": re.compile(rb"(?:[^'\\]++|\\.|'(?!''))*+(?:''')?", re.S),
}
_TEMPLATE_PREFIX = re.compile(rb"(?<![\w\x80-\xff])(?:[ft]r?|r[ft])\Z", re.I)
_IN_TEMPLATE = re.compile(rb"""\\\r?[^{}]|[{}"'\n]""")
_IN_FIELD = re.compile(rb"""#[^\n]*|"(?:"")?|'(?:'')?|[(\[{}\]):]""")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"()[]{}"))
_ONE_KIND = bytes.maketrans(b"[{]}", b"(())")
_CONTINUED = (b"\\\n", b"\\\r\n")
_TOP_LEVEL_LINE = re.compile(rb"^\f*[^\s)\]}]", re.M)


class Code:
    """`text` with comments turned to spaces and strings to quotes, offset for offset."""

    __slots__ = ("_text", "bare")

    def __init__(self, text: bytes) -> None:
        self._text = text
        #: Covers the part read so far.
        self.bare = bytearray()

    def read_to(self, stop: int) -> None:
        text, bare = self._text, self.bare
        stop = text.find(b"\n", stop) + 1 or len(text)
        position = len(bare)
        while position < stop:
            opener = _OPENER.search(text, position, stop)
            if not opener:
                bare += text[position:stop]
                return
            start, end = opener.span()
            bare += text[position:start]
            if text[start] == 35:  # "#"
                bare += b" " * (end - start)
            else:
                end = _string_end(text, start, end)
                bare += b'"' * (end - start)
            position = end

    def statement_around(self, offset: int) -> tuple[int, int]:
        """The logical line that holds `offset`, which must have been read."""
        bare = self.bare
        start = bare.rfind(b"\n", 0, offset) + 1
        depth = _depth(bare[:start])
        while start and (depth > 0 or bare.endswith(_CONTINUED, 0, start)):
            previous = bare.rfind(b"\n", 0, start - 1) + 1
            depth -= _depth(bare[previous:start])
            start = previous
        return start, self._statement_end(start)

    def top_level_statements(self) -> list[bytes]:
        """The whole file, cut at each unindented statement; a block stays with its header."""
        self.read_to(len(self._text))
        cuts, depth, previous = [], 0, 0
        for line in _TOP_LEVEL_LINE.finditer(self.bare):
            start = line.start()
            depth += _depth(self.bare[previous:start])
            previous = start
            if depth <= 0 and not self.bare.endswith(_CONTINUED, 0, start):
                cuts.append(start)
        ends = [*cuts[1:], len(self.bare)]
        return [bytes(self.bare[start:end]) for start, end in zip(cuts, ends, strict=False)]

    def _statement_end(self, start: int) -> int:
        bare, size = self.bare, len(self._text)
        depth = 0
        while True:
            while (end := bare.find(b"\n", start) + 1) == 0 and len(bare) < size:
                self.read_to(len(bare))
            if not end:
                return size
            depth += _depth(bare[start:end])
            if depth <= 0 and not bare.endswith(_CONTINUED, 0, end):
                return end
            start = end


def _depth(code: bytearray) -> int:
    brackets = code.translate(_ONE_KIND, _NOT_BRACKETS)
    return 2 * brackets.count(b"(") - len(brackets)


def _string_end(text: bytes, start: int, body: int) -> int:
    quote = text[start:body]
    if start and text[start - 1] in b"fFtTrR" and _TEMPLATE_PREFIX.search(text, start - 2, start):
        return _template_end(text, body, quote)
    rest = _STRING_REST[quote].match(text, body)
    return rest.end() if rest else len(text)


def _template_end(text: bytes, position: int, quote: bytes, in_spec: bool = False) -> int:
    """Past an f-string, or one of its format specs. From 3.12 its fields may reuse its quotes."""
    while found := _IN_TEMPLATE.search(text, position):
        start, position = found.span()
        token = found[0]
        if text.startswith(quote, start):
            return start if in_spec else start + len(quote)
        if token == b"\n" and len(quote) == 1 and not in_spec:
            return start
        if token == b"}" and in_spec:
            return position
        if token == b"{":
            doubled = not in_spec and text.startswith(b"{", position)
            position = position + 1 if doubled else _field_end(text, position, quote)
    return len(text)


def _field_end(text: bytes, position: int, quote: bytes) -> int:
    depth = 0
    while found := _IN_FIELD.search(text, position):
        start, position = found.span()
        token = found[0][:1]
        if token in b"\"'":
            position = _string_end(text, start, position)
        elif token in b"([{":
            depth += 1
        elif token == b":" and depth == 0:
            return _template_end(text, position, quote, in_spec=True)
        elif token in b")]}":
            if depth == 0:
                return position
            depth -= 1
    return len(text)
