"""Fills <<KEY>> placeholders. A value stays text: it is escaped for its place, or refused."""

import json
import re
from collections.abc import Mapping
from typing import NoReturn

from ci_toolkit.model.errors import InputError
from ci_toolkit.quoting import fill_shell
from ci_toolkit.registry.lexer import Code

_PLACEHOLDER = r"<<([A-Z][A-Z0-9_]*)>>"
_OLD_FLAGS = {"MODEL_URL": " or --model-url", "PKG_DIR": " or --pkg-dir"}
_ALWAYS_TEXT = re.compile(r"[\w@%+=:,./-]*")
_RISKY = re.compile(r"""["'`\\$\x00-\x1f]""")
_HERE_DOCUMENT = re.compile(r"""<<-?\s*['"]?\w+\b(?!>>)""")


def fill_path(text: str, values: Mapping[str, str]) -> str:
    if missing := [key for key in re.findall(_PLACEHOLDER, text) if key not in values]:
        raise InputError(f"the bundle's input {text} {_unfilled(missing[0])}")
    return re.sub(_PLACEHOLDER, lambda found: values[found[1]], text)


def fill_template(source: str, name: str, data: bytes, values: Mapping[str, str]) -> bytes:
    """`name`, the file's path in the bundle, tells its language."""
    if b"\0" in data:
        raise InputError(
            f"{source} is binary or UTF-16, so it cannot be a template. Save it as UTF-8."
        )
    # Byte for character, so that offsets are the lexer's and any encoding comes back as it was.
    text = data.decode("latin-1")

    def refuse(found: re.Match[str], problem: str) -> NoReturn:
        raise InputError(f"{source}:{text.count(chr(10), 0, found.start()) + 1}: it {problem}")

    for found in re.finditer(_PLACEHOLDER, text):
        if found[1] not in values:
            refuse(found, _unfilled(found[1]))
    is_shell = name.endswith((".sh", ".bash")) or re.match(r"#!.*sh\b", text)
    if is_shell and not _HERE_DOCUMENT.search(text):
        as_bytes = {key: _latin(value) for key, value in values.items()}
        return fill_shell(text, _PLACEHOLDER, as_bytes).encode("latin-1")
    code = Code(data)
    code.read_to(len(data) if name.endswith(".py") else 0)

    def escaped(found: re.Match[str]) -> str:
        value = values[found[1]]
        if name.endswith(".py"):
            safe = _for_python(value, code.bare, text, found.start())
        elif name.endswith(".json"):
            safe = json.dumps(value)[1:-1]
        else:
            plain = _ALWAYS_TEXT.fullmatch(value) if is_shell else not _RISKY.search(value)
            safe = _latin(value) if plain else None
        if safe is None:
            refuse(
                found,
                f"cannot hold {found[1]} as text there. Percent-encode its special characters.",
            )
        return safe

    return re.sub(_PLACEHOLDER, escaped, text).encode("latin-1")


def _for_python(value: str, bare: bytearray, text: str, at: int) -> str | None:
    if bare[at] != ord('"'):
        return ascii(value)  # A literal of its own, which is also harmless in a comment.
    start = len(bare[:at].rstrip(b'"'))
    prefix = re.search(r"(?<!\w)[rbfut]{0,2}$", text[max(start - 3, 0) : start].lower())
    flags, before = prefix[0] if prefix else "", text[start:at]
    formatted = "f" in flags or "t" in flags
    fields = re.sub(r"\{\{|\}\}", "", before)
    if before.endswith("\\") or (formatted and fields.count("{") > fields.count("}")):
        return None
    if "r" in flags or "b" in flags:
        return value if value.isascii() and not re.search(r"""["'\\{}\x00-\x1f]""", value) else None
    escaped = re.sub("(['\"])", r"\\\1", value.encode("unicode_escape").decode())
    return re.sub(r"([{}])", r"\1\1", escaped) if formatted else escaped


def _latin(value: str) -> str:
    return value.encode(errors="surrogateescape").decode("latin-1")


def _unfilled(key: str) -> str:
    return f"needs a value for <<{key}>>. Give --set {key}=VALUE{_OLD_FLAGS.get(key, '')}."
