"""Matches the globs of `paths` so that every change that dorny/paths-filter would run is run.

That action uses picomatch, which treats parentheses and `!(…)` unlike any Python library. The usual
forms are translated. From the first form that is not, a glob matches anything.
"""

import re
from collections.abc import Sequence

#: Text with at most `*` in it, within one folder.
_WORD = r"(?:[^*?[\]{}()|!+@\\/,\"^$]|\*(?!\*))+"
_TOKEN = re.compile(
    rf"""(?P<folders>(?:^|/)(?:\*\*/)+)
    |(?P<rest>(?:^|/)\*\*$)
    |!\((?P<unless>{_WORD}(?:\|{_WORD})*)\)(?=/|$)
    |@?\((?P<one_of>{_WORD}(?:\|{_WORD})*)\)(?![*+?])
    |\{{(?![^}}]*\.\.)(?P<braces>{_WORD}(?:,{_WORD})+)\}}(?![+?])
    |(?P<plain>[^*?[\]{{}}()|!+@\\"^$]|[*?](?![*(]))""",
    re.X,
)
#: With these forms the expression may match more than picomatch does.
_MATCHED_LOOSELY = re.compile(r"\(|^\*\*\.|\*/\*\*|/$")
_HERE = re.compile(r"^(?:\./)+")


def touches(files: Sequence[str], patterns: Sequence[str]) -> bool:
    """Each pattern counts by itself, so `!x` matches all that is not x."""
    for pattern in patterns:
        glob = _HERE.sub("", pattern)
        negated = glob.startswith("!") and not glob.startswith("!(")
        expression, exact = _translated(_HERE.sub("", glob[negated:]))
        matches = re.compile(expression, re.S).fullmatch
        if glob in files:  # picomatch compares the two as text first.
            return True
        if any(not (exact and matches(file)) if negated else matches(file) for file in files):
            return True
    return False


def _translated(glob: str) -> tuple[str, bool]:
    """A regular expression that matches at least what picomatch does, and whether just that."""
    expression, position, exact = "", 0, not _MATCHED_LOOSELY.search(glob)
    glob = re.sub(r"^\*\*(?=\.\w+$)", "**/*", glob)
    while token := _TOKEN.match(glob, position):
        expression += _expression_of(token)
        position = token.end()
    if position == len(glob):
        return expression, exact
    # What is left may change the meaning of the last name, and some forms that of the whole glob.
    unsure = "|" in glob[position:] or "***" in glob
    known = "" if unsure else re.split(r"[*?{(!@]", glob[:position])[0]
    return re.escape(known.rpartition("/")[0]) + ".*", False


def _expression_of(token: re.Match[str]) -> str:
    text = token[token.lastgroup or 0]
    match token.lastgroup:
        case "folders":
            return "(?:/|/.*/|$)" if text.startswith("/") else "(?:.*/)?"
        case "rest":
            return "(?:/.*)?" if text.startswith("/") else ".*"
        case "unless":
            return f"(?!(?:{_choice(text.split('|'))})(?:/|$))[^/]*"
        case "one_of" | "braces":
            return f"(?:{_choice(text.split('|' if token.lastgroup == 'one_of' else ','))})"
    return _choice([text])


def _choice(words: Sequence[str]) -> str:
    escaped = (re.escape(word).replace(r"\*", "[^/]*").replace(r"\?", "[^/]") for word in words)
    return "|".join(escaped)
