"""Reads shell text, as far as that can be done without running it, and mends a pipe into `tee`."""

import os
import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

_BRACKETS = r"\$\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)|\$\{[^}]*\}|`[^`]*`"
_TOKEN = re.compile(
    r"(?:[ \t]|\\\n|#.*)*(?:(?P<redirect>\d*(?:<<<|<<-?|[<>]&|>>|>\||[<>])|&>>?)"
    r"|(?P<operator>&&|\|\||\|&|;;|[;&|()\n])"
    rf"""|(?P<word>(?:\\[\s\S]|'[^']*'|"(?:\\[\s\S]|{_BRACKETS}|[^"])*+"|{_BRACKETS}"""
    r"""|[^\s;&|()<>'"])++)|\Z)"""
)
_OPENERS = {"(": ")", "{": "}", "if": "fi", "case": "esac"} | dict.fromkeys(
    ("for", "while", "until"), "done"
)
#: Another command follows each of these words.
KEYWORDS = ("{", "!", "if", "then", "elif", "else", "while", "until", "do")
# dash has no pipefail, so the first status comes back through a descriptor.
_INTO_TEE = (
    "{{ {{ ci_status=$( {{ ( trap 'echo $? >&8' EXIT; ( eval {source} ) 8>&- 9>&- ) | "
    '( eval {tee} ) >&9 8>&- 9>&-; }} 8>&1 ); }} 9>&1 && ( exit "${{ci_status:-1}}" ); }}'
)


class Token(NamedTuple):
    #: `word`, `operator` or `redirect`. It is `unknown` for the rest of a text that cannot be read.
    kind: str
    text: str
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)


def tokens(text: str) -> Iterator[Token]:
    """Words keep their quotes."""
    at = 0
    while (found := _TOKEN.match(text, at)) and found.lastgroup:
        yield Token(found.lastgroup, found[found.lastgroup], found.start(found.lastgroup))
        at = found.end()
    if not found:
        yield Token("unknown", text[at:], at)


def failing_before_tee(line: str) -> str:
    """The line, changed so that a last `tee` does not hide a failure of what is piped into it."""
    if "tee" not in line or not (last := _last_pipeline(line)):
        return line
    pipes = [n for n, token in enumerate(last) if token.text in ("|", "|&")]
    if not pipes and last[0].text in ("(", "{"):
        start, end = last[0].end, last[1].start
        return line[:start] + failing_before_tee(line[start:end]) + line[end:]
    tee = last[pipes[-1] + 1 :] if pipes else []
    if not tee or os.path.basename(tee[0].text) != "tee":
        return line
    pipe = last[pipes[-1]]
    source = line[last[0].start : pipe.start] + ("2>&1" if pipe.text == "|&" else "")
    mended = _INTO_TEE.format(
        source=shlex.quote(failing_before_tee(source)),
        tee=shlex.quote(line[tee[0].start : tee[-1].end]),
    )
    return line[: last[0].start] + mended + line[last[-1].end :]


def _last_pipeline(line: str) -> list[Token]:
    """Its tokens, of a compound command only the first and last. Empty if there is any doubt."""
    pipeline: list[Token] = []
    closers: list[str] = []
    starts_command, has_ended, previous = True, False, ""
    for token in tokens(line):
        kind, text, _ = token
        if kind == "unknown" or text in ("<<", "<<-"):
            return []
        is_syntax = starts_command or kind == "operator"
        if is_syntax and closers[-1:] == [text]:
            closers.pop()
        if closers or (text == "\n" and previous in ("|", "|&")):
            pass
        elif kind == "operator" and text in ("&&", "||", ";", "&", "\n"):
            pipeline, has_ended = [] if text == "&" else pipeline, True
        elif not (is_syntax and text == "!"):
            pipeline, has_ended = [*([] if has_ended else pipeline), token], False
        if is_syntax and text in _OPENERS:
            closers.append(_OPENERS[text])
        starts_command = kind == "operator" or (starts_command and text in KEYWORDS)
        previous = previous if text == "\n" else text
    return [] if closers else pipeline
