"""A source file as Python reads it: BOM, coding line and any line ending."""

import codecs
import io
import re
import tokenize

_LONE_CR = re.compile(rb"\r(?!\n)")


class Source:
    """The file's text in UTF-8, and the way back from its offsets to the file's own.

    Raises SyntaxError, LookupError or UnicodeError where the coding line is wrong.
    """

    __slots__ = ("_bom", "_coding", "text")

    def __init__(self, data: bytes) -> None:
        self._bom = 3 if data.startswith(codecs.BOM_UTF8) else 0
        self._coding = None if self._bom else _foreign_coding(data)
        text = data.decode(self._coding).encode() if self._coding else data[self._bom :]
        self.text = _LONE_CR.sub(b"\n", text) if b"\r" in text else text

    def file_offset(self, offset: int) -> int:
        if self._coding:
            return len(self.text[:offset].decode().encode(self._coding))
        return self._bom + offset

    def line_at(self, offset: int) -> int:
        return self.text.count(b"\n", 0, offset) + 1


def _foreign_coding(data: bytes) -> str | None:
    # tokenize refuses a first line that is not UTF-8, even where the second names the encoding.
    text = io.TextIOWrapper(io.BytesIO(data), "latin-1")
    name = tokenize.detect_encoding(lambda: text.readline().encode())[0]
    return None if codecs.lookup(name).name == "utf-8" else name
