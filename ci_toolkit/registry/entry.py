"""Decides how a file must be started so that its tests run."""

import re

from ci_toolkit.registry.lexer import Code
from ci_toolkit.registry.source import Source

# These see code only: every string is a row of quotes, and "__main__" is ten of them.
_MAIN_BLOCK = re.compile(
    rb'if\b[^:]*?(?:__name__[\s\\]*(?:==|in)[\s\\(\[{]*"{10}(?!")|(?<!")"{10}\s*==\s*__name__)'
)
_DEFINITION = re.compile(rb"(?:async\s+)?(?:def|class)\b|@")
_TEST_FUNCTION = re.compile(rb"^[ \t]*(?:async\s+)?def\s+(test\w*)", re.M)
_TEST_CLASS = re.compile(rb"^[ \t]*class\s+(?:Test|\w+\s*\([^)]*Test)", re.M)
_STARTS_TESTS = re.compile(rb"\b(?:unittest|pytest|absltest)\s*\.\s*main\s*\(|TestRunner\s*\(")
_IMPORTS_MAIN = re.compile(rb"from\s+(?:unittest|pytest)\s+import\b[^\n]*\bmain\b")


def needs_pytest(data: bytes) -> bool:
    """Whether the file defines tests that `python FILE` would not start."""
    statements = Code(Source(data).text).top_level_statements()
    if any(_MAIN_BLOCK.match(statement) for statement in statements):
        return False
    code = b"".join(statements)
    at_import = b"".join(s for s in statements if not _DEFINITION.match(s))
    if _STARTS_TESTS.search(at_import):
        return False
    if _IMPORTS_MAIN.search(at_import) and _calls(at_import, b"main"):
        return False
    uncalled = (name for name in _TEST_FUNCTION.findall(code) if not _calls(at_import, name))
    return bool(_TEST_CLASS.search(code)) or any(uncalled)


def _calls(code: bytes, name: bytes) -> bool:
    return bool(re.search(rb"(?<!def )\b" + name + rb"\s*\(", code))
